//! The breaker's states and every move between them. Nothing here reads a clock or takes a lock.
//!
//! 1. Every move starts a new generation, and a result from an older one changes no state.
//! 2. At most `probes` probes hold a slot at once. A slot comes back when its probe ends in any
//!    way, or has run too long.

use std::time::Duration;

use staunch_core::{Verdict, events::State};
use tokio::time::Instant;

use crate::{
    Breaker,
    window::{Counts, Window},
};

/// A call that has run this many times the usual latency is taken to hang,
const HANG_FACTOR: u32 = 3;
/// but never one that has run less than this,
const SHORTEST_HANG: Duration = Duration::from_millis(100);
/// and only after this long while the usual latency is unknown. No probe loses its slot sooner.
const LONG_HANG: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Machine {
    pub settings: Breaker,
    /// False in a policy that has no breaker.
    wanted: bool,
    pub generation: u64,
    phase: Phase,
    /// A moving average of the healthy calls that were timed.
    usual_latency: Option<Duration>,
    last_hang: Option<Instant>,
}

#[derive(Debug)]
enum Phase {
    Closed(Window),
    Open { since: Instant, length: Duration, failed_probes: u32 },
    HalfOpen { probes: Vec<Probe>, admitted: u32, passed: u32, failed_probes: u32 },
    ForcedOpen,
    Disabled,
}

#[derive(Debug)]
struct Probe {
    number: u32,
    since: Instant,
}

/// What a call is let in as.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Role {
    #[default]
    Uncounted,
    Counted,
    Probe(u32),
}

impl Machine {
    /// With no settings, it is the disabled breaker of a policy that has none.
    pub(crate) fn new(settings: Option<Breaker>) -> Self {
        let (generation, wanted, usual_latency, last_hang) = Default::default();
        let (defaults, phase) = (Breaker::default(), Phase::Disabled);
        let mut machine =
            Self { settings: defaults, wanted, generation, phase, usual_latency, last_hang };
        machine.configure(settings);
        machine
    }

    pub(crate) fn state(&self) -> State {
        match self.phase {
            Phase::Closed(_) => State::Closed,
            Phase::Open { .. } => State::Open,
            Phase::HalfOpen { .. } => State::HalfOpen,
            Phase::ForcedOpen => State::ForcedOpen,
            Phase::Disabled => State::Disabled,
        }
    }

    /// Makes the one move that time alone causes.
    pub(crate) fn advance(&mut self, now: Instant) {
        if let Phase::Open { since, length, failed_probes } = self.phase
            && now - since >= length
        {
            self.enter(Phase::HalfOpen { probes: vec![], admitted: 0, passed: 0, failed_probes });
        }
    }

    /// Lets a call in, or says when to come back.
    pub(crate) fn admit(&mut self, now: Instant) -> Result<Role, Duration> {
        self.advance(now);
        let patience = self.hang_time().max(LONG_HANG);
        let wait = match &mut self.phase {
            Phase::Closed(_) => return Ok(Role::Counted),
            Phase::Disabled => return Ok(Role::Uncounted),
            Phase::ForcedOpen => return Err(self.settings.open_for),
            Phase::Open { since, length, .. } => *length - (now - *since),
            Phase::HalfOpen { probes, admitted, passed, .. } => {
                probes.retain(|probe| now - probe.since < patience);
                if probes.is_empty() || probes.len() as u32 + *passed < self.settings.probes {
                    *admitted = admitted.wrapping_add(1);
                    probes.push(Probe { number: *admitted, since: now });
                    return Ok(Role::Probe(*admitted));
                }
                self.settings.open_for.min(Duration::from_secs(1))
            }
        };
        if self.settings.observe_only { Ok(Role::Uncounted) } else { Err(wait) }
    }

    /// Counts successes that were not timed.
    pub(crate) fn add_successes(&mut self, count: u64, at: Instant) {
        if let (Phase::Closed(window), 1..) = (&mut self.phase, count) {
            window.add(&self.settings, Counts::good(count), at);
        }
    }

    /// Records how a call ended. `took` is known if the call was timed.
    pub(crate) fn record(
        &mut self,
        (generation, role): (u64, Role),
        verdict: Verdict,
        took: Option<Duration>,
        now: Instant,
    ) {
        if generation != self.generation {
            return;
        }
        let counts = self.weigh(verdict, took, now);
        match (&mut self.phase, role, counts) {
            (Phase::Closed(window), Role::Counted, Some(counts)) => {
                let unwell = window.add(&self.settings, counts, now);
                if unwell {
                    self.open(0, now);
                }
            }
            (Phase::HalfOpen { probes, passed, failed_probes, .. }, Role::Probe(number), _) => {
                let Some(slot) = probes.iter().position(|probe| probe.number == number) else {
                    return;
                };
                probes.swap_remove(slot);
                let failed_probes = failed_probes.saturating_add(1);
                match counts {
                    None => {}
                    Some(counts) if counts.is_bad() => self.open(failed_probes, now),
                    Some(_) if *passed + 1 < self.settings.probes => *passed += 1,
                    Some(_) => self.close(),
                }
            }
            _ => {}
        }
    }

    /// What a call adds to the counts, if it says anything of the service.
    fn weigh(&mut self, verdict: Verdict, took: Option<Duration>, now: Instant) -> Option<Counts> {
        let failed = match (verdict, took) {
            (Verdict::Healthy, None) => false,
            (Verdict::Healthy, Some(took)) => {
                let usual = self.usual_latency.unwrap_or(took);
                self.usual_latency = Some(usual - usual / 16 + took / 16);
                false
            }
            (Verdict::Unhealthy, _) => true,
            (Verdict::Abandoned, Some(took)) if took > self.hang_time() => {
                self.last_hang = Some(now);
                true
            }
            (Verdict::Abandoned | Verdict::Unsent, _) => return None,
        };
        let limit = self.settings.slow_calls.map(|(slower_than, _)| slower_than);
        let slow = took.zip(limit).is_some_and(|(took, limit)| took > limit);
        Some(Counts { calls: 1, failed: failed.into(), slow: slow.into() })
    }

    fn hang_time(&self) -> Duration {
        self.usual_latency.map_or(LONG_HANG, |usual| SHORTEST_HANG.max(usual * HANG_FACTOR))
    }

    /// Whether a sample of the calls' latencies is enough. It is not while hangs are being seen,
    /// for each of them has to be counted.
    pub(crate) fn can_sample(&self, now: Instant) -> bool {
        self.settings.slow_calls.is_none() && self.last_hang.is_none_or(|at| now - at > LONG_HANG)
    }

    pub(crate) fn is_idle(&mut self, now: Instant) -> bool {
        match &mut self.phase {
            Phase::Closed(window) => window.is_clean(&self.settings, now),
            // One that nobody has called for so long would otherwise keep its room for ever.
            Phase::Open { since, length, .. } => {
                now - *since > length.saturating_add(self.settings.longest_open())
            }
            Phase::Disabled => !self.wanted,
            _ => false,
        }
    }

    pub(crate) fn configure(&mut self, settings: Option<Breaker>) {
        let kind = |settings: &Breaker| std::mem::discriminant(&settings.window);
        let was_wanted = std::mem::replace(&mut self.wanted, settings.is_some());
        if let Some(settings) = settings {
            if let Phase::Closed(window) = &mut self.phase
                && kind(&settings) != kind(&self.settings)
            {
                *window = Window::default();
            }
            self.settings = settings;
        }
        // An operator's word outlasts new settings.
        if was_wanted != self.wanted && !matches!(self.phase, Phase::ForcedOpen) {
            self.close();
        }
    }

    pub(crate) fn close(&mut self) {
        self.enter(if self.wanted { Phase::Closed(Window::default()) } else { Phase::Disabled });
    }

    pub(crate) fn force_open(&mut self) {
        self.enter(Phase::ForcedOpen);
    }

    pub(crate) fn disable(&mut self) {
        self.enter(Phase::Disabled);
    }

    fn open(&mut self, failed_probes: u32, now: Instant) {
        let doubled = self.settings.open_for.saturating_mul(2u32.saturating_pow(failed_probes));
        let longest = doubled.min(self.settings.longest_open());
        // Jitter keeps a fleet's probes apart, but never cuts below `open_for`.
        let shortest = (longest - longest / 5).max(self.settings.open_for);
        let length = rand::random_range(shortest..=longest);
        self.enter(Phase::Open { since: now, length, failed_probes });
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.generation += 1;
    }
}
