//! Layers for an HTTP or gRPC server.

mod deadline;
mod ending;
mod hooks;
mod identify;
mod key;
mod once;
mod settings;
mod stored;

use axum::response::{IntoResponse, Response};
pub use deadline::{DeadlineLayer, DeadlineService};
use http::{HeaderMap, HeaderValue, header};
pub use key::{IdempotencyKeyLayer, IdempotencyKeyService};
use staunch_core::{
    NestedCalls,
    integrations::{EFFECT, GAVE_UP},
};
pub use stored::StoredResponse;

use crate::{NothingHappened, Problem};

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

/// Tells the client of a failure what the handler's calls have done, which a status that it has only
/// passed on does not: a retry would multiply their attempts, or repeat their effects.
fn pass_on<B>(nested: NestedCalls, response: &mut http::Response<B>) {
    if !ending::is_failure(response.status(), response.headers()) {
        return;
    }
    let says_nothing_happened = response.extensions().get::<NothingHappened>().is_some()
        || ending::problem(response).is_some_and(Problem::says_nothing_happened);
    if nested.acted && !says_nothing_happened {
        response.headers_mut().entry(EFFECT).or_insert(HeaderValue::from_static("unknown"));
    }
    if nested.gave_up_on_a_service() {
        response.headers_mut().insert(GAVE_UP, HeaderValue::from_static("true"));
    }
}
