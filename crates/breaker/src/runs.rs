//! The rule on failures in a row.
//!
//! "In a row" is by the order in which calls started, for they end in another: fast failures come
//! back before the slow successes between them. So a run is a range of call numbers with no gap. A
//! call that succeeded, or is still running, is a gap, and a success needs no recording at all.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::Breaker;

/// A run can still grow only while its neighbours are running, so the oldest are forgotten.
const MOST_RUNS: usize = 1024;

/// The runs, by the number of their first call.
#[derive(Debug, Default)]
pub(crate) struct Runs(BTreeMap<u64, Run>);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    /// The number of its last call.
    pub last: u64,
    failures: u32,
    /// When its latest failure started.
    latest: Option<Instant>,
    /// When it had half the failures that open the breaker. Its span counts from here, so that a
    /// stray failure before a blip does not make the blip look long.
    half_way: Option<Instant>,
}

impl Runs {
    /// Adds a call, and returns the run that it is now in. `failed` is when it started, or `None`
    /// for a call that shows nothing, and so only joins the runs on either side of it.
    pub(crate) fn add(&mut self, settings: &Breaker, number: u64, failed: Option<Instant>) -> Run {
        let half = settings.consecutive_failures.div_ceil(2);
        let failures = u32::from(failed.is_some());
        let half_way = failed.filter(|_| half == 1);
        let (mut first, mut run) =
            (number, Run { last: number, failures, latest: failed, half_way });

        if let Some((&start, before)) = self.0.range(..number).next_back()
            && before.last + 1 == number
        {
            (first, run) = (start, before.followed_by(run, half));
        }
        if let Some(after) = self.0.remove(&(number + 1)) {
            run = run.followed_by(after, half);
        }
        self.0.insert(first, run);
        if self.0.len() > MOST_RUNS {
            self.0.pop_first();
        }
        run
    }
}

impl Run {
    /// Whether it has enough failures, over at least `min_span`, to open the breaker.
    pub(crate) fn is_outage(&self, settings: &Breaker, min_span: Duration) -> bool {
        let span = self.latest.zip(self.half_way).map(|(latest, half_way)| latest - half_way);
        self.failures >= settings.consecutive_failures && span >= Some(min_span)
    }

    fn followed_by(self, next: Self, half: u32) -> Self {
        let failures = self.failures.saturating_add(next.failures);
        let reached_in_next = next.half_way.or(next.latest).filter(|_| failures >= half);
        Self {
            last: next.last,
            failures,
            latest: self.latest.max(next.latest),
            half_way: self.half_way.or(reached_in_next),
        }
    }
}
