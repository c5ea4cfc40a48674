//! Errors as gRPC statuses. Each goes by way of its [`Problem`], so both protocols say the same.

use std::sync::Arc;

pub use tonic::Status;
use tonic::{Code, metadata::MetadataMap};

use super::problem::Problem;
use crate::{Error, Stop};

impl From<Problem> for Status {
    fn from(problem: Problem) -> Self {
        let metadata = MetadataMap::from_headers(problem.grpc_metadata());
        let mut status =
            Self::with_metadata(problem.grpc_code().into(), problem.detail(), metadata);
        status.set_source(Arc::new(problem));
        status
    }
}

impl From<Stop> for Status {
    fn from(reason: Stop) -> Self {
        Problem::from(reason).into()
    }
}

/// The call's own final answer makes its own status, and the rest is that of its [`Problem`].
impl<E: Into<Status>> From<Error<E>> for Status {
    fn from(error: Error<E>) -> Self {
        match error {
            Error::Failed { error, failure } => {
                Problem::explain(None, failure).mark_status(error.into())
            }
            stopped => Problem::from(stopped).into(),
        }
    }
}

impl Problem {
    /// As [`mark`](Self::mark), for gRPC.
    pub fn mark_status(self, own: Status) -> Status {
        let in_doubt = self.failure().is_some_and(|failure| failure.may_have_taken_effect);
        let code =
            if in_doubt && own.code() == Code::Unavailable { Code::Unknown } else { own.code() };
        let mut metadata = own.metadata().clone().into_headers();
        metadata.extend(self.marks());
        let (details, metadata) =
            (own.details().to_vec().into(), MetadataMap::from_headers(metadata));
        let mut status = Status::with_details_and_metadata(code, own.message(), details, metadata);
        status.set_source(Arc::new(self));
        status
    }
}
