//! Errors inside a transaction.

pub use staunch_core::integrations::sqlx::{Errors, Fault, failure};
use staunch_core::{Failure, Stop};

/// What `error` means before COMMIT has been sent, when nothing can have taken effect.
pub(crate) fn failure_before_commit(error: &sqlx::Error) -> Failure {
    failure(error).in_doubt(false)
}

/// Whether a commit that ended in `error` may have taken effect.
pub(crate) fn leaves_doubt(error: &sqlx::Error) -> bool {
    matches!(Fault::of(error), Some(Fault::Uncertain | Fault::Ended))
}

pub(crate) fn stopped(stop: Stop) -> sqlx::Error {
    Fault::Stopped(stop).into()
}
