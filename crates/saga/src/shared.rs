//! What the clones of a saga's definition share, and their way to its store.

use std::{mem::take, sync::Arc, time::Duration};

use staunch_core::{BoxError, Deadline};
use staunch_store::{
    Backlog, StoreError,
    background::Daemon,
    due::{Pace, Worker},
};

use crate::{
    Error, ParkReason, Value,
    definition::Definition,
    held::Held,
    progress::Progress,
    store::{Claim, Record, Store},
    values::decode,
};

/// How many sagas of one definition a process's worker runs at once.
const AT_ONCE: usize = 64;

pub(crate) struct Shared<I> {
    pub definition: Definition<I>,
    pub store: Box<dyn Store>,
    /// The writes to the log that are tried until the store takes them.
    pub writes: Backlog,
    pub worker: Arc<Worker>,
    /// Runs the worker once this process has left a saga for it.
    pub daemon: Daemon,
}

impl<I: Value> Shared<I> {
    pub fn new(definition: Definition<I>, store: Box<dyn Store>) -> Self {
        let (lease, longest_pause) = (definition.lease, definition.lease / 3);
        let first_pause = longest_pause.min(Duration::from_millis(20));
        let pace =
            Pace { at_once: AT_ONCE, claims_ahead: false, lease, first_pause, longest_pause };
        let worker = Arc::new(Worker::new(pace, Arc::default()));
        Self { definition, store, writes: Backlog::default(), worker, daemon: Daemon::default() }
    }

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
    pub async fn create(&self, record: &Record, held: &Held) -> Result<bool, Error> {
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
        Box::pin(self.writes.deliver(self.definition.lease / 10, again)).await.ok_or(error)
    }

    pub async fn read(&self, id: &str) -> Result<Option<Record>, Error> {
        self.ask("read", self.store.read(self.definition.name(), id)).await
    }

    pub async fn claim(&self, which: Claim<'_>) -> Result<(Vec<Record>, Held), Error> {
        let held = Held::new(self.definition.lease);
        let claim = self.store.claim(self.definition.name(), which, held.lease);
        Ok((self.ask("claim", claim).await?, held))
    }

    /// Whether this definition made that progress.
    pub fn owns(&self, progress: &Progress) -> bool {
        progress.is_of(self.definition.version, self.definition.step_names())
    }

    /// Takes the input out of a record that this definition can run.
    pub fn read_own(&self, record: &mut Record) -> Result<(Progress, I), ParkReason> {
        let progress = Progress::read(&record.progress)?;
        if !self.owns(&progress) {
            return Err(ParkReason::OtherVersion);
        }
        let mut outputs = self.definition.steps.iter().zip(&progress.outputs);
        let has_outputs = outputs.all(|(step, output)| step.work.can_read(output));
        let input = decode(take(&mut record.input)).filter(|_| has_outputs);
        Ok((progress, input.ok_or(ParkReason::Unreadable)?))
    }
}
