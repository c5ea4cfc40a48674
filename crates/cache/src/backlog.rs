//! Invalidations that are still owed: those that failed, and second ones that are not yet due.
//!
//! It is bounded. Past the bound, what is owed becomes one invalidation of every key.

use std::collections::BTreeMap;

use ahash::HashMap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::shared::Key;

const MAX_KEYS: usize = 100_000;
const KEYS_PER_TRY: usize = 500;

#[derive(Default)]
pub(crate) struct Backlog {
    state: Mutex<State>,
    pub changed: Notify,
}

#[derive(Default)]
struct State {
    /// Numbers each invalidation, so that a try which began before it cannot clear it.
    serial: u64,
    /// The shared tier is not trusted for these keys.
    failed: HashMap<Key, u64>,
    /// Nor for any key.
    all_failed: Option<u64>,
    later: BTreeMap<(Instant, u64), Key>,
    all_later: Option<Instant>,
    has_worker: bool,
}

/// What an invalidation covers.
#[derive(Clone, Copy)]
pub(crate) enum Scope<'a> {
    Keys(&'a [Key]),
    All,
}

pub(crate) enum Job {
    /// Invalidate these keys, or all, and then report the serial to [`Backlog::paid`].
    Retry(Option<Vec<Key>>, u64),
    /// Forget these keys, or all, in this process. They have joined the failed ones.
    Forget(Option<Vec<Key>>),
    SleepUntil(Instant),
}

impl Backlog {
    pub fn trusts(&self, key: &str) -> bool {
        let state = self.state.lock();
        state.all_failed.is_none() && !state.failed.contains_key(key)
    }

    /// Notes an invalidation that is owed now, or `at` a later time. Says whether a worker must be
    /// started.
    pub fn owe(&self, scope: Scope<'_>, at: Option<Instant>) -> bool {
        let mut state = self.state.lock();
        state.owe(scope, at);
        self.changed.notify_waiters();
        !std::mem::replace(&mut state.has_worker, true)
    }

    /// The worker's next job. With none left, the worker must end.
    pub fn next_job(&self, now: Instant) -> Option<Job> {
        let mut state = self.state.lock();
        if state.all_later.take_if(|at| *at <= now).is_some() {
            state.owe(Scope::All, None);
            return Some(Job::Forget(None));
        }
        let not_due = state.later.split_off(&(now, u64::MAX));
        let due: Vec<_> = std::mem::replace(&mut state.later, not_due).into_values().collect();
        if !due.is_empty() {
            state.owe(Scope::Keys(&due), None);
            return Some(Job::Forget(Some(due)));
        }
        if state.all_failed.is_some() || !state.failed.is_empty() {
            let some_keys = || state.failed.keys().take(KEYS_PER_TRY).cloned().collect();
            return Some(Job::Retry(state.all_failed.is_none().then(some_keys), state.serial));
        }
        let next =
            state.later.keys().next().map(|(at, _)| *at).into_iter().chain(state.all_later).min();
        if next.is_none() {
            state.has_worker = false;
            self.changed.notify_waiters();
        }
        next.map(Job::SleepUntil)
    }

    /// An invalidation that began at `serial` has landed.
    pub fn paid(&self, scope: Scope<'_>, serial: u64) {
        let mut state = self.state.lock();
        match scope {
            Scope::All => _ = state.all_failed.take_if(|owed| *owed <= serial),
            Scope::Keys(keys) => keys.iter().for_each(|key| {
                if state.failed.get(key).is_some_and(|owed| *owed <= serial) {
                    state.failed.remove(key);
                }
            }),
        }
    }

    pub fn is_empty(&self) -> bool {
        !self.state.lock().has_worker
    }
}

impl State {
    fn owe(&mut self, scope: Scope<'_>, at: Option<Instant>) {
        self.serial += 1;
        match (scope, at) {
            (Scope::Keys(keys), None) if self.failed.len() + keys.len() <= MAX_KEYS => {
                self.failed.extend(keys.iter().map(|key| (key.clone(), self.serial)));
            }
            (Scope::Keys(keys), Some(at)) if self.later.len() + keys.len() <= MAX_KEYS => {
                for key in keys {
                    self.serial += 1;
                    self.later.insert((at, self.serial), key.clone());
                }
            }
            (_, None) => {
                self.failed = HashMap::default();
                self.all_failed = Some(self.serial);
            }
            (_, Some(at)) => self.all_later = self.all_later.max(Some(at)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_try_does_not_pay_for_a_failure_that_came_after_it_began() {
        let (backlog, keys) = (Backlog::default(), [Key::from("a")]);
        backlog.owe(Scope::Keys(&keys), None);
        let Some(Job::Retry(_, serial)) = backlog.next_job(Instant::now()) else { panic!() };
        backlog.owe(Scope::Keys(&keys), None);
        backlog.paid(Scope::Keys(&keys), serial);
        assert!(!backlog.trusts("a") && backlog.trusts("b"));
    }

    #[test]
    fn too_many_failures_become_one_invalidation_of_everything() {
        let backlog = Backlog::default();
        for n in 0..=MAX_KEYS {
            backlog.owe(Scope::Keys(&[n.to_string().into()]), None);
        }
        assert!(!backlog.trusts("any") && backlog.state.lock().failed.is_empty());
        let Some(Job::Retry(None, serial)) = backlog.next_job(Instant::now()) else { panic!() };
        backlog.paid(Scope::All, serial);
        assert!(backlog.trusts("0") && backlog.next_job(Instant::now()).is_none());
    }
}
