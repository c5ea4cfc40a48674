//! How a saga fails.

use staunch_core::{BoxError, Class, Classify, Stop};
use staunch_store::StoreError;

/// Why a saga waits for an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParkReason {
    /// An undo kept failing, or failed for good.
    #[error("an undo failed")]
    UndoFailed,
    /// A step kept failing, or failed for good, after one that cannot be undone.
    #[error("a step failed, and the saga cannot go back")]
    StepFailed,
    /// A step may have taken effect, and the saga can neither repeat it nor go back.
    #[error("a step may have taken effect, and the saga cannot go back")]
    StepInDoubt,
    /// No process with the definition that started it has picked it up for an hour.
    #[error("it was stored by another version of its definition")]
    OtherVersion,
    /// Its log, its input or a step's output cannot be read.
    #[error("its log cannot be read")]
    Unreadable,
}

impl ParkReason {
    /// The word that the log stores.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::UndoFailed => "undo_failed",
            Self::StepFailed => "step_failed",
            Self::StepInDoubt => "step_in_doubt",
            Self::OtherVersion => "other_version",
            Self::Unreadable => "unreadable",
        }
    }

    pub(crate) fn named(name: Option<&str>) -> Self {
        let known = [Self::UndoFailed, Self::StepFailed, Self::StepInDoubt, Self::OtherVersion];
        known.into_iter().find(|reason| Some(reason.name()) == name).unwrap_or(Self::Unreadable)
    }
}

/// Why a saga gave no outputs.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A step failed, and all that may have been done has been undone.
    #[error("the saga was undone, because its step {step:?} did not succeed")]
    #[non_exhaustive]
    Undone {
        /// The step that failed or was interrupted.
        step: String,
        /// Its last error. Errors are not logged, so only the caller that ran the step gets it.
        source: Option<BoxError>,
    },
    /// The saga is neither done nor undone, and stays so until it is resumed.
    #[error("the saga is parked, because {reason}; deal with that, then call `resume`")]
    #[non_exhaustive]
    Parked {
        /// Why.
        reason: ParkReason,
        /// The last error, for the caller that ran it.
        source: Option<BoxError>,
    },
    /// An operator ended the saga, neither done nor undone.
    #[error("the saga was abandoned by an operator")]
    Abandoned,
    /// The saga goes on without this caller, here or in another process.
    #[error("the saga has not ended yet; run the same ID again to learn its outcome")]
    Unfinished,
    /// The deadline had ended before the saga could start. Nothing ran.
    #[error("the saga was not started: {0}")]
    NotStarted(Stop),
    /// The ID belongs to a saga with another input. Nothing ran.
    #[error("the saga's ID was used with a different input")]
    Mismatch,
    /// The ID, the input or an operator's output cannot be stored. Nothing ran.
    #[error("nothing ran: {0}")]
    Invalid(String),
    /// The saga is done, but this definition cannot read its outputs, or even its log.
    #[error("the saga was stored earlier, but {0}")]
    Unreplayable(ParkReason),
    /// No saga with that ID is parked.
    #[error("no saga with that ID is parked")]
    NotParked,
    /// The store failed. A start may have been logged even so, and will then be picked up.
    #[error("the saga store failed")]
    Store(#[source] StoreError),
}

staunch_core::known_cause!(Error);

impl Classify for Error {
    fn class(&self) -> Class {
        match self {
            Self::Undone { .. } | Self::Mismatch | Self::Invalid(_) | Self::NotParked => {
                Class::Permanent
            }
            Self::NotStarted(_) => Class::Transient,
            Self::Unfinished | Self::Store(_) => Class::Uncertain,
            Self::Parked { .. } | Self::Abandoned | Self::Unreplayable(_) => Class::Broken,
        }
    }
}

#[cfg(feature = "http")]
impl From<Error> for staunch_core::problem::Problem {
    fn from(error: Error) -> Self {
        use staunch_core::KeyRefusal;
        Stop::Idempotency(match error {
            Error::NotStarted(stop) => return staunch_core::Error::<()>::refused(stop).into(),
            Error::Mismatch => KeyRefusal::Mismatch,
            Error::Invalid(_) => KeyRefusal::InvalidKey,
            Error::Unreplayable(_) => KeyRefusal::Unreplayable,
            other => return Self::of(&other),
        })
        .into()
    }
}

#[cfg(feature = "tonic")]
staunch_core::status_from_problem!(Error);
