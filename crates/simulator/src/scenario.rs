//! What is simulated.

use std::{fmt, ops::Range, time::Duration};

/// Traffic, and the service that it meets. Every call is idempotent.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// Fixes the arrivals, and the fate of each attempt of each call, whichever client makes it.
    pub seed: u64,
    /// Each has its own policy.
    pub processes: u32,
    /// The calls a second of each process.
    pub rate: f64,
    /// How they come.
    pub arrivals: Arrivals,
    /// How long a success takes, give or take a fifth.
    pub latency: Duration,
    /// How long the service is healthy at first.
    pub warm_up: Duration,
    /// The share of attempts that fail after the warm-up, and how. An outage ends them.
    pub failures: Option<(f64, Fault)>,
    /// A time in which every attempt fails.
    pub outage: Option<Outage>,
    /// What too much load does to the service.
    pub capacity: Capacity,
    /// How long calls keep coming.
    pub length: Duration,
}

/// How the calls of one process come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrivals {
    /// Evenly spaced, whatever became of the earlier ones.
    Even,
    /// At random, whatever became of the earlier ones.
    Open,
    /// From this many workers, each of which ends one call before it starts the next.
    Pool(u32),
    /// This many at once. One batch comes just as the outage begins.
    Batches(u32),
}

/// How an attempt fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// At once, as a refused connection does.
    Fast,
    /// After as long as a success takes, as with a 500.
    Slow,
    /// It never answers.
    Hang,
    /// With a 429 and this hint.
    Throttled(Duration),
    /// With a 503 and this hint.
    Overloaded(Duration),
}

/// A time in which every attempt that starts fails.
#[derive(Clone, Debug)]
pub struct Outage {
    /// Since the start of the run.
    pub during: Range<Duration>,
    /// How they fail.
    pub fault: Fault,
}

/// What too much load does to the service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Capacity {
    /// Nothing.
    Unlimited,
    /// It refuses everything while it has been offered more than this in the last second.
    Cliff(u32),
    /// It starts `per_second` attempts a second, and queues `queue` more. Like most servers, it does
    /// the work even if the caller has left. In an outage it stalls, and the queue fills.
    Queue {
        /// Its speed.
        per_second: u32,
        /// Its room.
        queue: u32,
    },
}

impl Scenario {
    /// One process that makes `rate` evenly spaced calls a second to a healthy service, for `length`.
    pub fn steady(rate: f64, latency: Duration, length: Duration) -> Self {
        Self {
            seed: 0,
            processes: 1,
            rate,
            arrivals: Arrivals::Even,
            latency,
            warm_up: Duration::ZERO,
            failures: None,
            outage: None,
            capacity: Capacity::Unlimited,
            length,
        }
    }

    /// About how many calls it makes in all.
    pub fn calls(&self) -> f64 {
        self.rate * f64::from(self.processes) * self.length.as_secs_f64()
    }
}

impl Fault {
    /// The hint that it comes with, or zero.
    pub fn hint(self) -> Duration {
        match self {
            Self::Throttled(hint) | Self::Overloaded(hint) => hint,
            _ => Duration::ZERO,
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {:.1} calls a second", self.processes, self.rate)?;
        match self.arrivals {
            Arrivals::Even => f.write_str(", evenly spaced")?,
            Arrivals::Open => f.write_str(" at random")?,
            Arrivals::Pool(workers) => write!(f, " from a pool of {workers}")?,
            Arrivals::Batches(size) => write!(f, " in batches of {size}")?,
        }
        let start = if self.warm_up.is_zero() { "cold" } else { "warm" };
        write!(f, ", {start}; latency {:.1?}", self.latency)?;
        if let Some((share, fault)) = self.failures {
            write!(f, "; {:.0}% {fault}", share * 100.0)?;
        }
        if let Some(Outage { during, fault }) = &self.outage {
            write!(f, "; for {:.1?}, all {fault}", during.end - during.start)?;
        }
        match self.capacity {
            Capacity::Unlimited => Ok(()),
            Capacity::Cliff(most) => write!(f, "; collapses above {most} a second"),
            Capacity::Queue { per_second, queue } => {
                write!(f, "; serves {per_second} a second and queues {queue}")
            }
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fast => f.write_str("fail fast"),
            Self::Slow => f.write_str("fail slowly"),
            Self::Hang => f.write_str("hang"),
            Self::Throttled(hint) => write!(f, "get a 429 for {hint:.1?}"),
            Self::Overloaded(hint) => write!(f, "get a 503 for {hint:.1?}"),
        }
    }
}
