//! The retries that wait for the budget, and how many of them may go when the service is back.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    task::Waker,
};

use tokio::time::Instant;

/// Waiters by the number of their failure. Each is a call under way, and leaves when it is dropped.
#[derive(Debug, Default)]
pub(super) struct Queue {
    waiters: BTreeMap<u64, Waiter>,
    /// The unproven ones, by when their delay ends. The first keeps the timer for the next scout.
    unproven: BTreeSet<(Instant, u64)>,
    /// The first of these keeps the timer for a lull in the traffic.
    backlog: BTreeSet<u64>,
    /// How many are not strays.
    from_outage: usize,
    /// To be woken once the lock is released.
    pub to_wake: Vec<Waker>,
}

#[derive(Debug)]
pub(super) struct Waiter {
    pub standing: Standing,
    pub cause: Cause,
    /// Whether the server asked for its delay.
    pub hinted: bool,
    pub joined: Joined,
    /// When its own delay ends.
    pub due: Instant,
    /// From when it waits for an outage to end.
    pub patient_from: Instant,
    /// When it gives up, whatever happens.
    pub latest: Instant,
    pub waker: Option<Waker>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    /// No attempt that started after its failure has been answered.
    Unproven,
    /// The service is back, but there is no room for this retry yet.
    Backlog,
    Cleared,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    /// A failure among successes. Its retry adds no more load than such failures always do.
    Stray,
    /// A failure among failures.
    Outage,
    /// The call has made no attempt. It is held because the server told every call to wait.
    Held,
}

/// When a call first waited, and how many calls had arrived by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Joined {
    pub at: Instant,
    pub arrivals: u64,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    /// Whether any waiter's release depends on the calls that arrive.
    pub(super) fn needs_arrivals(&self) -> bool {
        self.from_outage > 0
    }

    pub(super) fn get_mut(&mut self, id: u64) -> Option<&mut Waiter> {
        self.waiters.get_mut(&id)
    }

    /// Whether this waiter keeps a timer on behalf of the others with its standing.
    pub(super) fn is_first(&self, id: u64) -> bool {
        self.firsts().contains(&Some(id))
    }

    pub(super) fn insert(&mut self, id: u64, waiter: Waiter) {
        self.from_outage += usize::from(waiter.cause != Cause::Stray);
        self.unproven.insert((waiter.due, id));
        self.waiters.insert(id, Waiter { standing: Standing::Unproven, ..waiter });
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<Waiter> {
        let (was_first, waiter) = (self.is_first(id), self.waiters.remove(&id)?);
        self.from_outage -= usize::from(waiter.cause != Cause::Stray);
        self.unproven.remove(&(waiter.due, id));
        self.backlog.remove(&id);
        if was_first {
            self.wake_firsts();
        }
        Some(waiter)
    }

    /// The service has answered since the failures `ids`. Clears the strays among them, and as many
    /// of the others as there is room for.
    pub(super) fn prove(&mut self, ids: Range<u64>, now: Joined) {
        let mut room = self.room(ids.clone(), now);
        for (id, waiter) in self.waiters.range_mut(ids) {
            self.unproven.remove(&(waiter.due, *id));
            if waiter.cause == Cause::Held {
                waiter.due = now.at;
                self.to_wake.extend(waiter.waker.take());
            }
            if waiter.cause != Cause::Stray {
                room -= 1.0;
            }
            if waiter.cause == Cause::Stray || room > -0.5 {
                waiter.standing = Standing::Cleared;
                self.to_wake.extend(waiter.waker.take());
            } else {
                waiter.standing = Standing::Backlog;
                self.backlog.insert(*id);
            }
        }
        self.wake_firsts();
    }

    /// The room that new calls leave for the waiters `ids`: their number, less the new calls that
    /// arrive in as long as they took to gather. A batch, or a pool whose workers all wait, leaves
    /// room for all. Steady arrivals leave none, since retries would come on top of them.
    fn room(&self, ids: Range<u64>, now: Joined) -> f64 {
        let from_outage = self.waiters.range(ids).filter(|(_, it)| it.cause != Cause::Stray);
        let joined = from_outage.map(|(_, waiter)| waiter.joined);
        let (Some(first), Some(last)) = (joined.clone().min(), joined.clone().max()) else {
            return 0.0;
        };
        let share = (last.at - first.at).div_duration_f64(now.at - first.at);
        let displaced = (now.arrivals - first.arrivals) as f64 * share;
        joined.count() as f64 - if displaced.is_nan() { 0.0 } else { displaced }
    }

    /// Clears the oldest waiter of the backlog. Returns false if there is none.
    pub(super) fn clear_one(&mut self) -> bool {
        let Some(waiter) = self.backlog.pop_first().and_then(|id| self.waiters.get_mut(&id)) else {
            return false;
        };
        waiter.standing = Standing::Cleared;
        self.to_wake.extend(waiter.waker.take());
        self.wake_firsts();
        true
    }

    pub(super) fn wake_firsts(&mut self) {
        for id in self.firsts().into_iter().flatten() {
            self.to_wake.extend(self.waiters.get_mut(&id).and_then(|waiter| waiter.waker.take()));
        }
    }

    fn firsts(&self) -> [Option<u64>; 2] {
        [self.unproven.first().map(|(_, id)| *id), self.backlog.first().copied()]
    }
}
