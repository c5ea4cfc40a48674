//! Running a saga that this process owns, from wherever its log stands.

use std::{sync::Arc, time::Duration};

use staunch_core::{BoxError, Class, Deadline, events::What};
use staunch_store::{
    lease::{Renewal, keep},
    wait::Pauses,
};
use tokio::time::Instant;

use crate::{
    Error, ParkReason, Status, StepKey, Value,
    progress::{Next, Progress},
    saga::Shared,
    step::Call,
    store::{Entry, Lease, Owner, Record},
    values::decode,
};

/// A lease, and when it was asked for.
#[derive(Clone, Copy)]
pub(crate) struct HeldLease {
    pub lease: Lease,
    asked_at: Instant,
}

impl HeldLease {
    pub fn new(length: Duration) -> Self {
        Self { lease: Lease { owner: Owner::random(), length }, asked_at: Instant::now() }
    }
}

/// How this process came to own the saga.
pub(crate) enum Origin {
    /// It started it, for a caller with this deadline.
    Caller(Deadline),
    /// It took it over, so the next step may have run already.
    TakenOver,
}

impl<I: Value> Shared<I> {
    /// Runs the saga until it ends, is parked or is no longer ours. `Ok` means done.
    pub async fn drive(
        &self,
        record: Record,
        held: HeldLease,
        origin: Origin,
    ) -> Result<Progress, Error> {
        let Record { id, input, progress, .. } = record;
        let renew = || async {
            let renew = self.store.renew(self.definition.name(), &id, held.lease);
            match self.ask("renew", renew).await {
                Ok(true) => Renewal::Renewed,
                Ok(false) => Renewal::Refused,
                Err(_) => Renewal::Failed,
            }
        };
        let mut driver = Driver {
            shared: self,
            id: &id,
            lease: held.lease,
            entries: 0,
            logged: progress,
            unique_id: String::new(),
        };
        let outcome = tokio::select! {
            // A process that wakes from a pause must learn that its lease is gone before it acts.
            biased;
            () = keep(held.lease.length, held.asked_at, renew) => Err(Error::Unfinished),
            outcome = driver.run(input, origin) => outcome,
        };
        if let Err(Error::Unfinished) = outcome {
            self.definition.events.emit(What::LeaseLost);
        }
        outcome
    }
}

struct Driver<'a, I> {
    shared: &'a Shared<I>,
    id: &'a str,
    lease: Lease,
    entries: u32,
    /// The progress that the store has. Parking leaves it as it is, even if it cannot be read.
    logged: String,
    /// What the steps' keys are made from. Participants remember keys for longer than the window.
    unique_id: String,
}

impl<I: Value> Driver<'_, I> {
    async fn run(&mut self, input: Vec<u8>, origin: Origin) -> Result<Progress, Error> {
        let read = Progress::read(&self.logged).and_then(|progress| self.shared.own(progress));
        let (mut progress, input) = match (read, decode(input)) {
            (Ok(progress), Some(input)) => (progress, Arc::new(input)),
            (read, _) => {
                return self.park(read.err().unwrap_or(ParkReason::Unreadable), None).await;
            }
        };
        self.unique_id = format!("{}/{}", self.id, progress.run);
        let (deadline, mut interrupted) = match origin {
            Origin::Caller(deadline) => (deadline, false),
            Origin::TakenOver => (Deadline::never(), true),
        };
        let (definition, mut source) = (&self.shared.definition, None);
        loop {
            match progress.next() {
                Next::Do(index) if interrupted && !definition.steps[index].idempotent => {
                    progress.step_failed(true);
                }
                Next::Do(index) => {
                    let step = &definition.steps[index];
                    let call = self.call(index, &input, StepKey::action);
                    let Some(action) = step.work.act(call, &progress.outputs, step.idempotent)
                    else {
                        return self.park(ParkReason::Unreadable, None).await;
                    };
                    match deadline.child(definition.step_timeout).scope(action).await {
                        Ok(output) => progress.step_succeeded(&output),
                        Err(error) => {
                            progress
                                .step_failed(interrupted || error.failure.may_have_taken_effect);
                            source = Some(error.source);
                        }
                    }
                }
                Next::Undo(index) => match self.undo(index, &input, &progress.outputs).await {
                    Ok(()) => progress.step_undone(index),
                    Err((reason, source)) => return self.park(reason, source).await,
                },
                Next::Done | Next::Undone => {}
            }
            interrupted = false;
            self.logged = progress.write();
            self.log(progress.status(), None).await?;
            match progress.next() {
                Next::Done => return Ok(progress),
                Next::Undone => return Err(Error::Undone { step: progress.failed_step(), source }),
                Next::Do(_) | Next::Undo(_) => {}
            }
        }
    }

    fn call(&self, index: usize, input: &Arc<I>, direction: fn(StepKey) -> StepKey) -> Call<I> {
        let definition = &self.shared.definition;
        let key = direction(StepKey::new(
            definition.name(),
            &self.unique_id,
            &definition.steps[index].name,
        ));
        Call { id: self.id.into(), key, input: input.clone() }
    }

    /// The outage that failed a step often fails its undo too, and outlasts one call of a policy.
    async fn undo(
        &self,
        index: usize,
        input: &Arc<I>,
        outputs: &[String],
    ) -> Result<(), (ParkReason, Option<BoxError>)> {
        let definition = &self.shared.definition;
        let (first, longest) = (Duration::from_secs(1), Duration::from_secs(15));
        let mut pauses = Pauses::new(first, longest, definition.retry_undo_for);
        loop {
            let (call, own) = (self.call(index, input, StepKey::undo), outputs.get(index));
            let undo = definition.steps[index].work.undo(call, outputs, own.map(String::as_str));
            let undo = undo.ok_or((ParkReason::Unreadable, None))?;
            let Err(error) = Deadline::after(definition.step_timeout).scope(undo).await else {
                return Ok(());
            };
            if error.failure.class == Class::Permanent || pauses.pause().await != Ok(true) {
                return Err((ParkReason::UndoFailed, Some(error.source)));
            }
        }
    }

    async fn park(
        &mut self,
        reason: ParkReason,
        source: Option<BoxError>,
    ) -> Result<Progress, Error> {
        self.log(Status::Parked, Some(reason.name())).await?;
        Err(Error::Parked { reason, source })
    }

    async fn log(&mut self, status: Status, reason: Option<&str>) -> Result<(), Error> {
        self.entries += 1;
        let (shared, definition) = (self.shared, &self.shared.definition);
        let (number, window) = (self.entries, definition.window);
        let entry = Entry { number, status, progress: &self.logged, reason, window };
        let write = || {
            let write = shared.store.write(definition.name(), self.id, self.lease.owner, entry);
            shared.ask("write", write)
        };
        if shared.writes.deliver(self.lease.length, write).await != Some(true) {
            return Err(Error::Unfinished);
        }
        if status != Status::Active {
            definition.events.emit(What::Saga { outcome: status.name() });
        }
        Ok(())
    }
}
