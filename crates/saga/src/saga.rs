//! Starting a saga, or joining one that has started.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use staunch_core::{BoxError, Deadline, deadline::within_current, nested::Sign};
use staunch_store::{Backlog, StoreError, background, fingerprint::Fingerprint, wait::Pauses};
use tokio::{sync::Semaphore, task::JoinHandle};

use crate::{
    Error, Outputs, ParkReason, Status, Value,
    builder::Definition,
    drive::{HeldLease, Origin},
    progress::Progress,
    store::{Claim, Record, Store},
    values::encode,
};

/// How long a second caller waits for the first.
const WAIT: Duration = Duration::from_secs(30);
pub(crate) const NAME_RULE: &str = "it must have 1 to 255 bytes and no NUL";

pub(crate) fn is_name(name: &str) -> bool {
    (1..=255).contains(&name.len()) && !name.contains('\0')
}

/// The definition of a saga with input `I`, and its store. `O` is the tuple of its steps' outputs.
/// Clones are cheap.
pub struct Saga<I, O = ()> {
    pub(crate) shared: Arc<Shared<I>>,
    pub(crate) outputs: PhantomData<fn() -> O>,
}

pub(crate) struct Shared<I> {
    pub definition: Definition<I>,
    pub store: Box<dyn Store>,
    pub recoveries: Arc<Semaphore>,
    /// The writes to the log that are tried until the store takes them.
    pub writes: Backlog,
}

impl<I: Value, O: Outputs> Saga<I, O> {
    /// Runs the saga with this ID, once, and gives its steps' outputs. Another caller with the same
    /// ID waits up to 30 s for the same outcome.
    ///
    /// The actions obey the current deadline. If it ends, the caller gets [`Error::Unfinished`] at
    /// once, and the undos run without it.
    ///
    /// # Cancel safety
    /// The saga runs in its own task, and goes on to its end if this future is dropped.
    pub async fn run(&self, id: &str, input: &I) -> Result<O, Error> {
        let deadline = Deadline::current();
        deadline.check().map_err(Error::NotStarted)?;
        if !is_name(id) {
            return Err(Error::Invalid(format!("its ID has {} bytes, but {NAME_RULE}", id.len())));
        }
        let unfit = |why| Error::Invalid(format!("its input cannot be logged: {why}"));
        let bytes = encode(input).map_err(unfit)?;
        let fingerprint = Fingerprint::of(input).map_err(|error| unfit(error.to_string()))?;
        let fingerprint = hex::encode(fingerprint.digest());

        let definition = &self.shared.definition;
        let steps = definition.step_names().map(Into::into).collect();
        let progress = Progress::new(definition.version, steps, fingerprint.clone()).write();
        let record =
            Record { id: id.into(), status: Status::Active, input: bytes, progress, reason: None };
        let shared = self.shared.clone();
        Sign::Acted.report();
        let started = background::spawn(async move {
            let held = HeldLease::new(shared.definition.lease);
            if !shared.create(&record, held).await? {
                return Ok(None);
            }
            shared.drive(record, held, Origin::Caller(deadline)).await.map(Some)
        });
        match outcome(started).await? {
            Some(progress) => read_outputs(&progress),
            None => {
                let joined = within_current(self.join(id, &fingerprint)).await;
                joined.unwrap_or(Err(Error::Unfinished))
            }
        }
    }

    /// Where the saga with this ID stands, if the store has it.
    pub async fn status(&self, id: &str) -> Result<Option<Status>, Error> {
        Ok(self.shared.read(id).await?.map(|record| record.status))
    }

    /// Waits for a saga that someone else started, and takes it over if they have gone.
    async fn join(&self, id: &str, fingerprint: &str) -> Result<O, Error> {
        let shared = &self.shared;
        let mut pauses = Pauses::new(Duration::from_millis(10), Duration::from_secs(1), WAIT);
        while let Some(record) = shared.read(id).await? {
            let progress = Progress::read(&record.progress);
            if progress.as_ref().is_ok_and(|progress| progress.fingerprint != fingerprint) {
                return Err(Error::Mismatch);
            }
            match (record.status, progress) {
                (Status::Active, _) => {}
                (Status::Parked, _) => {
                    let reason = ParkReason::named(record.reason.as_deref());
                    return Err(Error::Parked { reason, source: None });
                }
                (Status::Undone, Ok(progress)) => {
                    return Err(Error::Undone { step: progress.failed_step(), source: None });
                }
                (_, progress) => {
                    let own = progress.and_then(|progress| shared.own(progress));
                    return read_outputs(&own.map_err(Error::Unreplayable)?);
                }
            }
            if let Some(task) = shared.take_over(Claim::Abandoned(id), None).await? {
                return read_outputs(&outcome(task).await?);
            } else if pauses.pause().await != Ok(true) {
                break;
            }
        }
        Err(Error::Unfinished)
    }
}

/// Waits for a saga's task while the current deadline lasts.
pub(crate) async fn outcome<T>(task: JoinHandle<Result<T, Error>>) -> Result<T, Error> {
    match within_current(task).await {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(_)) | Err(_) => Err(Error::Unfinished),
    }
}

pub(crate) fn read_outputs<O: Outputs>(progress: &Progress) -> Result<O, Error> {
    O::read(&progress.outputs).ok_or(Error::Unreplayable(ParkReason::Unreadable))
}

impl<I> Shared<I> {
    /// Waits for the store, but not so long that a lease which it grants is nearly over.
    pub async fn ask<T>(
        &self,
        operation: &'static str,
        request: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, Error> {
        let reply = Deadline::after(self.definition.lease / 2).run(request).await;
        let reply = reply.unwrap_or_else(|stop| Err(stop.into())).map_err(StoreError::backend);
        reply
            .inspect_err(|error| self.definition.events.store_failed(operation, error))
            .map_err(Error::Store)
    }

    /// Logs the start, and says whether the ID was free. After a lost reply it looks whether the
    /// record in the way is this one: left to a worker, its first step would be in doubt.
    async fn create(&self, record: &Record, held: HeldLease) -> Result<bool, Error> {
        let create =
            || self.ask("create", self.store.create(self.definition.name(), record, held.lease));
        let error = match create().await {
            Ok(created) => return Ok(created),
            Err(Error::Store(error)) if !error.may_have_applied() => {
                return Err(Error::Store(error));
            }
            Err(error) => error,
        };
        let again = || async {
            let is_ours = |found: Record| found.progress == record.progress;
            Ok::<_, Error>(create().await? || self.read(&record.id).await?.is_some_and(is_ours))
        };
        self.writes.deliver(self.definition.lease / 10, again).await.ok_or(error)
    }

    async fn read(&self, id: &str) -> Result<Option<Record>, Error> {
        self.ask("read", self.store.read(self.definition.name(), id)).await
    }

    /// Passes only progress that this definition made.
    pub fn own(&self, progress: Progress) -> Result<Progress, ParkReason> {
        let same = progress.is_of(self.definition.version, self.definition.step_names());
        if same { Ok(progress) } else { Err(ParkReason::OtherVersion) }
    }
}

impl<I, O> Clone for Saga<I, O> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), outputs: PhantomData }
    }
}

impl<I, O> fmt::Debug for Saga<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Saga").field(&self.shared.definition.name()).finish()
    }
}
