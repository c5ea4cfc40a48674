//! Layers for an HTTP server.

mod deadline;
mod key;
mod stored;

pub use deadline::{DeadlineLayer, DeadlineService};
use http::{HeaderMap, header};
pub use key::{IdempotencyKeyLayer, IdempotencyKeyService};
pub use stored::StoredResponse;

/// The `Content-Type` in lower case, without its parameters.
fn media_type(headers: &HeaderMap) -> Option<String> {
    let value = headers.get(header::CONTENT_TYPE)?.to_str().ok()?;
    Some(value.split(';').next()?.trim().to_ascii_lowercase())
}
