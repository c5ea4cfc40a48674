//! Starting a saga, or joining one that has started.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use staunch_core::{Deadline, deadline::within_current, nested::Sign};
use staunch_store::{
    background,
    due::{JobLease, grace},
    fingerprint::Fingerprint,
    wait::Pauses,
};
use tokio::{task::JoinHandle, time::Instant};

use crate::{
    Error, Outputs, ParkReason, Status, Value,
    definition::{NAME_RULE, is_name},
    drive::{Ending, Origin},
    held::Held,
    progress::Progress,
    shared::Shared,
    store::{Claim, Record},
    values::encode,
};

/// How long a caller waits for a saga that it is not running.
const WAIT: Duration = Duration::from_secs(30);

/// The definition of a saga with input `I`, and its store. `O` is the tuple of its steps' outputs.
/// Clones are cheap.
///
/// ```
/// use staunch::{Policy, saga::{MemoryStore, Saga}};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
/// let stock = Policy::standard("stock");
/// let orders = Saga::<u32>::builder("order", 1)
///     .step(
///         "reserve",
///         &stock,
///         |step| async move { Ok(format!("{} units", step.input())) },
///         |_step, _reservation: Option<String>| async move { Ok(()) },
///     )
///     .build(MemoryStore::new())?;
///
/// let (reservation,) = orders.run("order-17", &3).await?;
/// assert_eq!(reservation, "3 units");
/// # Ok(()) }
/// ```
pub struct Saga<I, O = ()> {
    pub(crate) shared: Arc<Shared<I>>,
    pub(crate) outputs: PhantomData<fn() -> O>,
}

impl<I: Value, O: Outputs> Saga<I, O> {
    /// Runs the saga with this ID, once, and gives its steps' outputs. If the saga has to wait for
    /// a retry, or another caller has started it, this waits up to 30 s for its outcome.
    ///
    /// The actions obey the current deadline, until the saga has waited or cannot go back. If that
    /// ends, the caller gets [`Error::Unfinished`] at once, and the undos run without it.
    ///
    /// # Cancel safety
    /// The saga runs in its own task, and goes on to its end if this future is dropped.
    pub async fn run(&self, id: &str, input: &I) -> Result<O, Error> {
        let (record, fingerprint) = self.new_record(id, input, false)?;
        let (shared, held) = (self.shared.clone(), Held::new(self.shared.definition.lease));
        let (job_lease, origin) = (held.job_lease.clone(), Origin::Caller(Deadline::current()));
        Sign::Acted.report();
        let task = background::spawn(async move {
            match shared.create(&record, &held).await? {
                true => shared.drive(record, held, origin).await,
                false => Ok(None),
            }
        });
        self.outcome(id, &fingerprint, Running { task, job_lease }.ending().await).await
    }

    /// Logs the saga, and leaves it to the workers. Says `false` if its ID had been started already.
    /// It is not bound by the current deadline once it is logged.
    pub async fn start(&self, id: &str, input: &I) -> Result<bool, Error> {
        let (record, fingerprint) = self.new_record(id, input, true)?;
        // With no lease it is due at once.
        let (held, worker) = (Held::new(Duration::ZERO), self.shared.keep_working());
        Sign::Acted.report();
        let created = within_current(self.shared.create(&record, &held)).await;
        worker.notify_one();
        if created.unwrap_or(Err(Error::Unfinished))? {
            return Ok(true);
        }
        self.shared.read(id).await?.map_or(Ok(()), |it| check_input(&it, &fingerprint))?;
        Ok(false)
    }

    /// Where the saga with this ID stands, if the store has it.
    pub async fn status(&self, id: &str) -> Result<Option<Status>, Error> {
        Ok(self.shared.read(id).await?.as_ref().map(status))
    }

    /// A saga's first record, and its input's fingerprint.
    pub(crate) fn new_record(
        &self,
        id: &str,
        input: &I,
        idle: bool,
    ) -> Result<(Record, String), Error> {
        Deadline::current().check().map_err(Error::NotStarted)?;
        if !is_name(id) {
            return Err(Error::Invalid(format!(
                "the saga's ID has {} bytes, but {NAME_RULE}",
                id.len()
            )));
        }
        let unfit = |why| Error::Invalid(format!("the saga's input cannot be logged: {why}"));
        let bytes = encode(input).map_err(unfit)?;
        let fingerprint = Fingerprint::of(input).map_err(|error| unfit(error.to_string()))?;

        let definition = &self.shared.definition;
        let steps = definition.step_names().map(Into::into).collect();
        let mut progress =
            Progress::new(definition.version, steps, hex::encode(fingerprint.digest()));
        progress.retry.idle = idle;
        let record = Record {
            id: id.into(),
            status: Status::Active,
            input: bytes,
            progress: progress.write(),
            reason: None,
            parked_at: None,
        };
        Ok((record, progress.fingerprint))
    }

    pub(crate) async fn outcome(
        &self,
        id: &str,
        fingerprint: &str,
        ending: Ending,
    ) -> Result<O, Error> {
        let progress = match ending? {
            Some(done) => done,
            None => {
                let joined = within_current(Box::pin(self.join(id, fingerprint))).await;
                joined.unwrap_or(Err(Error::Unfinished))?
            }
        };
        let is_own = self.shared.owns(&progress);
        let unreadable = if is_own { ParkReason::Unreadable } else { ParkReason::OtherVersion };
        // Another version's outputs are good if they are those of the same steps.
        let is_alike = progress.has_steps(self.shared.definition.step_names());
        O::read(&progress.outputs).filter(|_| is_alike).ok_or(Error::Unreplayable(unreadable))
    }

    /// Waits until a saga that this caller does not run is done, and takes it over if it falls due.
    async fn join(&self, id: &str, fingerprint: &str) -> Result<Progress, Error> {
        let (shared, began) = (&self.shared, Instant::now());
        let mut pauses = Pauses::new(Duration::from_millis(10), Duration::from_secs(1), WAIT);
        while let Some(record) = shared.read(id).await? {
            check_input(&record, fingerprint)?;
            let progress = Progress::read(&record.progress);
            let progress = match (status(&record), progress) {
                (Status::Active, progress) => progress.ok(),
                (Status::Parked, _) => {
                    let reason = ParkReason::named(record.reason.as_deref());
                    return Err(Error::Parked { reason, source: None });
                }
                (Status::Abandoned, _) => return Err(Error::Abandoned),
                (Status::Undone, Ok(progress)) => {
                    return Err(Error::Undone { step: progress.failed_step(), source: None });
                }
                (_, progress) => return progress.map_err(Error::Unreplayable),
            };
            // If the log has just come back, the owner may be about to write a step's result.
            let has_had_time = began.elapsed() >= grace(shared.definition.lease);
            if progress.is_some_and(|it| shared.owns(&it) && (it.retry.idle || has_had_time))
                && let Some(running) = shared.take_over(Claim::IfDue(id), None).await?
                && let Some(done) = running.ending().await?
            {
                return Ok(done);
            } else if pauses.pause().await != Ok(true) {
                break;
            }
        }
        Err(Error::Unfinished)
    }
}

/// A saga that only has an undo to repeat counts as undone.
fn status(record: &Record) -> Status {
    let is_settling = || Progress::read(&record.progress).is_ok_and(|it| it.is_undone());
    if record.status == Status::Active && is_settling() { Status::Undone } else { record.status }
}

pub(crate) fn check_input(record: &Record, fingerprint: &str) -> Result<(), Error> {
    match Progress::read(&record.progress) {
        Ok(progress) if progress.fingerprint != fingerprint => Err(Error::Mismatch),
        _ => Ok(()),
    }
}

/// A saga in a task of its own.
pub(crate) struct Running {
    task: JoinHandle<Ending>,
    job_lease: Arc<JobLease>,
}

impl Running {
    /// Waits for it while the current deadline and its lease last.
    pub async fn ending(self) -> Ending {
        tokio::select! {
            biased;
            ended = within_current(self.task) => {
                ended.ok().and_then(Result::ok).unwrap_or(Err(Error::Unfinished))
            }
            () = self.job_lease.until_lapsed() => Err(Error::Unfinished),
        }
    }
}

/// An operator's change to a saga's progress. It counts only if the saga is still as they saw it.
pub(crate) struct Edit {
    pub from: String,
    pub to: String,
}

impl<I: Value> Shared<I> {
    /// Claims one saga, and runs it.
    pub async fn take_over(
        self: &Arc<Self>,
        which: Claim<'_>,
        edit: Option<Edit>,
    ) -> Result<Option<Running>, Error> {
        let (mut records, held) = self.claim(which).await?;
        let Some(mut record) = records.pop() else { return Ok(None) };
        if let Some(edit) = edit.filter(|edit| edit.from == record.progress) {
            record.progress = edit.to;
        }
        let (shared, job_lease) = (self.clone(), held.job_lease.clone());
        let task =
            background::spawn(async move { shared.drive(record, held, Origin::TakenOver).await });
        Ok(Some(Running { task, job_lease }))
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
