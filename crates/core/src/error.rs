//! The one flat error.

use std::{error::Error as StdError, fmt, sync::Arc, time::Duration};

use crate::{Class, Classify, Failure, Kind, Stop, causes::IN_DOUBT};

/// Any error, boxed.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// How a call through staunch failed. `E` is the call's own error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error<E> {
    /// The call's own final answer: one that retrying cannot change, or any error that met no
    /// retry step.
    #[non_exhaustive]
    Failed {
        /// What the call returned.
        error: E,
        /// Its class, and whether any attempt may have taken effect.
        failure: Failure,
    },
    /// staunch ended the call.
    #[non_exhaustive]
    Stopped {
        /// Why.
        reason: Stop,
        /// The last error that an attempt returned, if any did.
        last: Option<E>,
        /// The class of the ending, and whether any attempt may have taken effect.
        failure: Failure,
        /// The fault behind `reason`, such as a store's error.
        cause: Option<Arc<BoxError>>,
    },
}

impl<E> Error<E> {
    /// [`Error::Failed`].
    pub fn failed(error: E, failure: impl Into<Failure>) -> Self {
        Self::Failed { error, failure: failure.into() }
    }

    /// [`Error::Stopped`].
    pub fn stopped(reason: Stop, last: Option<E>, failure: Failure) -> Self {
        Self::Stopped { reason, last, failure, cause: None }
    }

    /// A call that was stopped before any attempt, and so had no effect.
    pub fn refused(reason: Stop) -> Self {
        Self::stopped(reason, None, reason.failure().local().in_doubt(false))
    }

    /// A call that was stopped because of another fault.
    pub fn caused_by(reason: Stop, cause: impl Into<BoxError>) -> Self {
        let cause = Some(Arc::new(cause.into()));
        Self::Stopped { reason, last: None, failure: reason.failure(), cause }
    }

    /// Wraps the error, if any, of a call that ran once, with what its classifier found.
    #[inline]
    pub fn lift<T>(result: Result<T, E>, failure: Option<Failure>) -> Result<T, Self> {
        result.map_err(|error| Self::failed(error, failure.unwrap_or(Class::Permanent.into())))
    }

    /// Whether any attempt of the call may have had its effect.
    pub fn may_have_taken_effect(&self) -> bool {
        self.failure().may_have_taken_effect
    }

    /// The class of the call's ending.
    pub fn class(&self) -> Class {
        self.failure().class
    }

    /// Why staunch ended the call, if it did.
    pub fn reason(&self) -> Option<Stop> {
        match self {
            Self::Failed { .. } => None,
            Self::Stopped { reason, .. } => Some(*reason),
        }
    }

    /// When to come back, if the server or a local refusal said so.
    pub fn retry_after(&self) -> Option<Duration> {
        self.reason().and_then(Stop::retry_after).or(self.class().retry_after())
    }

    /// The last error that an attempt returned.
    pub fn last(&self) -> Option<&E> {
        match self {
            Self::Failed { error, .. } => Some(error),
            Self::Stopped { last, .. } => last.as_ref(),
        }
    }

    /// The last error that an attempt returned. A later attempt may have been cut off, so ask
    /// [`may_have_taken_effect`](Self::may_have_taken_effect) first.
    pub fn into_last(self) -> Option<E> {
        match self {
            Self::Failed { error, .. } => Some(error),
            Self::Stopped { last, .. } => last,
        }
    }

    /// Marks the call as one that may have taken effect, if `in_doubt`. Use it when something else
    /// that the call did, such as an earlier request, may have.
    #[must_use]
    pub fn also_in_doubt(mut self, in_doubt: bool) -> Self {
        let (Self::Failed { failure, .. } | Self::Stopped { failure, .. }) = &mut self;
        failure.may_have_taken_effect |= in_doubt;
        self
    }

    /// Gives the fault behind the reason for which staunch ended the call.
    #[must_use]
    pub fn with_cause(mut self, fault: Arc<BoxError>) -> Self {
        if let Self::Stopped { cause, .. } = &mut self {
            *cause = Some(fault);
        }
        self
    }

    /// Converts the call's own error and keeps the rest.
    pub fn map<F>(self, convert: impl FnOnce(E) -> F) -> Error<F> {
        match self {
            Self::Failed { error, failure } => Error::Failed { error: convert(error), failure },
            Self::Stopped { reason, last, failure, cause } => {
                Error::Stopped { reason, last: last.map(convert), failure, cause }
            }
        }
    }

    /// Makes this a standard error when `E` is a [`BoxError`] or a message, which are not.
    ///
    /// ```
    /// use staunch::{BoxError, Class, Error};
    /// fn report(result: Result<u32, Error<BoxError>>) -> Result<u32, BoxError> {
    ///     Ok(result.map_err(Error::boxed)?)
    /// }
    ///
    /// let failed = Error::failed("declined".into(), Class::Permanent);
    /// assert_eq!(report(Err(failed)).unwrap_err().to_string(), "declined");
    /// ```
    pub fn boxed(self) -> Error<Boxed>
    where
        E: Into<BoxError>,
    {
        self.map(|error| Boxed(error.into()))
    }
}

impl<E> Error<Error<E>> {
    /// Merges the errors of two nested calls. The inner reason is kept unless the outer call ran
    /// out of time, was cancelled or was refused.
    pub fn flatten(self) -> Error<E> {
        let outer = self.failure();
        let (reason, inner, outer_cause) = match self {
            Self::Failed { error, .. } => (None, error, None),
            Self::Stopped { reason, last: Some(last), cause, .. } => (Some(reason), last, cause),
            Self::Stopped { reason, last: None, failure, cause } => {
                return Error::Stopped { reason, last: None, failure, cause };
            }
        };
        let failure = outer.in_doubt(outer.may_have_taken_effect || inner.may_have_taken_effect());
        match (reason, inner) {
            (None, Error::Failed { error, .. }) => Error::Failed { error, failure },
            (Some(reason), Error::Failed { error, .. }) => {
                Error::Stopped { reason, last: Some(error), failure, cause: outer_cause }
            }
            (outer, Error::Stopped { reason, last, cause, .. }) => {
                let reason = outer.map_or(reason, |outer| outer.around(reason));
                Error::Stopped { reason, last, failure, cause: outer_cause.or(cause) }
            }
        }
    }
}

impl Stop {
    /// The more telling of this reason and that of the call inside its last attempt.
    fn around(self, inner: Self) -> Self {
        use Stop::*;
        match (self, inner) {
            (InnerGaveUp, _) => inner,
            (AttemptsExhausted | BudgetExhausted | NotIdempotent | NotRepeatable, _) => {
                // The outer call still had time, so it was only the attempt that ran out.
                if inner == DeadlineExceeded { AttemptTimedOut } else { inner }
            }
            _ => self,
        }
    }
}

impl<E> From<Stop> for Error<E> {
    fn from(reason: Stop) -> Self {
        Self::stopped(reason, None, reason.failure())
    }
}

impl<E> Classify for Error<E> {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        match self {
            Self::Failed { failure, .. } | Self::Stopped { failure, .. } => *failure,
        }
    }

    fn kind(&self) -> Option<Kind> {
        self.reason()?.kind()
    }
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed { error, .. } => error.fmt(f)?,
            Self::Stopped { cause: Some(cause), .. } => cause.fmt(f)?,
            Self::Stopped { reason, .. } => reason.fmt(f)?,
        }
        if self.may_have_taken_effect() {
            write!(f, " (the call {IN_DOUBT})")?;
        }
        match self {
            Self::Stopped { last: Some(last), .. } => write!(f, "; last error: {last}"),
            _ => Ok(()),
        }
    }
}

/// Its source is the call's own error, if it has one, though that is part of its text too.
impl<E: StdErrorElseUseIntoAnyhowOrBoxed> StdError for Error<E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(match self {
            Self::Failed { error, .. } | Self::Stopped { last: Some(error), .. } => {
                error.as_source()
            }
            Self::Stopped { cause: Some(cause), .. } => &***cause,
            Self::Stopped { reason, .. } => reason,
        })
    }
}

/// Any `std::error::Error`. Its name is advice, since a `?` that fails to compile shows nothing else:
/// for anyhow's error use `Error::into_anyhow`, and for a boxed one [`Error::boxed`].
pub trait StdErrorElseUseIntoAnyhowOrBoxed: StdError + 'static {
    /// This error as the source of another. A [`Boxed`] one gives what is inside.
    fn as_source(&self) -> &(dyn StdError + 'static);
}

#[diagnostic::do_not_recommend]
impl<E: StdError + 'static> StdErrorElseUseIntoAnyhowOrBoxed for E {
    fn as_source(&self) -> &(dyn StdError + 'static) {
        match (self as &dyn StdError).downcast_ref() {
            Some(Boxed(inner)) => &**inner,
            None => self,
        }
    }
}

/// A [`BoxError`] that is itself a standard error. See [`Error::boxed`].
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Boxed(pub BoxError);
