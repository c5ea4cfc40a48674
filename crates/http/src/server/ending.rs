//! What a handler's response says of its effect. Nothing here does I/O.

use axum::response::Response;
use http::{HeaderMap, StatusCode};
use staunch_core::{NestedCalls, integrations::EFFECT};

use crate::{
    NothingHappened, Problem,
    headers::{grpc_error, retry_after, says},
};

/// What the layer saw of a handler's run.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub nested: NestedCalls,
    pub routing: Routing,
    /// Whether it answered without waiting for anything.
    pub was_instant: bool,
}

/// What an axum router around the layer has said of the request.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Routing {
    MatchedPath,
    MatchedNothing,
    Unknown,
}

/// Whether a response is the server's failure, and not its answer. `fields` are its headers, or its
/// trailers.
pub(super) fn is_failure(status: StatusCode, fields: &HeaderMap) -> bool {
    // CANCELLED, UNKNOWN, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, ABORTED, INTERNAL, UNAVAILABLE and
    // DATA_LOSS.
    matches!(status.as_u16(), 408 | 425 | 429 | 500..)
        || matches!(grpc_error(fields), Some(1 | 2 | 4 | 8 | 10 | 13 | 14 | 15))
        // Another key's doubt or wait, which the handler has passed on, will end.
        || ["in-doubt", "in-progress"].iter().any(|state| says(fields, EFFECT, state))
}

/// The staunch error that the response was made from.
pub(super) fn problem<B>(response: &http::Response<B>) -> Option<&Problem> {
    #[cfg(feature = "tonic")]
    if let Some(status) = response.extensions().get::<tonic::Status>() {
        return std::error::Error::source(status)?.downcast_ref();
    }
    response.extensions().get()
}

impl Run {
    /// Whether the request had no effect, so that its key is free again.
    pub fn had_no_effect(self, response: &Response, all_or_nothing: bool) -> bool {
        response.extensions().get::<NothingHappened>().is_some()
            || problem(response).is_some_and(Problem::says_nothing_happened)
            || self.reached_no_handler(response)
            || (all_or_nothing && self.failed_harmlessly(response))
    }

    /// Another replica, or the next deploy, may have the route.
    fn reached_no_handler(self, response: &Response) -> bool {
        const UNIMPLEMENTED: u64 = 12;
        let is_routers_answer = match response.status() {
            StatusCode::NOT_FOUND => self.routing == Routing::MatchedNothing,
            StatusCode::METHOD_NOT_ALLOWED => true,
            _ => grpc_error(response.headers()) == Some(UNIMPLEMENTED),
        };
        is_routers_answer && self.was_instant && !self.nested.acted
    }

    fn failed_harmlessly(self, response: &Response) -> bool {
        let (status, headers) = (response.status(), response.headers());
        let had_no_effect = match problem(response).and_then(Problem::failure) {
            Some(failure) => !failure.may_have_taken_effect,
            None => match status {
                StatusCode::TOO_EARLY | StatusCode::TOO_MANY_REQUESTS => true,
                StatusCode::SERVICE_UNAVAILABLE if retry_after(headers).is_some() => true,
                // The handler's one call failed, and it put that in words of its own.
                _ => self.nested.gave_up && !self.nested.acted,
            },
        };
        is_failure(status, headers)
            && had_no_effect
            && !self.nested.in_doubt
            && !self.nested.succeeded
    }
}
