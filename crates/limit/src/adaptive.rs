//! The adaptive limit. Nothing here reads a clock or takes a lock.
//!
//! By Little's law, a saturated service's latency grows in step with the calls in flight. So after
//! each round of calls the limit is scaled towards the point where latency is [`TARGET`] times the
//! unloaded latency. That baseline cannot be seen under load, and it drifts. So, as in TCP BBR, a
//! limit that is being hit is halved for a moment now and then, to measure it afresh.

use std::time::Duration;

use crate::Adaptive;

const TARGET: f64 = 1.5;
/// Fewer calls than this give too noisy a mean.
const SHORTEST_ROUND: u32 = 50;
/// A measurement idles a quarter of the service for two rounds: under 2% of its capacity.
const ROUNDS_BETWEEN_MEASUREMENTS: u32 = 30;

#[derive(Debug)]
pub(crate) struct Controller {
    min: f64,
    max: f64,
    limit: f64,
    /// The unloaded latency, in seconds.
    baseline: Option<f64>,
    phase: Phase,
    round: Round,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// The first round, whose early calls found the service empty whatever the limit.
    Filling,
    /// The second, which shows the latency at the first limit.
    Starting,
    /// `measured_at` is the limit after the last measurement.
    Steady {
        rounds: u32,
        measured_at: f64,
    },
    /// The limit is halved, and calls admitted before that are still ending.
    Draining {
        resume: f64,
    },
    Measuring {
        resume: f64,
    },
}

#[derive(Debug, Default)]
struct Round {
    calls: u32,
    peak: u32,
    /// The total latency, with a failure counted as at least twice the baseline: a service that
    /// sheds load fails fast, and that must not look like room to spare.
    seconds: f64,
    healthy_calls: u32,
    healthy_seconds: f64,
}

impl Controller {
    pub(crate) fn new(settings: &Adaptive) -> Self {
        Self {
            min: settings.min.into(),
            max: settings.max.into(),
            limit: settings.first_limit().into(),
            baseline: None,
            phase: Phase::Filling,
            round: Round::default(),
        }
    }

    pub(crate) fn configure(&mut self, settings: &Adaptive) {
        (self.min, self.max) = (settings.min.into(), settings.max.into());
        self.set_limit(self.limit);
    }

    pub(crate) fn limit(&self) -> u32 {
        self.limit.round() as u32
    }

    /// Records a call that ended with `in_flight` running, itself included. Gives the new limit at
    /// the end of a round.
    pub(crate) fn record(&mut self, took: Duration, healthy: bool, in_flight: u32) -> Option<u32> {
        let (round, took) = (&mut self.round, took.as_secs_f64());
        round.calls += 1;
        round.peak = round.peak.max(in_flight);
        if healthy {
            round.seconds += took;
            round.healthy_calls += 1;
            round.healthy_seconds += took;
        } else {
            round.seconds += took.max(2.0 * self.baseline.unwrap_or(0.0));
        }
        (round.calls >= round.peak.max(SHORTEST_ROUND)).then(|| {
            let round = std::mem::take(&mut self.round);
            self.phase = self.next_phase(&round);
            self.limit()
        })
    }

    fn next_phase(&mut self, round: &Round) -> Phase {
        let healthy_latency = (round.healthy_calls > 0)
            .then(|| round.healthy_seconds / f64::from(round.healthy_calls));
        let saturated = round.peak >= self.limit();
        match self.phase {
            Phase::Filling => Phase::Starting,
            Phase::Starting => {
                self.baseline = healthy_latency;
                let steady = Phase::Steady { rounds: 0, measured_at: self.limit };
                if saturated { self.halve() } else { steady }
            }
            Phase::Steady { rounds, measured_at } => {
                self.steer(round, healthy_latency);
                // A limit that has fallen far may be chasing a baseline that no longer holds.
                let due = rounds >= ROUNDS_BETWEEN_MEASUREMENTS || self.limit < 0.6 * measured_at;
                if saturated && due {
                    return self.halve();
                }
                Phase::Steady { rounds: rounds.saturating_add(1), measured_at }
            }
            Phase::Draining { resume } => Phase::Measuring { resume },
            Phase::Measuring { resume } => {
                let fell =
                    healthy_latency.zip(self.baseline).is_some_and(|(now, was)| now < 0.7 * was);
                self.baseline = healthy_latency.or(self.baseline);
                // The old baseline included queueing, and so may this one.
                if fell && self.limit > self.min {
                    return self.halve();
                }
                self.set_limit(resume);
                Phase::Steady { rounds: 0, measured_at: self.limit }
            }
        }
    }

    fn steer(&mut self, round: &Round, healthy_latency: Option<f64>) {
        self.baseline = self.baseline.or(healthy_latency);
        let Some(baseline) = self.baseline else { return };
        if f64::from(round.peak) < self.limit / 2.0 {
            // The limit is not being tested, so there is no ground to move it.
            self.baseline =
                Some(baseline + (healthy_latency.unwrap_or(baseline) - baseline) / 20.0);
            return;
        }
        let latency = round.seconds / f64::from(round.calls);
        let room = if latency > 0.0 { TARGET * baseline / latency } else { TARGET };
        // Half a step, because a round's latency reflects the limit of the round before.
        self.set_limit(self.limit * room.clamp(0.25, 2.0).sqrt());
    }

    fn halve(&mut self) -> Phase {
        let resume = self.limit;
        self.set_limit(resume / 2.0);
        Phase::Draining { resume }
    }

    fn set_limit(&mut self, limit: f64) {
        self.limit = limit.clamp(self.min, self.max);
    }
}
