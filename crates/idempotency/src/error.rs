//! Why a call gave no result.

use std::{convert::Infallible, error::Error as StdError, fmt};

use staunch_core::{
    BoxError, Boxed, Class, Classify, Failure, KeyRefusal, Kind, SettingError,
    StdErrorElseUseIntoAnyhowOrBoxed, Stop,
};

use crate::{KeyError, StoreError, codec::CodecError};

/// Why a call gave no result. `E` is the work's own error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error<E = Infallible> {
    /// This caller ran the work, and it failed.
    #[non_exhaustive]
    Failed {
        /// What the work returned.
        error: E,
        /// Whether the record is now in doubt. If not, the key is free again.
        in_doubt: bool,
        /// What the call's classifier made of the error.
        failure: Failure,
    },
    /// The ID was used for a different request. Nothing ran.
    Mismatch,
    /// Another caller is still running the work, and this one would wait no longer.
    InProgress,
    /// An earlier run may or may not have had its effect. Nothing ran.
    InDoubt,
    /// The work has run, but its result could not be stored or read back. Nothing ran.
    Unreplayable(CodecError),
    /// The store failed or is full. Nothing ran.
    Store(StoreError),
    /// The caller's deadline ended; or detached work ran out of time, or had no room to start.
    Stopped(Stop),
    /// The key's scope, or the name of the `Idempotency`, is empty or too long.
    Key(KeyError),
    /// A setting makes no sense.
    Setting(SettingError),
    /// [`resolve`](crate::Idempotency::resolve) found that the record has changed.
    NotInDoubt,
}

impl<E> Error<E> {
    /// Converts the work's own error and keeps the rest.
    pub fn map<F>(self, convert: impl FnOnce(E) -> F) -> Error<F> {
        match self {
            Self::Failed { error, in_doubt, failure } => {
                Error::Failed { error: convert(error), in_doubt, failure }
            }
            Self::Mismatch => Error::Mismatch,
            Self::InProgress => Error::InProgress,
            Self::InDoubt => Error::InDoubt,
            Self::Unreplayable(why) => Error::Unreplayable(why),
            Self::Store(why) => Error::Store(why),
            Self::Stopped(why) => Error::Stopped(why),
            Self::Key(why) => Error::Key(why),
            Self::Setting(why) => Error::Setting(why),
            Self::NotInDoubt => Error::NotInDoubt,
        }
    }

    /// Gives the work's own error as anyhow's, as [`staunch_core::Error::into_anyhow`] does.
    #[cfg(feature = "anyhow")]
    pub fn into_anyhow(self) -> anyhow::Error
    where
        E: Into<anyhow::Error>,
    {
        match self {
            Self::Failed { error, in_doubt, failure } => {
                staunch_core::Error::failed(error, failure.in_doubt(in_doubt)).into_anyhow()
            }
            refusal => refusal.map(|error| Boxed(error.into().into())).into(),
        }
    }

    /// Makes this a standard error when `E` is a boxed error or a message, which are not.
    pub fn boxed(self) -> Error<Boxed>
    where
        E: Into<BoxError>,
    {
        self.map(|error| Boxed(error.into()))
    }

    /// Whether this call, or an earlier one that it met, may have had its effect. After
    /// [`Store`](Self::Store) it is false, though an earlier call could not be looked for.
    pub fn may_have_taken_effect(&self) -> bool {
        match self {
            Self::Failed { in_doubt, .. } => *in_doubt,
            refusal => refusal.reason().is_some_and(|it| it.failure().may_have_taken_effect),
        }
    }

    /// The work's own error, if this caller ran it.
    pub fn into_failure(self) -> Option<E> {
        if let Self::Failed { error, .. } = self { Some(error) } else { None }
    }

    /// The reason in the words of the flat error, unless the work itself failed.
    pub fn reason(&self) -> Option<Stop> {
        Some(Stop::Idempotency(match self {
            Self::Failed { .. } => return None,
            Self::Stopped(reason) => return Some(*reason),
            Self::Mismatch => KeyRefusal::Mismatch,
            Self::InProgress => KeyRefusal::InProgress,
            Self::InDoubt => KeyRefusal::InDoubt,
            Self::Unreplayable(_) => KeyRefusal::Unreplayable,
            Self::Store(_) => KeyRefusal::Store,
            Self::Key(why) => why.refusal(),
            Self::Setting(_) => KeyRefusal::Misconfigured,
            Self::NotInDoubt => KeyRefusal::Mismatch,
        }))
    }
}

impl Error {
    /// A refusal, as the error of any work.
    pub(crate) fn widen<E>(self) -> Error<E> {
        self.map(|never| match never {})
    }
}

impl<E> Error<staunch_core::Error<E>> {
    /// Merges this with the error of the policy that the work ran under.
    pub fn flatten(self) -> staunch_core::Error<E> {
        use staunch_core::Error as Flat;
        match (self.reason(), self) {
            (_, Self::Failed { error, in_doubt, .. }) => error.also_in_doubt(in_doubt),
            (_, Self::Stopped(reason)) => reason.into(),
            (reason, refusal) => {
                let reason = reason.unwrap_or(Stop::Idempotency(KeyRefusal::InDoubt));
                Flat::caused_by(reason, refusal.map(|_| reason))
            }
        }
    }
}

impl<E: Classify> Classify for Error<E> {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        match self {
            Self::Failed { error, in_doubt, .. } => error.failure().in_doubt(*in_doubt),
            refusal => refusal.reason().map_or(Class::Broken.into(), |reason| reason.failure()),
        }
    }

    fn kind(&self) -> Option<Kind> {
        match self {
            Self::Failed { error, .. } => error.kind(),
            refusal => refusal.reason()?.kind(),
        }
    }
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed { error, in_doubt: false, .. } => error.fmt(f),
            Self::Failed { error, in_doubt: true, .. } => write!(f, "{error} (the work may have taken effect, so its key is now in doubt)"),
            Self::Mismatch => KeyRefusal::Mismatch.fmt(f),
            Self::InProgress => KeyRefusal::InProgress.fmt(f),
            Self::InDoubt => f.write_str(
                "an earlier run with this idempotency key may have taken effect, so nothing was \
                 run; settle it with a `recover` hook or `resolve`, or mark the work `safe_to_rerun`",
            ),
            Self::Unreplayable(why) => {
                write!(f, "the work has run, but its result cannot be replayed: {why}")
            }
            Self::Store(why) => write!(f, "the idempotency store failed, so nothing was run: {why}"),
            Self::Stopped(why) => why.fmt(f),
            Self::Key(why) => write!(f, "invalid idempotency key: {why}"),
            Self::Setting(why) => why.fmt(f),
            Self::NotInDoubt => f.write_str("the record has changed since it was found in doubt"),
        }
    }
}

/// Its source is the work's own error, if it has one, though that is part of its text too.
impl<E: StdErrorElseUseIntoAnyhowOrBoxed> StdError for Error<E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            Self::Failed { error, .. } => Some(error.as_source()),
            Self::Store(why) => why.source(),
            _ => None,
        }
    }
}

impl<E> From<KeyError> for Error<E> {
    fn from(error: KeyError) -> Self {
        Self::Key(error)
    }
}

impl<E> From<StoreError> for Error<E> {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}
