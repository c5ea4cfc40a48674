//! The question that settles a record in doubt, and its answers.

use std::future::{Ready, ready};
use std::time::Duration;

use crate::Key;
use crate::store::{RecordId, Token};

/// What the system of record says about a run that is in doubt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Recovery<T> {
    /// It happened, with this result. The result is stored and replayed.
    Found(T),
    /// It did not happen **and can no longer happen**, so the work may run again.
    NeverHappened,
    /// The record stays in doubt. "Not found yet" belongs here, as the old attempt may still land.
    Unknown,
}

/// A run that is in doubt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Doubt {
    pub(crate) id: RecordId,
    pub(crate) key: Key,
    /// Tells this run from a later one under the same key.
    pub(crate) owner: Token,
    pub(crate) age: Duration,
}

impl Doubt {
    /// The key of the run in doubt.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// How long it has been in doubt.
    pub fn age(&self) -> Duration {
        self.age
    }

    /// The [`downstream_key`](crate::Claim::downstream_key) that the run was given.
    pub fn downstream_key(&self) -> String {
        self.id.downstream_key()
    }
}

/// A hook for [`Call::recover`](crate::Call::recover): any `FnOnce(Doubt)` that returns a future of
/// a [`Recovery`].
pub trait Recover<T> {
    /// The answer to come.
    type Future: Future<Output = Recovery<T>>;

    /// Asks the system of record.
    fn recover(self, doubt: Doubt) -> Self::Future;
}

impl<T, R: FnOnce(Doubt) -> F, F: Future<Output = Recovery<T>>> Recover<T> for R {
    type Future = F;

    fn recover(self, doubt: Doubt) -> F {
        self(doubt)
    }
}

/// The hook of a call that has none.
#[derive(Clone, Copy, Debug)]
pub struct NoRecovery;

impl<T> Recover<T> for NoRecovery {
    type Future = Ready<Recovery<T>>;

    fn recover(self, _: Doubt) -> Self::Future {
        ready(Recovery::Unknown)
    }
}
