//! gRPC, on tonic.
//!
//! On a client, put [`ChannelLayer`] on the channel, or call it in a policy's closure.
//! On a server, add [`IdempotencyKeyLayer`](crate::IdempotencyKeyLayer)
//! and [`DeadlineLayer`](crate::DeadlineLayer); `?` turns staunch's errors into a `Status`.

mod channel;

pub use channel::{ChannelLayer, PolicyChannel};
use http::HeaderMap;
use staunch_core::{
    Classifier, Classify, Deadline, Failure, Kind, causes::causes,
    integrations::client::grpc::of_status,
};
use tonic::{Request, Status};

use crate::headers::{GRPC_TIMEOUT, grpc_timeout, parse_grpc_timeout};

/// The classes of a tonic client's `Status`. A policy uses them by default, so this is needed only
/// to say that a closure [starts over](Self::starts_over).
///
/// | Status | Class |
/// |---|---|
/// | a failure to connect; a stream that was refused | `Transient` |
/// | `UNAVAILABLE`, `DEADLINE_EXCEEDED`, `CANCELLED`, `INTERNAL`, `UNKNOWN` | `Uncertain` |
/// | `RESOURCE_EXHAUSTED` | `Throttled`; with no pushback, it may have taken effect |
/// | `DATA_LOSS` | `Broken` |
/// | `ABORTED`, if the closure [starts over](Self::starts_over) | `Conflict` |
/// | any other | `Permanent` |
///
/// A server's `grpc-retry-pushback-ms` is waited for. One that is negative or unreadable ends the
/// retries, as the gRPC retry design asks.
#[derive(Clone, Copy, Debug)]
pub struct Statuses {
    starts_over: bool,
}

/// The classifier with its default settings.
#[expect(non_upper_case_globals, reason = "it is used as a unit struct would be")]
pub const Statuses: Statuses = Statuses { starts_over: false };

impl Statuses {
    /// Says that the closure is a whole transaction, which reads again what it then writes. It is
    /// then retried after `ABORTED`, when sending the same request again would not help.
    #[must_use]
    pub fn starts_over(self) -> Self {
        Self { starts_over: true }
    }
}

impl<T> Classifier<T, Status> for Statuses {
    fn classify(&self, result: &Result<T, Status>) -> Option<Failure> {
        Some(of_status(result.as_ref().err()?, self.starts_over))
    }

    fn kind(&self, result: &Result<T, Status>) -> Option<Kind> {
        result.as_ref().err()?.kind()
    }
}

/// Whether a call that ended in `status` may have had its effect.
pub fn may_have_taken_effect(status: &Status) -> bool {
    // If the channel's policy ended the call, it knows.
    let known = causes(status).find_map(|cause| cause.downcast_ref::<crate::Problem>()?.failure());
    known.unwrap_or_else(|| status.failure()).may_have_taken_effect
}

/// An interceptor that sends the current deadline as `grpc-timeout`, unless the request has a
/// shorter one: `Client::with_interceptor(channel, send_deadline)`.
///
/// # Errors
/// None. That is the signature of an interceptor.
pub fn send_deadline(mut request: Request<()>) -> Result<Request<()>, Status> {
    shorten_timeout(request.metadata_mut().as_mut());
    Ok(request)
}

fn shorten_timeout(headers: &mut HeaderMap) {
    let own = headers.get(GRPC_TIMEOUT).and_then(|it| parse_grpc_timeout(it.as_bytes()));
    let left = Deadline::current().remaining().filter(|left| own.is_none_or(|own| *left < own));
    if let Some(timeout) = left.and_then(|left| grpc_timeout(left).parse().ok()) {
        headers.insert(GRPC_TIMEOUT, timeout);
    }
}
