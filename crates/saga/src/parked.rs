//! A parked saga, as an operator sees it.

use std::time::SystemTime;

use crate::{
    ParkReason,
    progress::{Next, Progress},
    store::Record,
};

/// A saga that waits for an operator.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parked {
    /// Its ID.
    pub id: String,
    /// Why it is parked.
    pub reason: ParkReason,
    /// The step whose action or undo comes next, if the log can be read.
    pub step: Option<String>,
    /// Whether it is that step's undo.
    pub is_undoing: bool,
    /// How many times that has failed. A whole call of its policy counts once.
    pub failures: u32,
    /// Why it last did, such as `permanent, status 422`.
    pub cause: Option<String>,
    /// When it was parked, if the log says.
    pub since: Option<SystemTime>,
}

impl Parked {
    pub(crate) fn of(record: &Record) -> Self {
        let reason = ParkReason::named(record.reason.as_deref());
        Self::new(&record.id, &record.progress, reason, record.parked_at)
    }

    pub(crate) fn new(
        id: &str,
        progress: &str,
        reason: ParkReason,
        since: Option<SystemTime>,
    ) -> Self {
        let progress = Progress::read(progress).ok();
        let progress = progress.as_ref();
        Self {
            id: id.into(),
            reason,
            step: progress.and_then(Progress::next_step).map(Into::into),
            is_undoing: progress.is_some_and(|it| !matches!(it.next(), Next::Do(_))),
            failures: progress.map_or(0, |it| it.retry.failures),
            cause: progress.and_then(|it| it.retry.cause.clone()),
            since,
        }
    }

    /// Its reason, step and cause, in one line.
    pub(crate) fn explain(&self) -> String {
        let step = self.step.as_ref().map(|step| format!("at the step {step}"));
        let parts = [Some(self.reason.to_string()), step, self.cause.clone()];
        Vec::from_iter(parts.into_iter().flatten()).join("; ")
    }
}
