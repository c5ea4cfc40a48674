//! Errors as gRPC statuses. The orphan rule puts this here and not in `staunch-http`.

use tonic::{Code, Status, metadata::MetadataValue};

use crate::{Error, KeyRefusal, Stop, problem::EFFECT};

impl From<Stop> for Status {
    fn from(reason: Stop) -> Self {
        let code = match reason {
            Stop::DeadlineExceeded | Stop::AttemptTimedOut => Code::DeadlineExceeded,
            Stop::Cancelled => Code::Cancelled,
            Stop::RateLimited { .. } => Code::ResourceExhausted,
            Stop::Idempotency(KeyRefusal::InvalidKey | KeyRefusal::Mismatch) => {
                Code::InvalidArgument
            }
            Stop::Idempotency(KeyRefusal::InDoubt) => Code::FailedPrecondition,
            Stop::Idempotency(KeyRefusal::Unreplayable) => Code::AlreadyExists,
            _ => Code::Unavailable,
        };
        let mut status = Self::new(code, reason.to_string());
        let metadata = status.metadata_mut();
        // The call that was refused may have followed another that was not.
        metadata.insert(EFFECT, MetadataValue::from_static("unknown"));
        if let Some(wait) = reason.retry_after() {
            let millis = wait.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX);
            metadata.insert("grpc-retry-pushback-ms", millis.into());
        }
        status
    }
}

/// The call's own final answer makes its own status, and the rest is that of its [`Stop`].
impl<E: Into<Status>> From<Error<E>> for Status {
    fn from(error: Error<E>) -> Self {
        match error {
            Error::Failed { error, .. } => error.into(),
            Error::Stopped { reason, .. } => reason.into(),
        }
    }
}
