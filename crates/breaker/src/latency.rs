//! How long the service's answers take, and so what to make of a call whose caller left first.

use std::time::Duration;

/// A call that has run this many times the usual latency is taken to hang,
const HANG_FACTOR: u32 = 3;
/// but never one that has run less than this,
const SHORTEST_HANG: Duration = Duration::from_millis(100);
/// and only after this long while the usual latency is unknown. No probe loses its slot sooner.
const LONG_HANG: Duration = Duration::from_secs(10);
/// About how many answers the average is over.
const MEMORY: u32 = 16;

/// A moving average of the healthy calls that were sampled.
#[derive(Debug, Default)]
pub(crate) struct Latency {
    usual: Option<Duration>,
    samples: u32,
}

/// What a call that was given up on says of the service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wait {
    /// Nothing: its answer was not yet due.
    Short,
    /// Its answer was late. That is common, but not many times in a row.
    Overdue,
    /// It is as bad as a failure.
    Hung,
}

impl Latency {
    pub(crate) fn add(&mut self, took: Duration) {
        self.samples = MEMORY.min(self.samples + 1);
        let usual = self.usual.unwrap_or(took);
        self.usual = Some(usual - usual / self.samples + took / self.samples);
    }

    pub(crate) fn rate(&self, waited: Duration) -> Wait {
        if waited > self.hang_time() {
            Wait::Hung
        } else if self.usual.is_some_and(|usual| waited > usual) {
            Wait::Overdue
        } else {
            Wait::Short
        }
    }

    /// How long a probe keeps its slot.
    pub(crate) fn probe_time(&self) -> Duration {
        self.hang_time().max(LONG_HANG)
    }

    fn hang_time(&self) -> Duration {
        self.usual.map_or(LONG_HANG, |usual| SHORTEST_HANG.max(usual * HANG_FACTOR))
    }
}
