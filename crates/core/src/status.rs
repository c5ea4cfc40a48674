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
        let mut status = after_other_effects(Self::new(code, reason.to_string()));
        if let Some(wait) = reason.retry_after() {
            let millis = wait.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX);
            status.metadata_mut().insert("grpc-retry-pushback-ms", millis.into());
        }
        status
    }
}

/// The call's own final answer makes its own status, and the rest is that of its [`Stop`].
impl<E: Into<Status>> From<Error<E>> for Status {
    fn from(error: Error<E>) -> Self {
        match error {
            Error::Failed { error, .. } => after_other_effects(error.into()),
            Error::Stopped { reason, .. } => reason.into(),
        }
    }
}

/// The call that failed may have followed another that did not.
fn after_other_effects(mut status: Status) -> Status {
    status.metadata_mut().insert(EFFECT, MetadataValue::from_static("unknown"));
    status
}
