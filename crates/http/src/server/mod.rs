//! Layers for an HTTP or gRPC server.

mod deadline;
mod ending;
mod identify;
mod key;
mod once;
mod stored;

use axum::response::{IntoResponse, Response};
pub use deadline::{DeadlineLayer, DeadlineService};
use http::{HeaderMap, HeaderValue, header};
pub use key::{IdempotencyKeyLayer, IdempotencyKeyService};
use staunch_core::{NestedCalls, integrations::GAVE_UP};
pub use stored::StoredResponse;

use crate::Problem;

/// Whether the `Content-Type` starts with `prefix`, in any case.
fn has_type(headers: &HeaderMap, prefix: &str) -> bool {
    let value = headers.get(header::CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    value.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
}

/// How a request's client expects to be refused.
#[derive(Clone, Copy)]
enum Protocol {
    Http,
    Grpc,
}

impl Protocol {
    fn of(request: &HeaderMap) -> Self {
        if has_type(request, "application/grpc") { Self::Grpc } else { Self::Http }
    }

    fn refuse(self, problem: Problem) -> Response {
        match self {
            Self::Http => problem.into_response(),
            Self::Grpc => problem.into_grpc_response(),
        }
    }
}

/// If a policy in the handler gave up and the response is a failure, tells the client, whose own
/// retries would multiply the attempts.
fn pass_on_give_up<B>(nested: NestedCalls, response: &mut http::Response<B>) {
    if nested.gave_up_on_a_service() && ending::is_failure(response.status(), response.headers()) {
        response.headers_mut().insert(GAVE_UP, HeaderValue::from_static("true"));
    }
}
