//! What a response's status and headers mean, in HTTP and in gRPC.

use std::time::Duration;

use http::{HeaderMap, StatusCode};

use super::headers::{REPLAYED, digits, grpc_error, retry_after, says};
use crate::{
    Class, Failure,
    integrations::{EFFECT, GAVE_UP},
};

/// The headers with which Stripe's servers, and OpenAI's and Anthropic's, overrule the status.
const SHOULD_RETRY: [&str; 2] = ["stripe-should-retry", "x-should-retry"];

/// The failure, if this is an error's status. `keyed` is whether the request had an idempotency key.
#[inline]
pub fn of_response(status: StatusCode, headers: &HeaderMap, keyed: bool) -> Option<Failure> {
    (status.as_u16() >= 400).then(|| of_error_status(status, headers, keyed))
}

fn of_error_status(status: StatusCode, headers: &HeaderMap, keyed: bool) -> Failure {
    let retry_after = retry_after(headers);
    let (class, in_doubt) = match status.as_u16() {
        408 | 500 | 502 | 504 | 520..=524 | 529 => (uncertain(retry_after), true),
        // The first request with this key may still be running.
        409 if keyed || retry_after.is_some() => (Class::Throttled { retry_after }, true),
        409 => (Class::Permanent, true),
        410 => (Class::Permanent, keyed),
        421 | 425 if retry_after.is_none() => (Class::Transient, false),
        421 | 425 | 429 => (Class::Throttled { retry_after }, false),
        503 => (Class::Overloaded { retry_after }, retry_after.is_none()),
        ..500 => (Class::Permanent, false),
        _ => (Class::Broken, true),
    };
    let advice = |word| SHOULD_RETRY.iter().any(|name| says(headers, *name, word));
    let failure = Failure::from(match class {
        Class::Permanent if advice("true") => Class::Throttled { retry_after },
        Class::Broken if advice("true") => uncertain(retry_after),
        class => class,
    });
    let failure = failure.in_doubt(in_doubt);
    with_marks(if advice("false") { failure.retry_forbidden() } else { failure }, headers)
}

/// The failure, if these are the headers of a gRPC error.
pub fn of_grpc_response(headers: &HeaderMap) -> Option<Failure> {
    Some(of_grpc_code(grpc_error(headers)?, headers, false))
}

/// What a gRPC code means.
/// `starts_over` is whether a retry repeats the reads that an ABORTED write was based on.
pub fn of_grpc_code(code: u64, metadata: &HeaderMap, starts_over: bool) -> Failure {
    const RESOURCE_EXHAUSTED: u64 = 8;
    const ABORTED: u64 = 10;
    const OUT_OF_RANGE: u64 = 11;
    const DATA_LOSS: u64 = 15;
    let pushback = metadata.get("grpc-retry-pushback-ms");
    let retry_after = pushback.and_then(|it| digits(it.as_bytes())).map(Duration::from_millis);
    let (class, in_doubt) = match code {
        // CANCELLED, UNKNOWN, DEADLINE_EXCEEDED, INTERNAL and UNAVAILABLE. tonic reports its own
        // timeouts as the first, and broken connections as any of them.
        1 | 2 | 4 | 13 | 14 => (uncertain(retry_after), true),
        // Both are also used for a reply that is too large.
        RESOURCE_EXHAUSTED => (Class::Throttled { retry_after }, retry_after.is_none()),
        OUT_OF_RANGE => (Class::Permanent, true),
        ABORTED if retry_after.is_some() => (Class::Throttled { retry_after }, false),
        ABORTED if starts_over => (Class::Conflict, false),
        DATA_LOSS => (Class::Broken, true),
        _ => (Class::Permanent, false),
    };
    let failure = Failure::from(class).in_doubt(in_doubt);
    let is_forbidden = pushback.is_some() && retry_after.is_none();
    with_marks(if is_forbidden { failure.retry_forbidden() } else { failure }, metadata)
}

fn uncertain(retry_after: Option<Duration>) -> Class {
    retry_after.map_or(Class::Uncertain, |_| Class::Overloaded { retry_after })
}

/// Adds what a server's key layer, and its own policies, have said.
fn with_marks(mut failure: Failure, headers: &HeaderMap) -> Failure {
    let replayed = says(headers, REPLAYED, "true");
    if replayed || says(headers, EFFECT, "in-doubt") {
        // Every retry would get this same answer.
        let is_servers_fault = failure.class.counts_against_breaker();
        failure.class = if is_servers_fault { Class::Broken } else { Class::Permanent };
    }
    failure.may_have_taken_effect |= replayed || headers.contains_key(EFFECT);
    failure.in_progress = says(headers, EFFECT, "in-progress");
    // The key layer gives these answers by itself, however sick the handlers are.
    failure.local = replayed || failure.in_progress;
    failure.given_up |= says(headers, GAVE_UP, "true");
    failure
}
