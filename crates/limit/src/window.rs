//! What has been spent of a quota, and when each part of it stops counting.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

/// Spending is kept in about this many entries, so a window gives up under 1% of its quota.
const ENTRIES: u32 = 128;

#[derive(Debug, Default)]
pub(crate) struct Window {
    /// In order of expiry.
    entries: VecDeque<Entry>,
    total: u64,
}

#[derive(Debug)]
struct Entry {
    /// When the first cost in it would have expired alone.
    earliest: Instant,
    expires: Instant,
    cost: u64,
}

impl Window {
    /// What still counts at `now`.
    pub(crate) fn spent(&mut self, now: Instant) -> u64 {
        while let Some(entry) = self.entries.front().filter(|entry| entry.expires <= now) {
            self.total -= entry.cost;
            self.entries.pop_front();
        }
        self.total
    }

    /// Counts `cost` until `expires` or a little later. Returns what [`refund`](Self::refund) needs.
    pub(crate) fn add(&mut self, cost: u64, expires: Instant, length: Duration) -> Instant {
        self.total += cost;
        match self.entries.back_mut() {
            Some(last) if expires <= last.expires.max(last.earliest + length / ENTRIES) => {
                (last.cost, last.expires) = (last.cost + cost, last.expires.max(expires));
                last.expires
            }
            _ => {
                self.entries.push_back(Entry { earliest: expires, expires, cost });
                expires
            }
        }
    }

    pub(crate) fn refund(&mut self, cost: u64, expires: Instant) {
        let holds_it = |entry: &&mut Entry| (entry.earliest..=entry.expires).contains(&expires);
        if let Some(entry) = self.entries.iter_mut().rfind(holds_it) {
            let cost = cost.min(entry.cost);
            entry.cost -= cost;
            self.total -= cost;
        }
    }

    /// How long it is until `cost` more has passed, if `limit` may count at a time for `length`.
    pub(crate) fn wait(
        &mut self,
        cost: u64,
        limit: u64,
        length: Duration,
        now: Instant,
    ) -> Duration {
        let full_windows = cost.saturating_sub(1) / limit;
        let mut excess = (self.spent(now) + cost - full_windows * limit).saturating_sub(limit);
        let mut until = now;
        for entry in &self.entries {
            if excess == 0 {
                break;
            }
            (excess, until) = (excess.saturating_sub(entry.cost), entry.expires);
        }
        let further = length.saturating_mul(full_windows.try_into().unwrap_or(u32::MAX));
        (until - now).saturating_add(further)
    }

    /// Counts what has been spent for a new length of time.
    pub(crate) fn change_length(&mut self, old: Duration, new: Duration, now: Instant) {
        let moved = |at: Instant| (at + new).checked_sub(old).unwrap_or(now);
        for entry in &mut self.entries {
            (entry.earliest, entry.expires) = (moved(entry.earliest), moved(entry.expires));
        }
    }

    /// Each cost with its expiry.
    #[cfg(feature = "redis")]
    pub(crate) fn entries(&self) -> impl Iterator<Item = (u64, Instant)> {
        self.entries.iter().map(|entry| (entry.cost, entry.expires))
    }
}
