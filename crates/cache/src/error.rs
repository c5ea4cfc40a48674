use std::{convert::Infallible, fmt, sync::Arc};

use staunch_core::{Class, Classify, Failure, Kind, SettingError, Stop};

/// Why a read gave no answer. A failure of Redis is never the reason: reads go on without it.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error<E = Infallible> {
    /// The loader failed. Callers that waited for the same load share its error.
    Load(Arc<E>),
    /// Time ran out, or too many loads were waiting.
    Stopped(Stop),
    /// A key is too long, or there are too many.
    Invalid(SettingError),
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Load(error) => write!(f, "the cache's loader failed: {error}"),
            Self::Stopped(stop) => stop.fmt(f),
            Self::Invalid(error) => error.fmt(f),
        }
    }
}

/// Asks little of `E`, so that `?` also works when it is `anyhow::Error` or a boxed error.
impl<E: fmt::Debug + fmt::Display + 'static> std::error::Error for Error<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Self::Load(error) = self { staunch_core::causes::as_cause(&**error) } else { None }
    }
}

impl<E> From<Stop> for Error<E> {
    fn from(stop: Stop) -> Self {
        Self::Stopped(stop)
    }
}

impl<E> From<SettingError> for Error<E> {
    fn from(error: SettingError) -> Self {
        Self::Invalid(error)
    }
}

impl<E: Classify> Classify for Error<E> {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        match self {
            Self::Load(error) => error.failure(),
            Self::Stopped(stop) => stop.failure(),
            Self::Invalid(_) => Class::Permanent.into(),
        }
    }

    fn kind(&self) -> Option<Kind> {
        match self {
            Self::Load(error) => error.kind(),
            Self::Stopped(stop) => stop.kind(),
            Self::Invalid(_) => None,
        }
    }
}

#[cfg(feature = "http")]
impl<E: Classify> From<Error<E>> for staunch_core::problem::Problem {
    fn from(error: Error<E>) -> Self {
        if let Error::Stopped(stop) = error { stop.into() } else { Self::of(&error) }
    }
}

#[cfg(feature = "tonic")]
staunch_core::status_from_problem!(Error<E>, E: Classify);
