//! The rules on the share of calls that fail, or are slow.
//!
//! A call is counted where it started, and a share is of all the calls that started there, running
//! ones included. Counting calls as they end would see only the fast failures of a slow service
//! at first, and only the timeouts of a batch at last.
//!
//! Calls are numbered as they start. A bucket is a range of those numbers, so its size is known
//! without recording its successes.

use std::{collections::BTreeMap, ops::Bound, time::Duration};

use tokio::time::Instant;

use crate::settings::{Breaker, Span};

/// A count window forgets its calls in at most this many steps.
const COUNT_BUCKETS: u32 = 128;
/// How long after the window has passed a call it can still fail and be counted.
const LATE_FAILURES: Duration = Duration::from_secs(60);
const MOST_BUCKETS: usize = 1024;

/// A service whose true share of failures is this part of the set rate must not open the breaker,
const TOLERATED: f64 = 0.8;
/// so the share seen must be this many standard deviations above that.
const DEVIATIONS: f64 = 5.0;

#[derive(Debug)]
pub(crate) struct Window {
    /// The number of its first call.
    first: u64,
    /// By the number of their first call. A count window has only those with something in them.
    buckets: BTreeMap<u64, Bucket>,
    /// Since when a count window has been over its rate. Under heavy traffic it turns over faster
    /// than `min_span`.
    over_since: Option<Instant>,
}

#[derive(Debug)]
struct Bucket {
    opened: Instant,
    failed: u64,
    slow: u64,
    /// Calls that showed nothing of the service.
    ignored: u64,
    first_bad: Option<Instant>,
    /// The calls whose success is recorded too, and how many of them have succeeded.
    sampled: u64,
    sampled_good: u64,
}

/// What a call that has ended adds to the window.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Entry {
    Ignored,
    /// A call that was sampled, and was neither a failure nor slow.
    Good,
    Bad {
        failed: bool,
        slow: bool,
    },
}

/// Some calls, of which some failed and some were slow.
#[derive(Clone, Copy, Default)]
struct Counts {
    calls: f64,
    failed: f64,
    slow: f64,
}

impl Window {
    pub(crate) fn starting_at(first: u64) -> Self {
        Self { first, buckets: BTreeMap::new(), over_since: None }
    }

    /// Whether a call started while this window was open.
    pub(crate) fn covers(&self, number: u64) -> bool {
        number >= self.first
    }

    /// Notes the start of a call whose success will be recorded. In a time window, the first
    /// such call of each step begins a bucket.
    pub(crate) fn sample(&mut self, settings: &Breaker, number: u64, now: Instant) {
        if let Span::Time(length) = settings.window {
            let is_full = |(first, bucket): (&u64, &Bucket)| {
                *first < number && now - bucket.opened >= settings.window.step()
            };
            if self.buckets.last_key_value().is_none_or(is_full) {
                self.buckets.insert(number, Bucket::new(now));
            }
            let kept = length.saturating_add(LATE_FAILURES);
            while self.buckets.first_key_value().is_some_and(|(_, it)| now - it.opened > kept) {
                self.buckets.pop_first();
            }
        }
        if let Some((_, bucket)) = self.bucket(settings, number, now) {
            bucket.sampled += 1;
        }
    }

    /// When the newest bucket began. A step later, a call must be sampled.
    pub(crate) fn newest_bucket_opened(&self) -> Option<Instant> {
        self.buckets.last_key_value().map(|(_, bucket)| bucket.opened)
    }

    /// Adds the call `number`, where `next` is the number that the next call will have. Returns
    /// true if the breaker should open.
    pub(crate) fn add(
        &mut self,
        settings: &Breaker,
        (number, started): (u64, Instant),
        entry: Entry,
        next: u64,
    ) -> bool {
        let Some((first, bucket)) = self.bucket(settings, number, started) else { return false };
        match entry {
            Entry::Ignored => bucket.ignored += 1,
            Entry::Good => bucket.sampled_good += 1,
            Entry::Bad { failed, slow } => {
                bucket.failed += u64::from(failed);
                bucket.slow += u64::from(slow);
                bucket.first_bad = Some(bucket.first_bad.map_or(started, |it| it.min(started)));
                let onset = match settings.window {
                    Span::Time(length) => self.onset_in_time(settings, length, first, next),
                    Span::Count(calls) => self.onset_in_count(settings, calls, first, next),
                };
                return onset.is_some_and(|onset| started - onset >= settings.shortest_outage())
                    && !self.has_recovered_since(settings, first);
            }
        }
        false
    }

    /// The bucket that a call is in, unless that has been forgotten.
    fn bucket(
        &mut self,
        settings: &Breaker,
        number: u64,
        now: Instant,
    ) -> Option<(u64, &mut Bucket)> {
        if self.buckets.len() > MOST_BUCKETS {
            self.buckets.pop_first();
        }
        let Span::Count(calls) = settings.window else {
            return self.buckets.range_mut(..=number).next_back().map(|(first, it)| (*first, it));
        };
        let first = number - number.checked_sub(self.first)? % bucket_size(calls);
        Some((first, self.buckets.entry(first).or_insert_with(|| Bucket::new(now))))
    }

    /// When the trouble began, if the `length` of calls up to the bucket `last` is over a rate.
    fn onset_in_time(
        &self,
        settings: &Breaker,
        length: Duration,
        last: u64,
        next: u64,
    ) -> Option<Instant> {
        let (opened, end) = (self.buckets[&last].opened, self.after(last).next());
        let end = end.map_or(next, |(first, _)| *first);
        let window = || {
            let newest_first = self.buckets.range(..=last).rev();
            newest_first.take_while(|(_, it)| opened - it.opened < length).scan(
                end,
                |end, (first, it)| {
                    Some((it.counts(std::mem::replace(end, *first) - first), it.first_bad))
                },
            )
        };
        let total = window().fold(Counts::default(), |total, (counts, _)| total.plus(counts, 1.0));
        if total.calls < settings.enough_calls() as f64 || !total.is_over_rate(settings) {
            return None;
        }
        if !settings.shortest_outage().is_zero() {
            // A burst of failures in an instant must not outweigh the seconds around it, so no
            // bucket counts for more than a typical one.
            let mut sizes: Vec<_> =
                window().map(|(it, _)| it.calls).filter(|it| *it > 0.0).collect();
            sizes.sort_by(f64::total_cmp);
            let typical = *sizes.get(sizes.len().checked_sub(1)? / 2)?;
            let evened = window().fold(Counts::default(), |total, (counts, _)| {
                total.plus(counts, (typical / counts.calls).min(1.0))
            });
            evened.is_over_rate(settings).then_some(())?;
        }
        window().filter_map(|(_, first_bad)| first_bad).last()
    }

    /// When the trouble began, if the `calls` calls up to the bucket `last` are over a rate.
    fn onset_in_count(
        &mut self,
        settings: &Breaker,
        calls: u32,
        last: u64,
        next: u64,
    ) -> Option<Instant> {
        let size = bucket_size(calls);
        let end = next.min(last + size);
        let (mut total, mut start, mut ignored) = (Counts::default(), end, 0);
        let reach = |ignored| end.saturating_sub(u64::from(calls) + ignored).max(self.first);
        for (first, bucket) in self.buckets.range(..=last).rev() {
            if first + size <= reach(ignored) {
                break;
            }
            (total, start) = (total.plus(bucket.counts(0), 1.0), *first);
            ignored += bucket.ignored;
        }
        total.calls = (end - start.min(reach(ignored))).saturating_sub(ignored) as f64;
        if total.calls < settings.enough_calls() as f64 || !total.is_over_rate(settings) {
            self.over_since = None;
            return None;
        }
        // From the middle one of the bad calls, so that a stray does not make a blip look long.
        let mut bad_before = 0.0;
        let middle = self.buckets.range(start..=last).find(|(_, bucket)| {
            bad_before += (bucket.failed + bucket.slow) as f64;
            2.0 * bad_before >= total.failed + total.slow
        });
        self.over_since = self.over_since.or(middle?.1.first_bad);
        self.over_since
    }

    /// Whether the calls since the bucket `last` show that its trouble is over. A hang is reported
    /// only at its timeout, by when the service may long be back.
    fn has_recovered_since(&self, settings: &Breaker, last: u64) -> bool {
        let since_first_good = self.after(last).skip_while(|(_, bucket)| bucket.sampled_good == 0);
        let (sampled, good) = since_first_good.fold((0, 0), |(sampled, good), (_, bucket)| {
            (sampled + bucket.sampled, good + bucket.sampled_good)
        });
        good as f64 > sampled as f64 * (1.0 - settings.lowest_rate())
    }

    fn after(&self, first: u64) -> impl Iterator<Item = (&u64, &Bucket)> {
        self.buckets.range((Bound::Excluded(first), Bound::Unbounded))
    }
}

fn bucket_size(window: u32) -> u64 {
    window.div_ceil(COUNT_BUCKETS).into()
}

impl Bucket {
    fn new(opened: Instant) -> Self {
        Self {
            opened,
            failed: 0,
            slow: 0,
            ignored: 0,
            first_bad: None,
            sampled: 0,
            sampled_good: 0,
        }
    }

    fn counts(&self, started: u64) -> Counts {
        let calls = started.saturating_sub(self.ignored) as f64;
        Counts { calls, failed: self.failed as f64, slow: self.slow as f64 }
    }
}

impl Counts {
    fn plus(self, other: Self, weight: f64) -> Self {
        Self {
            calls: self.calls + other.calls * weight,
            failed: self.failed + other.failed * weight,
            slow: self.slow + other.slow * weight,
        }
    }

    fn is_over_rate(self, settings: &Breaker) -> bool {
        let reaches = |bad: f64, rate: f64| {
            let tolerated = rate * TOLERATED;
            let by_chance = DEVIATIONS * (self.calls * tolerated * (1.0 - tolerated)).sqrt();
            bad / self.calls >= rate
                && (!settings.allows_for_chance() || bad >= self.calls * tolerated + by_chance)
        };
        reaches(self.failed, settings.failure_rate)
            || settings.slow_calls.is_some_and(|(_, rate)| reaches(self.slow, rate))
    }
}
