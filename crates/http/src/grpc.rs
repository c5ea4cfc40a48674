//! gRPC, on tonic.
//!
//! On a client, class results with [`Statuses`] and add the interceptor [`send_deadline`]. On a
//! server, add [`DeadlineLayer`](crate::DeadlineLayer); `?` turns staunch's errors into a `Status`.

use std::time::Duration;

use staunch_core::{Class, Classifier, Deadline, Failure, Kind, problem::EFFECT};
use tonic::{Code, ConnectError, Request, Status};

use crate::{
    client::{causes, is_tls_refusal},
    headers::{digits, grpc_timeout, parse_grpc_timeout},
};

/// Classes the results of a tonic client: `policy.classify(Statuses).call(…)`.
///
/// | Status | Class |
/// |---|---|
/// | a failure to connect | `Transient` |
/// | `UNAVAILABLE`, `DEADLINE_EXCEEDED`, `CANCELLED`, `INTERNAL`, `UNKNOWN` | `Uncertain` |
/// | `RESOURCE_EXHAUSTED` | `Throttled`; with no pushback, it may have taken effect |
/// | `ABORTED` | `Conflict` |
/// | `DATA_LOSS` | `Broken` |
/// | any other | `Permanent` |
///
/// A server's `grpc-retry-pushback-ms` is waited for. One that is negative or unreadable ends the
/// retries, as the gRPC retry design asks.
#[derive(Clone, Copy, Debug)]
pub struct Statuses;

impl<T> Classifier<T, Status> for Statuses {
    fn classify(&self, result: &Result<T, Status>) -> Option<Failure> {
        let status = result.as_ref().err()?;
        if let Some(connect) = causes(status).find(|cause| cause.is::<ConnectError>()) {
            return Some(
                if is_tls_refusal(connect) { Class::Permanent } else { Class::Transient }.into(),
            );
        }
        let pushback = status.metadata().get("grpc-retry-pushback-ms");
        let retry_after = pushback.and_then(|it| digits(it.as_bytes())).map(Duration::from_millis);
        let (class, in_doubt) = match status.code() {
            // tonic reports its own timeouts as `Cancelled`, and broken connections as any of these.
            Code::Unavailable
            | Code::DeadlineExceeded
            | Code::Cancelled
            | Code::Internal
            | Code::Unknown => {
                (retry_after.map_or(Class::Uncertain, |_| Class::Overloaded { retry_after }), true)
            }
            // Both are also used for a reply that is too large.
            Code::ResourceExhausted => (Class::Throttled { retry_after }, retry_after.is_none()),
            Code::OutOfRange => (Class::Permanent, true),
            Code::Aborted if retry_after.is_some() => (Class::Throttled { retry_after }, false),
            Code::Aborted => (Class::Conflict, false),
            Code::DataLoss => (Class::Broken, true),
            _ => (Class::Permanent, false),
        };
        let failure =
            Failure::from(class).in_doubt(in_doubt || status.metadata().contains_key(EFFECT));
        Some(if pushback.is_some() && retry_after.is_none() {
            failure.retry_forbidden()
        } else {
            failure
        })
    }

    fn kind(&self, result: &Result<T, Status>) -> Option<Kind> {
        Some(Kind::Named(result.as_ref().err()?.code().description()))
    }
}

/// An interceptor that sends the current deadline as `grpc-timeout`, unless the request has a
/// shorter one: `Client::with_interceptor(channel, send_deadline)`.
///
/// # Errors
/// None. That is the signature of an interceptor.
pub fn send_deadline(mut request: Request<()>) -> Result<Request<()>, Status> {
    let own =
        request.metadata().get("grpc-timeout").and_then(|it| parse_grpc_timeout(it.as_bytes()));
    let left = Deadline::current().remaining().filter(|left| own.is_none_or(|own| *left < own));
    if let Some(timeout) = left.and_then(|left| grpc_timeout(left).parse().ok()) {
        request.metadata_mut().insert("grpc-timeout", timeout);
    }
    Ok(request)
}
