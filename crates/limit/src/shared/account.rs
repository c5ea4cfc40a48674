//! What this process has spent of a shared rate limit, and what Redis has yet to hear of that.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::micros;
use crate::{cost::Receipt, window::Window};

#[derive(Default)]
pub(super) struct Account {
    pub spent: Window,
    unsent: Changes,
}

#[derive(Default)]
pub(super) struct Changes {
    costs: Window,
    /// By their entries in Redis, of which a window has few.
    refunds: HashMap<u64, u64>,
}

impl Account {
    /// Counts a cost that Redis has granted, under `shared_entry`, or else has yet to hear of.
    pub(super) fn spend(
        &mut self,
        cost: u64,
        shared_entry: Option<u64>,
        expires: Instant,
        length: Duration,
    ) -> Receipt {
        // Old entries go only when someone looks.
        let now = Instant::now();
        self.spent.spent(now);
        let own_entry = self.spent.add(cost, expires, length);
        if shared_entry.is_none() {
            self.unsent.costs.spent(now);
            self.unsent.costs.add(cost, own_entry, length);
        }
        Receipt { own_entry: Some(own_entry), shared_entry }
    }

    pub(super) fn refund(&mut self, cost: u64, Receipt { own_entry, shared_entry }: Receipt) {
        own_entry.inspect(|entry| self.spent.refund(cost, *entry));
        match (shared_entry, own_entry) {
            (Some(entry), _) => *self.unsent.refunds.entry(entry).or_default() += cost,
            (None, Some(entry)) => self.unsent.costs.refund(cost, entry),
            (None, None) => {}
        }
    }

    /// Redis has lost what was spent from `since` on.
    pub(super) fn lose(&mut self, since: Instant, length: Duration) {
        let oldest_unsent = self.unsent.costs.entries().next().map(|(_, expires)| expires);
        let from = oldest_unsent.into_iter().fold(since + length, Instant::min);
        // `spent` has had its refunds already.
        self.unsent = Changes::default();
        for (cost, expires) in self.spent.entries().filter(|(_, expires)| *expires >= from) {
            self.unsent.costs.add(cost, expires, length);
        }
    }

    pub(super) fn has_changes(&mut self) -> bool {
        !self.unsent.refunds.is_empty() || self.unsent.costs.spent(Instant::now()) > 0
    }

    pub(super) fn take_changes(&mut self) -> Option<Changes> {
        self.has_changes().then(|| std::mem::take(&mut self.unsent))
    }

    /// Sending failed. A cost may then count twice, but a refund must not.
    pub(super) fn put_back(&mut self, changes: Changes, may_have_applied: bool, length: Duration) {
        let newer = std::mem::replace(&mut self.unsent, changes);
        self.unsent.refunds.retain(|_, _| !may_have_applied);
        newer
            .costs
            .entries()
            .for_each(|(cost, expires)| _ = self.unsent.costs.add(cost, expires, length));
        for (entry, cost) in newer.refunds {
            *self.unsent.refunds.entry(entry).or_default() += cost;
        }
    }
}

impl Changes {
    /// As `correct.lua` takes them.
    pub(super) fn numbers(&self, now: Instant) -> impl Iterator<Item = u64> {
        let costs =
            self.costs.entries().map(move |(cost, expires)| [0, micros(expires - now), cost]);
        costs.chain(self.refunds.iter().map(|(entry, cost)| [*entry, 0, *cost])).flatten()
    }
}
