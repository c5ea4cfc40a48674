//! The recent calls of a closed breaker, and whether they are reason to open it.

use std::collections::VecDeque;

use tokio::time::Instant;

use crate::settings::{Breaker, Span};

/// A time window forgets its calls in this many steps.
const BUCKETS: u32 = 20;

#[derive(Debug, Default)]
pub(crate) struct Window {
    /// Oldest first. In a count window, a bucket is one bad call or a run of good ones.
    buckets: VecDeque<Bucket>,
    total: Counts,
    /// The failures since the last call that did not fail, and when they began.
    streak: Option<(u32, Instant)>,
    /// When the bad calls began that have kept a count window over its rate. Under heavy traffic
    /// such a window turns over faster than `min_span`.
    over_since: Option<Instant>,
}

#[derive(Debug)]
struct Bucket {
    opened: Instant,
    counts: Counts,
    first_bad: Option<Instant>,
}

/// Some calls, of which some failed and some were slow.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub calls: u64,
    pub failed: u64,
    pub slow: u64,
}

impl Counts {
    pub(crate) fn good(calls: u64) -> Self {
        Self { calls, ..Self::default() }
    }

    pub(crate) fn is_bad(self) -> bool {
        self.failed + self.slow > 0
    }

    fn combine(&mut self, other: Self, by: fn(u64, u64) -> u64) {
        self.calls = by(self.calls, other.calls);
        self.failed = by(self.failed, other.failed);
        self.slow = by(self.slow, other.slow);
    }
}

impl Window {
    /// Adds one bad call or any number of good ones. True if the breaker should open.
    pub(crate) fn add(&mut self, settings: &Breaker, counts: Counts, now: Instant) -> bool {
        self.insert(settings.window, counts, now);
        self.forget(settings.window, now);
        self.streak = (counts.failed > 0).then(|| {
            self.streak.map_or((1, now), |(length, since)| (length.saturating_add(1), since))
        });

        let first_bad = || self.buckets.iter().find_map(|bucket| bucket.first_bad);
        self.over_since = match settings.window {
            _ if !self.is_over_rate(settings) => None,
            Span::Time(_) => first_bad(),
            Span::Count(_) => self.over_since.or_else(first_bad),
        };
        let long_streak =
            self.streak.filter(|(length, _)| *length >= settings.consecutive_failures);
        let mut onsets = self.over_since.into_iter().chain(long_streak.map(|(_, since)| since));
        counts.is_bad() && onsets.any(|since| now - since >= settings.min_span)
    }

    /// Whether no bad call is remembered.
    pub(crate) fn is_clean(&mut self, settings: &Breaker, now: Instant) -> bool {
        self.forget(settings.window, now);
        !self.total.is_bad()
    }

    fn is_over_rate(&self, settings: &Breaker) -> bool {
        let reaches = |bad: u64, rate: f64| bad as f64 / self.total.calls as f64 >= rate;
        self.total.calls >= settings.enough_calls()
            && (reaches(self.total.failed, settings.failure_rate)
                || settings.slow_calls.is_some_and(|(_, rate)| reaches(self.total.slow, rate)))
    }

    fn insert(&mut self, span: Span, counts: Counts, now: Instant) {
        self.total.combine(counts, u64::saturating_add);
        let first_bad = counts.is_bad().then_some(now);
        let has_room = |bucket: &&mut Bucket| match span {
            Span::Time(length) => now - bucket.opened < length / BUCKETS,
            Span::Count(_) => !counts.is_bad() && !bucket.counts.is_bad(),
        };
        match self.buckets.back_mut().filter(has_room) {
            Some(bucket) => {
                bucket.counts.combine(counts, u64::saturating_add);
                bucket.first_bad = bucket.first_bad.or(first_bad);
            }
            None => self.buckets.push_back(Bucket { opened: now, counts, first_bad }),
        }
    }

    fn forget(&mut self, span: Span, now: Instant) {
        while let Some(oldest) = self.buckets.front_mut() {
            let excess = match span {
                Span::Time(length) if now - oldest.opened >= length => oldest.counts.calls,
                Span::Time(_) => 0,
                Span::Count(calls) => self.total.calls.saturating_sub(calls.into()),
            };
            if excess < oldest.counts.calls {
                oldest.counts.calls -= excess;
                self.total.calls -= excess;
                return;
            }
            self.total.combine(oldest.counts, u64::saturating_sub);
            self.buckets.pop_front();
        }
    }
}
