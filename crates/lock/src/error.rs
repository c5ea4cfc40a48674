use staunch_core::{Class, Classify, Failure, SettingError, Stop};
use staunch_store::StoreError;

/// Why a lock was not acquired, or not kept.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Another holder had the lock for the whole wait.
    #[error("another holder has the lock")]
    Busy,
    /// The lease ran out or passed to another holder.
    #[error("the lock's lease was lost")]
    Lost,
    /// Redis could not be asked when the wait ended, or it evicts keys.
    #[error("the lock's store failed: {0}")]
    Store(StoreError),
    /// The current deadline ended during the wait.
    #[error(transparent)]
    Stopped(#[from] Stop),
    /// The name or a setting makes no sense.
    #[error(transparent)]
    Invalid(#[from] SettingError),
}

staunch_core::known_cause!(Error);

/// Only [`Error::Lost`] can follow guarded work.
impl Classify for Error {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        match self {
            Self::Busy => Class::Throttled { retry_after: None }.into(),
            Self::Lost => Class::Uncertain.into(),
            Self::Store(_) => Class::Transient.into(),
            Self::Stopped(stop) => stop.failure().in_doubt(false),
            Self::Invalid(_) => Class::Permanent.into(),
        }
    }
}

#[cfg(feature = "http")]
impl From<Error> for staunch_core::problem::Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::Stopped(stop) => staunch_core::Error::<()>::refused(stop).into(),
            other => Self::of(&other),
        }
    }
}

#[cfg(feature = "tonic")]
staunch_core::status_from_problem!(Error);
