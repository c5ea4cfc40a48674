//! Errors as HTTP responses and gRPC statuses, so that `?` works in a handler.

use axum_core::response::{IntoResponse, Response};
use staunch_core::{Stop, problem::Problem};

use crate::{Error, MachineError};

impl<E> Error<E> {
    /// The work's own error, or else why the work did not run.
    fn into_flat(self) -> staunch_core::Error<E> {
        match (self.reason(), self) {
            (_, Self::Failed { error, failure, .. }) => staunch_core::Error::failed(error, failure),
            (reason, _) => reason.unwrap_or(Stop::Cancelled).into(),
        }
    }
}

impl<E> From<Error<E>> for Problem {
    fn from(error: Error<E>) -> Self {
        error.into_flat().into()
    }
}

/// The work's own error makes its own response, and the rest is a `Problem`.
impl<E: IntoResponse> IntoResponse for Error<E> {
    fn into_response(self) -> Response {
        self.into_flat().into_response()
    }
}

#[cfg(feature = "tonic")]
staunch_core::status_from_problem!(Error<E>, E);

impl From<MachineError> for Problem {
    fn from(error: MachineError) -> Self {
        match error {
            MachineError::Key(why) => why.into(),
            MachineError::Store(why) => why.into(),
            MachineError::Stopped(why) => why.into(),
            _ => Stop::Idempotency(staunch_core::KeyRefusal::Misconfigured).into(),
        }
    }
}

#[cfg(feature = "tonic")]
staunch_core::status_from_problem!(MachineError);
