//! How the user's part of a job fails.

use std::{fmt, panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use staunch_core::{
    BoxError, Class, Classifier, Classify, Error, Failure, Kind, Stop, deadline::within_current,
};
use tokio::time::{Instant, sleep};

/// Enough for any message that a person would read.
const LONGEST_TEXT: usize = 1000;
/// How long a job waits in this process for room in its policy's limits.
const LONGEST_WAIT_FOR_ROOM: Duration = Duration::from_secs(5);

/// The error of a saga's step or of a delivery. `?` makes one from any error that has a [`Class`].
#[derive(Debug)]
pub struct WorkError {
    failure: Failure,
    kind: Option<Kind>,
    stop: Option<Stop>,
    /// The class of the last attempt that returned, if any did.
    answer: Option<Class>,
    source: BoxError,
}

impl WorkError {
    /// For an error that has no class of its own. `failure` is a [`Class`] or a [`Failure`].
    pub fn new(failure: impl Into<Failure>, error: impl Into<BoxError>) -> Self {
        let failure = failure.into();
        Self { failure, kind: None, stop: None, answer: Some(failure.class), source: error.into() }
    }

    /// A failure that staunch itself names. `what` is safe to store.
    pub fn named(failure: impl Into<Failure>, what: &'static str) -> Self {
        Self { kind: Some(Kind::Named(what)), ..Self::new(failure, what) }
    }

    /// Makes a policy's call, and makes it again while the policy's own limits turn it away for a
    /// moment. The error is in doubt if any attempt was, or if one panicked.
    ///
    /// # Errors
    /// The last call's.
    pub async fn of_call<T, F>(call: impl Fn() -> F) -> Result<T, Self>
    where
        F: Future<Output = Result<T, Error<Self>>>,
    {
        let mut first_refusal = None;
        loop {
            let error = match Self::flatten(call()).await {
                Err(error) if error.found_no_room() => error,
                outcome => return outcome,
            };
            let waited = first_refusal.get_or_insert_with(Instant::now).elapsed();
            let wait = error.refused_for().unwrap_or_default().max(Duration::from_millis(1));
            let wait = wait.max(waited / 10);
            if wait.saturating_add(waited) > LONGEST_WAIT_FOR_ROOM
                || within_current(sleep(wait)).await.is_err()
            {
                return Err(error);
            }
        }
    }

    async fn flatten<T>(call: impl Future<Output = Result<T, Error<Self>>>) -> Result<T, Self> {
        match AssertUnwindSafe(call).catch_unwind().await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(Error::Failed { error, failure, .. })) => Err(Self { failure, ..error }),
            Ok(Err(stopped)) => Err(Self {
                failure: stopped.failure(),
                kind: stopped.last().and_then(|last| last.kind),
                stop: stopped.reason(),
                answer: stopped.last().and_then(|last| last.answer),
                source: stopped.map(|last| last.source).boxed().into(),
            }),
            Err(_) => Err(Self::named(Class::Broken, "it panicked")),
        }
    }

    /// Its class, and whether it may have taken effect.
    pub fn failure(&self) -> Failure {
        self.failure
    }

    /// How long the policy will refuse every call, if that is why it ended this one.
    pub fn refused_for(&self) -> Option<Duration> {
        use Stop::{AtCapacity, CircuitOpen, Paused, RateLimited};
        let is_refusal = |stop: &Stop| {
            matches!(
                stop,
                CircuitOpen { .. } | Paused { .. } | RateLimited { .. } | AtCapacity { .. }
            )
        };
        self.stop.filter(is_refusal).map(|stop| stop.retry_after().unwrap_or_default())
    }

    /// When the policy or the server said to come back.
    pub fn hint(&self) -> Option<Duration> {
        self.refused_for().or(self.failure.class.retry_after())
    }

    /// Whether it was only told to wait, by the policy or the server, and no attempt failed.
    pub fn only_waited(&self) -> bool {
        let is_hint = |class: Class| class.retry_after().is_some();
        self.hint().is_some() && self.answer.map_or(!self.failure.may_have_taken_effect, is_hint)
    }

    /// Whether the policy's own limits turned it away before any attempt.
    pub fn found_no_room(&self) -> bool {
        matches!(
            self.stop,
            Some(Stop::RateLimited { .. } | Stop::AtCapacity { .. } | Stop::LimitStoreAway)
        ) && self.answer.is_none()
            && !self.failure.may_have_taken_effect
    }

    /// Whether the same request would be refused again, however long one waited.
    pub fn is_final(&self) -> bool {
        self.failure.class == Class::Permanent || self.failure.retry_forbidden
    }

    /// One line for an operator. The error's own text can hold secrets, so it is optional.
    pub fn cause(&self, with_text: bool) -> String {
        let text = with_text.then(|| {
            let text: String = self.source.to_string().chars().take(LONGEST_TEXT).collect();
            // Quoted, since Postgres refuses a NUL and a terminal obeys an escape.
            format!("{text:?}")
        });
        let (class, stop) = (self.failure.class.name().into(), self.stop.map(Stop::name));
        let parts = [Some(class), self.kind.map(|it| it.to_string()), stop.map(Into::into), text];
        parts.into_iter().flatten().collect::<Vec<String>>().join(", ")
    }

    /// The error itself.
    pub fn into_source(self) -> BoxError {
        self.source
    }
}

impl<E: Classify + Into<BoxError>> From<E> for WorkError {
    fn from(error: E) -> Self {
        Self { kind: error.kind(), ..Self::new(error.failure(), error) }
    }
}

impl fmt::Display for WorkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

/// The classifier that reads what a [`WorkError`] carries.
#[derive(Clone, Copy, Debug, Default)]
pub struct Carried {
    /// Whether this job has failed before. It may be the job that is bad, so another failure says
    /// nothing of the service, and must not keep the breaker open against every other job.
    pub has_failed: bool,
}

impl<T> Classifier<T, WorkError> for Carried {
    fn classify(&self, result: &Result<T, WorkError>) -> Option<Failure> {
        let failure = result.as_ref().err()?.failure;
        let is_suspect = self.has_failed && failure.class.retry_after().is_none();
        Some(if is_suspect { failure.local() } else { failure })
    }

    fn kind(&self, result: &Result<T, WorkError>) -> Option<Kind> {
        result.as_ref().err()?.kind
    }
}
