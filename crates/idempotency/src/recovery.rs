//! The question that settles a record in doubt, and its answers.

use std::{
    future::{Ready, ready},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use staunch_core::Deadline;

use crate::{
    DoubtCause, Key,
    detail::Detail,
    store::{Record, RecordId, State, Token},
};

/// A hook that hangs would keep every other caller from recovering the record.
const HOOK_TIMEOUT: Duration = Duration::from_secs(30);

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
    pub(crate) detail: Box<Detail>,
}

impl Doubt {
    /// `None` unless the record is in doubt.
    pub(crate) fn of(id: &RecordId, record: &Record) -> Option<Self> {
        let State::InDoubt { age } = record.state else { return None };
        let (key, detail) = (id.key(record.fingerprint)?, Box::new(Detail::read(&record.detail)));
        Some(Self { id: id.clone(), key, owner: record.owner, age, detail })
    }

    /// Asks `hook`, for a limited time.
    pub(crate) async fn ask<T>(&self, hook: impl Recover<T>) -> Recovery<T> {
        let answer = Deadline::after(HOOK_TIMEOUT).run(hook.recover(self.clone()));
        answer.await.unwrap_or(Recovery::Unknown)
    }

    /// The name of the `Idempotency` that it belongs to.
    pub fn name(&self) -> String {
        self.id.name()
    }

    /// What events and the command `staunch` call it. It is a hash of its name and key.
    pub fn log_id(&self) -> String {
        self.id.log_id()
    }

    /// The key of the run in doubt.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// How long it has been in doubt.
    pub fn age(&self) -> Duration {
        self.age
    }

    /// When it fell in doubt, by this machine's clock.
    pub fn since(&self) -> SystemTime {
        SystemTime::now().checked_sub(self.age).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// Why it is in doubt.
    pub fn cause(&self) -> DoubtCause {
        self.detail.cause
    }

    /// The name of the work's failure, such as `status 504`, if it failed and has one.
    pub fn failure(&self) -> Option<&str> {
        self.detail.failure.as_deref()
    }

    /// The work's last [note](crate::Claim::note).
    pub fn note(&self) -> Option<&str> {
        self.detail.note.as_deref()
    }

    /// Whether the work failed, and none of the calls that it made through staunch can have taken
    /// effect. staunch does not see other calls, nor those in tasks that the work spawned.
    pub fn saw_no_effect(&self) -> bool {
        self.detail.saw_no_effect
    }

    /// What the work left for [duplicates](crate::Claim::keep_reply).
    pub fn reply(&self) -> Option<&Bytes> {
        self.detail.reply.as_ref()
    }

    /// The key that the run's [steps](crate::Claim::key_for_steps) had. A hook can finish the work
    /// by running the same steps under it.
    pub fn key_for_steps(&self) -> Key {
        self.key.clone().for_steps()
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
