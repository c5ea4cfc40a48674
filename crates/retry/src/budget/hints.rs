//! Holding new calls back when the server tells every call to wait.
//!
//! A hint may be meant for one tenant only, and nothing in it says so. So after a hint, a sample of
//! new calls still goes. Only if they are told to wait too are later ones held.

use std::time::Duration;

use staunch_core::internal::saturating_later;
use tokio::time::Instant;

/// The sample is the calls of this long, so that a caller who makes one a second is in it,
const SAMPLE_TIME: Duration = Duration::from_millis(1250);
/// and at least this many.
const SAMPLE_SIZE: u32 = 10;
/// Once this many have been told to wait, more of the same callers would show nothing new.
const PLENTY: u32 = 100;
/// The share of the sample that must be told to wait. The rest may fail in other ways.
const TOLD_TO_WAIT: f64 = 0.9;
/// A sample that has settled nothing in this time is taken again.
const SAMPLE_LIFE: Duration = Duration::from_secs(30);
/// During a pause one call in this many still goes, in case it is another tenant's,
const PROBE_EVERY: u32 = 50;
/// and at least one in this time.
const PROBE_TIME: Duration = Duration::from_secs(10);
/// After an answer among hints, hints are taken to be for some callers only, for this long.
const MIXED_FOR: Duration = Duration::from_secs(10);

/// What is known of the hints that have not yet run out.
#[derive(Debug, Default)]
pub(super) struct Hints(Option<Live>);

#[derive(Debug)]
struct Live {
    /// When the last of them runs out.
    until: Instant,
    /// The number of the failure that brought the first.
    first: u64,
    phase: Phase,
}

#[derive(Debug)]
enum Phase {
    Sampling {
        since: Instant,
        sent: u32,
        /// Any of these may yet be answered.
        running: u32,
        told_to_wait: u32,
    },
    Paused {
        held: u32,
        last_probe: Instant,
    },
    /// Some calls are answered.
    Mixed,
}

/// What becomes of a new call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Arrival {
    Goes,
    GoesInSample(Sample),
    /// It goes in spite of a pause.
    GoesAsProbe,
    HeldUntil(Instant),
}

/// Which sample a call is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sample(u64);

/// How a call leaves the sample, other than by being answered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sampled {
    ToldToWait,
    Failed,
    /// It was dropped, refused or queued, and shows nothing.
    Withdrawn,
}

impl Hints {
    /// Whether new calls must ask [`arrive`](Self::arrive).
    pub(super) fn needs_arrivals(&self) -> bool {
        self.0.as_ref().is_some_and(|live| !matches!(live.phase, Phase::Mixed))
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.0.take_if(|live| live.until <= now);
    }

    /// The failure `number` brought a hint. `last_answer` is about when the service last answered.
    pub(super) fn hear(
        &mut self,
        number: u64,
        hint: Duration,
        last_answer: Option<Instant>,
        now: Instant,
    ) {
        let sampling = || Phase::Sampling { since: now, sent: 0, running: 0, told_to_wait: 0 };
        let live = self.0.get_or_insert(Live { until: now, first: number, phase: sampling() });
        live.until = live.until.max(saturating_later(now, hint));
        let starts_over = match live.phase {
            Phase::Sampling { since, .. } => now - since > SAMPLE_LIFE,
            Phase::Paused { .. } => false,
            Phase::Mixed => last_answer.is_none_or(|at| now - at > MIXED_FOR),
        };
        if starts_over {
            (live.first, live.phase) = (number, sampling());
        }
    }

    pub(super) fn leave_sample(&mut self, Sample(sample): Sample, how: Sampled) {
        if let Some(Live { first, phase, .. }) = &mut self.0
            && let Phase::Sampling { sent, running, told_to_wait, .. } = phase
            && *first == sample
        {
            *running -= 1;
            *sent -= u32::from(how == Sampled::Withdrawn);
            *told_to_wait += u32::from(how == Sampled::ToldToWait);
        }
    }

    /// When the sample ends, if plenty of it have been told to wait and none has been answered.
    pub(super) fn end_of_full_sample(&self) -> Option<Instant> {
        match self.0.as_ref()?.phase {
            Phase::Sampling { since, told_to_wait: PLENTY.., .. } => Some(since + SAMPLE_TIME),
            _ => None,
        }
    }

    /// The service answered an attempt that started after `failures` failures.
    pub(super) fn answer(&mut self, failures: u64) {
        if let Some(live) = self.0.as_mut().filter(|live| failures > live.first) {
            live.phase = Phase::Mixed;
        }
    }

    pub(super) fn arrive(&mut self, now: Instant) -> Arrival {
        let Some(Live { until, phase, first }) = &mut self.0 else { return Arrival::Goes };
        match phase {
            Phase::Sampling { since, sent, running, .. }
                if *sent < SAMPLE_SIZE || now - *since < SAMPLE_TIME =>
            {
                (*sent, *running) = (*sent + 1, *running + 1);
                Arrival::GoesInSample(Sample(*first))
            }
            Phase::Sampling { sent, running: 0, told_to_wait, .. }
                if f64::from(*told_to_wait) >= TOLD_TO_WAIT * f64::from(*sent) =>
            {
                *phase = Phase::Paused { held: 1, last_probe: now };
                Arrival::HeldUntil(*until)
            }
            Phase::Paused { held, last_probe }
                if *held + 1 < PROBE_EVERY && now - *last_probe < PROBE_TIME =>
            {
                *held += 1;
                Arrival::HeldUntil(*until)
            }
            Phase::Paused { .. } => {
                *phase = Phase::Paused { held: 0, last_probe: now };
                Arrival::GoesAsProbe
            }
            Phase::Sampling { .. } | Phase::Mixed => Arrival::Goes,
        }
    }
}
