//! Finds the keys that are read most, with a fixed number of counters (Misra and Gries).

use std::{sync::Arc, time::Duration};

use ahash::HashMap;
use tokio::time::Instant;

/// A key's count is short by at most the minute's reads divided by this.
const COUNTERS: usize = 4096;
const MINUTE: Duration = Duration::from_secs(60);

/// A key that this process reads often.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HotKey {
    /// The key.
    pub key: String,
    /// An estimate of its reads in this minute or the last, whichever is greater.
    pub reads_per_minute: u32,
}

#[derive(PartialEq)]
pub(crate) enum Heat {
    Cold,
    BecameHot,
    Hot,
}

pub(crate) struct Tracker {
    threshold: u32,
    minute_began: Instant,
    counts: HashMap<Arc<str>, u32>,
    /// The keys that passed the threshold in this minute or the last, with the last one's count.
    hot: HashMap<Arc<str>, u32>,
}

impl Tracker {
    pub fn new(threshold: u32, now: Instant) -> Self {
        Self { threshold, minute_began: now, counts: HashMap::default(), hot: HashMap::default() }
    }

    pub fn count(&mut self, key: &Arc<str>, reads: u32, now: Instant) -> Heat {
        self.turn_over(now);
        let mut total = 0;
        if let Some(count) = self.counts.get_mut(key) {
            *count = count.saturating_add(reads);
            total = *count;
        } else if self.counts.len() < COUNTERS {
            self.counts.insert(Arc::clone(key), reads);
            total = reads;
        } else {
            // Takes away no more than was added, so the cost for each read stays constant.
            self.counts.retain(|_, count| {
                *count = count.saturating_sub(reads);
                *count > 0
            });
        }
        if self.hot.contains_key(key) {
            Heat::Hot
        } else if total > self.threshold && self.hot.len() < 2 * COUNTERS {
            self.hot.insert(Arc::clone(key), 0);
            Heat::BecameHot
        } else {
            Heat::Cold
        }
    }

    pub fn hottest_first(&mut self, now: Instant) -> Vec<HotKey> {
        self.turn_over(now);
        let describe = |(key, &last): (&Arc<str>, &u32)| HotKey {
            key: key.to_string(),
            reads_per_minute: self.counts.get(key).map_or(last, |&current| current.max(last)),
        };
        let mut keys: Vec<_> = self.hot.iter().map(describe).collect();
        keys.sort_by_key(|hot| std::cmp::Reverse(hot.reads_per_minute));
        keys
    }

    fn turn_over(&mut self, now: Instant) {
        if now < self.minute_began + MINUTE {
            return;
        }
        let just_ended = now < self.minute_began + 2 * MINUTE;
        self.hot = self.counts.drain().filter(|(_, n)| just_ended && *n > self.threshold).collect();
        self.minute_began = if just_ended { self.minute_began + MINUTE } else { now };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_key_is_found_among_a_flood_of_others_in_bounded_memory_and_cools_down() {
        let (now, hot) = (Instant::now(), Arc::from("hot"));
        let mut tracker = Tracker::new(1000, now);
        for n in 0..200_000 {
            tracker.count(&n.to_string().into(), 1, now);
            if n % 150 == 0 {
                tracker.count(&hot, 1, now);
            }
            assert!(tracker.counts.len() <= COUNTERS);
        }
        let mut listed =
            |at| Vec::from_iter(tracker.hottest_first(at).into_iter().map(|hot| hot.key));
        assert_eq!(listed(now), ["hot"]);
        assert_eq!(listed(now + MINUTE), ["hot"]);
        assert!(listed(now + 2 * MINUTE).is_empty());
    }
}
