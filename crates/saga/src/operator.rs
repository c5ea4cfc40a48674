//! Dealing with parked sagas through their log alone, for a tool that does not have their code.

use std::time::Duration;

use staunch_core::BoxError;
use staunch_store::{StoreError, watch::log_id};

use crate::{
    Error, ParkReason, Parked, Status, Value,
    drive::WAITING,
    progress::{Next, Progress},
    store::{Claim, Entry, Lease, Owner, Record, Store},
    values::{decode, encode},
};

const LEASE: Duration = Duration::from_secs(30);
/// The cause that marks a saga whose last output has not been read by its own code yet.
const GIVEN: &str = "an operator gave the last step's output";

/// The parked sagas of one name. It runs no step: the service's workers go on from what it writes.
pub struct Operator<'a> {
    name: &'a str,
    store: &'a dyn Store,
}

impl<'a> Operator<'a> {
    /// `name` is that of the sagas' definition.
    pub fn new(name: &'a str, store: &'a dyn Store) -> Self {
        Self { name, store }
    }

    /// What events and the command `staunch` call the saga with this ID.
    pub fn log_id(&self, id: &str) -> String {
        log_id(self.name, id)
    }

    /// As [`Saga::parked`](crate::Saga::parked).
    pub async fn parked(&self, after: Option<&str>, limit: u32) -> Result<Vec<Parked>, Error> {
        let page = self.store.parked(self.name, after.unwrap_or_default(), limit).await;
        Ok(page.map_err(failed)?.iter().map(Parked::of).collect())
    }

    /// A parked saga's input, and its outputs so far. Each is `None` if it is not a `T`.
    pub async fn values<T: Value>(
        &self,
        saga: &Parked,
    ) -> Result<(Option<T>, Vec<Option<T>>), Error> {
        let record = self.read(saga).await?;
        let outputs = Progress::read(&record.progress).map(|it| it.outputs).unwrap_or_default();
        let outputs = outputs.iter().map(|output| decode(hex::decode(output).ok()?));
        Ok((decode(record.input), outputs.collect()))
    }

    /// Has its step tried afresh. After [`ParkReason::StepInDoubt`], first find out that the step
    /// did not take effect.
    pub async fn retry(&self, saga: &Parked) -> Result<(), Error> {
        self.go_on(saga, |progress| {
            progress.retry.failures = 0;
            progress.retry.in_doubt &= saga.reason != ParkReason::StepInDoubt;
            Ok(())
        })
        .await
    }

    /// Takes its undo as done, or its action as done with this output. If that is of the wrong
    /// type, the saga is parked as unreadable, and can be given another.
    pub async fn skip(&self, saga: &Parked, output: &impl Value) -> Result<(), Error> {
        self.go_on(saga, |progress| {
            match saga.reason {
                ParkReason::Unreadable if saga.cause.as_deref() == Some(GIVEN) => {
                    _ = progress.outputs.pop()
                }
                reason @ (ParkReason::Unreadable | ParkReason::OtherVersion) => {
                    return Err(Error::Parked { reason, source: None });
                }
                _ => {}
            }
            if let Next::Do(_) = progress.next() {
                let unfit = |_| Error::Invalid("the output cannot be stored".into());
                progress.step_succeeded(&encode(output).map_err(unfit)?);
                (progress.retry.idle, progress.retry.cause) = (true, Some(GIVEN.into()));
            } else {
                progress.skip_undo();
            }
            Ok(())
        })
        .await
    }

    /// Ends it where it stands. Its ID answers [`Error::Abandoned`] for `window`.
    pub async fn abandon(&self, saga: &Parked, window: Duration) -> Result<(), Error> {
        let record = self.read(saga).await?;
        let (status, progress, due_in) = (Status::Abandoned, &*record.progress, Some(window));
        self.replace(&record, Entry { number: 1, status, progress, reason: None, due_in }).await
    }

    /// The record, unless it has changed since `saga` was listed.
    async fn read(&self, saga: &Parked) -> Result<Record, Error> {
        let record = self.store.read(self.name, &saga.id).await.map_err(failed)?;
        let is_same = |it: &Record| it.status == Status::Parked && Parked::of(it) == *saga;
        record.filter(is_same).ok_or(Error::NotParked)
    }

    async fn go_on(
        &self,
        saga: &Parked,
        change: impl FnOnce(&mut Progress) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let record = self.read(saga).await?;
        let progress = Progress::read(&record.progress);
        let mut progress = progress.map_err(|reason| Error::Parked { reason, source: None })?;
        change(&mut progress)?;
        self.replace(&record, waiting(&progress.write())).await
    }

    async fn replace(&self, record: &Record, entry: Entry<'_>) -> Result<(), Error> {
        let lease = Lease { owner: Owner::random(), length: LEASE };
        let claimed = self.store.claim(self.name, Claim::Parked(&record.id), lease).await;
        let claimed = claimed.map_err(failed)?.pop().ok_or(Error::NotParked)?;
        // If it has moved on and been parked again meanwhile, the entry is about another step.
        let is_same = claimed.progress == record.progress;
        let entry = if is_same { entry } else { waiting(&claimed.progress) };
        let is_written = self.store.write(self.name, &record.id, lease.owner, entry).await;
        (is_written.map_err(failed)? && is_same).then_some(()).ok_or(Error::NotParked)
    }
}

fn waiting(progress: &str) -> Entry<'_> {
    let due_in = Some(Duration::ZERO);
    Entry { number: 1, status: Status::Active, progress, reason: Some(WAITING), due_in }
}

fn failed(error: BoxError) -> Error {
    Error::Store(StoreError::backend(error))
}

impl std::fmt::Debug for Operator<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Operator").finish_non_exhaustive()
    }
}
