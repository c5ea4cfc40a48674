//! Errors as HTTP responses, so that `?` works in a handler.

use axum_core::response::{IntoResponse, Response};
use staunch_core::{
    Class, Failure, Stop,
    problem::{Problem, after_other_effects},
};

use crate::Error;

impl<E> Error<E> {
    /// The work's own error with its doubt, or else why the work did not run.
    fn split(self) -> Result<(E, Failure), Stop> {
        match self {
            Self::Failed { error, in_doubt } => {
                Ok((error, Failure::from(Class::Permanent).in_doubt(in_doubt)))
            }
            refusal => Err(refusal.reason().unwrap_or(Stop::Cancelled)),
        }
    }
}

impl<E> From<Error<E>> for Problem {
    fn from(error: Error<E>) -> Self {
        let failed = |(error, failure)| staunch_core::Error::failed(error, failure).into();
        error.split().map_or_else(Self::from, failed)
    }
}

/// The work's own error makes its own response, and the rest is a `Problem`.
impl<E: IntoResponse> IntoResponse for Error<E> {
    fn into_response(self) -> Response {
        self.split().map(|(error, _)| after_other_effects(error)).into_response()
    }
}
