//! How the user's part of a job fails.

use std::{fmt, panic::AssertUnwindSafe};

use futures_util::FutureExt;
use staunch_core::{BoxError, Class, Classifier, Classify, Error, Failure, Kind, Stop};

/// Enough for any message that a person would read.
const LONGEST_TEXT: usize = 1000;

/// The error of a saga's step or of a delivery. `?` makes one from any error that has a [`Class`].
#[derive(Debug)]
pub struct WorkError {
    failure: Failure,
    kind: Option<Kind>,
    stop: Option<Stop>,
    source: BoxError,
}

impl WorkError {
    /// For an error that has no class of its own, such as `anyhow::Error`. `failure` is a [`Class`]
    /// or a [`Failure`].
    pub fn new(failure: impl Into<Failure>, error: impl Into<BoxError>) -> Self {
        Self { failure: failure.into(), kind: None, stop: None, source: error.into() }
    }

    /// A failure that staunch itself names. `what` is safe to store.
    pub fn named(failure: impl Into<Failure>, what: &'static str) -> Self {
        Self { kind: Some(Kind::Named(what)), ..Self::new(failure, what) }
    }

    /// Awaits a policy's call. The error is in doubt if any attempt was, or if one panicked.
    ///
    /// # Errors
    /// The call's.
    pub async fn of_call<T>(call: impl Future<Output = Result<T, Error<Self>>>) -> Result<T, Self> {
        match AssertUnwindSafe(call).catch_unwind().await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(Error::Failed { error, failure, .. })) => Err(Self { failure, ..error }),
            Ok(Err(stopped)) => Err(Self {
                failure: stopped.failure(),
                kind: stopped.last().and_then(|last| last.kind),
                stop: stopped.reason(),
                source: stopped.map(|last| last.source).boxed().into(),
            }),
            Err(_) => Err(Self::named(Class::Broken, "it panicked")),
        }
    }

    /// Its class, and whether it may have taken effect.
    pub fn failure(&self) -> Failure {
        self.failure
    }

    /// Why the policy ended the call, if it did.
    pub fn stop(&self) -> Option<Stop> {
        self.stop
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
#[derive(Clone, Copy, Debug)]
pub struct Carried;

impl<T> Classifier<T, WorkError> for Carried {
    fn classify(&self, result: &Result<T, WorkError>) -> Option<Failure> {
        result.as_ref().err().map(WorkError::failure)
    }

    fn kind(&self, result: &Result<T, WorkError>) -> Option<Kind> {
        result.as_ref().err()?.kind
    }
}
