//! Running a saga that this process owns, from wherever its log stands.

use std::{sync::Arc, time::Duration};

use staunch_core::{
    BoxError, Class, Deadline,
    events::{SPANS, TraceContext, What},
};
use staunch_store::{due::JobLease, watch::log_id};
use tracing::{Instrument, Span};

use crate::{
    Error, ParkReason, Parked, Status, StepError, StepKey, Value,
    decide::Decision,
    definition::Definition,
    held::Held,
    progress::{Next, Progress},
    shared::Shared,
    step::Call,
    store::{Entry, Record},
};

/// The reason of an active saga that nobody runs until it is due.
pub(crate) const WAITING: &str = "waiting";

/// How this process came to own the saga.
pub(crate) enum Origin {
    /// It started it, for a caller with this deadline.
    Caller(Deadline),
    /// It took it over, so the next step may have run already.
    TakenOver,
}

/// How a saga left this process. `Ok(None)` means that it waits for its next try.
pub(crate) type Ending = Result<Option<Progress>, Error>;

/// Why a saga stops before its end.
enum Halt {
    Wait(Duration),
    Park(ParkReason),
}

impl<I: Value> Shared<I> {
    /// Runs the saga until it ends, waits, is parked or is no longer ours.
    pub async fn drive(self: &Arc<Self>, mut record: Record, held: Held, origin: Origin) -> Ending {
        let read = self.read_own(&mut record);
        let (id, name) = (&record.id, self.definition.name());
        let mut log = Log { shared: self, id, held: &held, entries: 0 };
        let log_id = || log_id(name, id);
        let parent = matches!(origin, Origin::Caller(_)).then(|| Span::current().id()).flatten();
        let span = tracing::info_span!(target: SPANS, parent: parent, "saga", otel.name = name, id = log_id());
        if let (Origin::TakenOver, Ok((progress, _))) = (&origin, &read) {
            TraceContext::restore(&span, progress.trace.as_deref());
        }
        let run = async {
            match read {
                Ok((progress, input)) => Driver::new(log, progress, input, origin).run().await,
                // The record is left as it is, for a release that can read it.
                Err(reason) => log.park(&record.progress, reason, None).await,
            }
        };
        let renew = || self.ask("renew", self.store.renew(name, id, held.lease));
        let ending = tokio::select! {
            biased;
            ending = run.instrument(span) => ending,
            () = held.job_lease.keep(&self.writes, renew) => Err(Error::Unfinished),
        };
        if let Err(Error::Unfinished) = ending {
            self.definition.events.emit_about(What::LeaseLost, log_id(), None);
        }
        ending
    }
}

/// One owner's writes to one saga's log.
pub(crate) struct Log<'a, I> {
    pub shared: &'a Arc<Shared<I>>,
    pub id: &'a str,
    pub held: &'a Held,
    pub entries: u32,
}

impl<I: Value> Log<'_, I> {
    /// It goes on past the lease: a step's result is good for as long as nobody has taken over.
    pub async fn write(
        &mut self,
        progress: &str,
        status: Status,
        reason: Option<&str>,
        due_in: Option<Duration>,
    ) -> Result<(), Error> {
        self.entries += 1;
        let entry = Entry { number: self.entries, status, progress, reason, due_in };
        let (shared, owner) = (self.shared, self.held.lease.owner);
        let write = || {
            shared.ask("write", shared.store.write(shared.definition.name(), self.id, owner, entry))
        };
        let is_written = shared.writes.deliver(JobLease::PATIENCE, write).await == Some(true);
        is_written.then_some(()).ok_or(Error::Unfinished)
    }

    async fn park(
        &mut self,
        progress: &str,
        reason: ParkReason,
        source: Option<BoxError>,
    ) -> Ending {
        self.write(progress, Status::Parked, Some(reason.name()), Some(Duration::ZERO)).await?;
        let (events, what) =
            (&self.shared.definition.events, What::Saga { outcome: Status::Parked.name() });
        let cause = Parked::new(self.id, progress, reason, None).explain();
        events.emit_about(what, log_id(events.name(), self.id), Some(cause));
        Err(Error::Parked { reason, source })
    }

    pub fn report(&self, outcome: &'static str) {
        self.shared.definition.events.emit(What::Saga { outcome });
    }
}

struct Driver<'a, I> {
    log: Log<'a, I>,
    definition: &'a Definition<I>,
    progress: Progress,
    input: Arc<I>,
    deadline: Deadline,
    /// How long its ID stays taken once it has ended.
    window: Duration,
    last_error: Option<BoxError>,
}

impl<'a, I: Value> Driver<'a, I> {
    fn new(log: Log<'a, I>, mut progress: Progress, input: I, origin: Origin) -> Self {
        let deadline = match origin {
            Origin::Caller(deadline) => deadline,
            Origin::TakenOver => {
                let was_acting = !progress.retry.idle && matches!(progress.next(), Next::Do(_));
                progress.retry.in_doubt |= was_acting;
                Deadline::never()
            }
        };
        let (definition, input) = (&log.shared.definition, Arc::new(input));
        Self {
            log,
            definition,
            progress,
            input,
            deadline,
            window: definition.window,
            last_error: None,
        }
    }

    async fn run(mut self) -> Ending {
        if std::mem::take(&mut self.progress.retry.idle)
            && matches!(self.progress.next(), Next::Do(_))
        {
            self.log.write(&self.progress.write(), Status::Active, None, None).await?;
        }
        let was_undone = matches!(self.progress.next(), Next::Settle(_));
        loop {
            self.log.held.job_lease.until_safe().await;
            let halt = match self.progress.next() {
                Next::Do(step) => self.act(step).await.err(),
                Next::Undo(step) | Next::Settle(step) => self.undo(step).await.err(),
                Next::Done | Next::Undone => None,
            };
            let (text, status) = (self.progress.write(), self.progress.status());
            match (halt, self.progress.next()) {
                (Some(Halt::Park(reason)), _) => {
                    return self.log.park(&text, reason, self.last_error).await;
                }
                (Some(Halt::Wait(delay)), _) => {
                    self.wait(&text, delay).await?;
                    self.log.report(WAITING);
                    return Ok(None);
                }
                (None, Next::Do(_) | Next::Undo(_)) => {
                    self.log.write(&text, status, None, None).await?;
                    continue;
                }
                (None, Next::Settle(_)) => self.wait(&text, self.definition.settle_for).await?,
                (None, _) => self.log.write(&text, status, None, Some(self.window)).await?,
            }
            if status == Status::Done {
                self.log.report(status.name());
                return Ok(Some(self.progress));
            }
            self.log.report(if was_undone { "settled" } else { Status::Undone.name() });
            return Err(Error::Undone {
                step: self.progress.failed_step(),
                source: self.last_error,
            });
        }
    }

    /// Gives the saga up, for a worker to take when `delay` has passed.
    async fn wait(&mut self, text: &str, delay: Duration) -> Result<(), Error> {
        self.log.write(text, Status::Active, Some(WAITING), Some(delay)).await?;
        self.log.shared.keep_working().notify_one();
        Ok(())
    }

    async fn act(&mut self, index: usize) -> Result<(), Halt> {
        let (definition, in_doubt) = (self.definition, self.progress.retry.in_doubt);
        let (step, has_time) = (&definition.steps[index], self.deadline.check().is_ok());
        // To cut off a step that cannot be undone would only leave it in doubt.
        if definition.is_committed(index, in_doubt || has_time) {
            self.deadline = Deadline::never();
        }
        let outcome = if in_doubt && !step.kind.idempotent {
            Err(StepError::named(Class::Uncertain, "its process stopped, or lost the log"))
        } else {
            let call = self.call(index, StepKey::action);
            let action = step.work.act(call, &self.progress.outputs, step.kind.idempotent);
            let action = action.ok_or(Halt::Park(ParkReason::Unreadable))?;
            self.deadline.child(definition.step_timeout).scope(action).await
        };
        let error = match outcome {
            Ok(output) => {
                self.progress.step_succeeded(&output);
                return Ok(());
            }
            Err(error) => error,
        };
        self.progress.note_failure(&error, definition.stores_error_text);
        self.progress.retry.in_doubt |= error.failure().may_have_taken_effect;
        let retry = &self.progress.retry;
        let decision =
            definition.after_action(index, retry, &error, self.deadline.check().is_err());
        // Nothing has happened, and the same saga could well succeed later.
        if index == 0 && !retry.in_doubt && !error.is_final() {
            self.window = Duration::ZERO;
        }
        self.last_error = Some(error.into_source());
        match decision {
            Decision::Wait(delay) => return Err(Halt::Wait(delay)),
            Decision::Park(reason) => return Err(Halt::Park(reason)),
            Decision::TurnBack => self.progress.turn_back(),
        }
        Ok(())
    }

    async fn undo(&mut self, index: usize) -> Result<(), Halt> {
        let (definition, outputs) = (self.definition, &self.progress.outputs);
        let (call, own) = (self.call(index, StepKey::undo), outputs.get(index));
        let undo = definition.steps[index].work.undo(call, outputs, own.map(String::as_str));
        let undo = undo.ok_or(Halt::Park(ParkReason::Unreadable))?;
        let Err(error) = Deadline::after(definition.step_timeout).scope(undo).await else {
            self.progress.step_undone();
            return Ok(());
        };
        self.progress.note_failure(&error, definition.stores_error_text);
        let delay = definition.after_undo(&self.progress.retry, &error);
        self.last_error = Some(error.into_source());
        Err(delay.map_or(Halt::Park(ParkReason::UndoFailed), Halt::Wait))
    }

    fn call(&self, index: usize, direction: fn(StepKey) -> StepKey) -> Call<I> {
        // Participants remember keys for longer than the window, so the ID alone is not unique.
        let unique_id = format!("{}/{}", self.log.id, self.progress.run);
        let step = &self.definition.steps[index].name;
        Call {
            id: self.log.id.into(),
            key: direction(StepKey::new(self.definition.name(), &unique_id, step)),
            input: self.input.clone(),
            job_lease: self.log.held.job_lease.clone(),
        }
    }
}
