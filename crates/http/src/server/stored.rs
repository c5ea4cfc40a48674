//! Responses as they are stored and replayed.

use axum::{body::Body, response::Response};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header, response::Parts};
use http_body::Body as _;
use http_body_util::{BodyExt, StreamBody};
use serde::{Deserialize, Serialize};
use staunch_idempotency::codec::{Codec, CodecError, Serde};

use crate::headers::REPLAYED;

/// A cookie belongs to the first recipient, and the rest to the first connection.
const NOT_REPLAYED: [&str; 10] = [
    "set-cookie",
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// A response as [`IdempotencyKeyLayer`](crate::IdempotencyKeyLayer) stores it. Make one to
/// `resolve` a record in doubt.
// Records outlive releases, so these fields can be added to and not changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredResponse {
    status: u16,
    headers: Vec<(Bytes, Bytes)>,
    body: Bytes,
}

impl<B: Into<Bytes>> From<http::Response<B>> for StoredResponse {
    fn from(response: http::Response<B>) -> Self {
        let (head, body) = response.into_parts();
        Self::new(&head, body.into())
    }
}

impl StoredResponse {
    fn new(head: &Parts, body: Bytes) -> Self {
        let connection = head.headers.get_all(header::CONNECTION);
        let is_replayed = |name: &HeaderName| {
            let mut listed =
                connection.iter().flat_map(|it| it.as_bytes().split(|byte| *byte == b','));
            !NOT_REPLAYED.contains(&name.as_str())
                && !listed.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
        };
        let headers = head.headers.iter().filter(|(name, _)| is_replayed(name));
        let copy = Bytes::copy_from_slice;
        let headers =
            headers.map(|(name, value)| (copy(name.as_ref()), copy(value.as_ref()))).collect();
        Self { status: head.status.as_u16(), headers, body }
    }

    fn replay(self) -> Option<Answer> {
        let mut headers = HeaderMap::try_with_capacity(self.headers.len() + 1).ok()?;
        for (name, value) in self.headers {
            let value = HeaderValue::from_maybe_shared(value).ok()?;
            headers.try_append(HeaderName::from_bytes(&name).ok()?, value).ok()?;
        }
        headers.try_insert(REPLAYED, HeaderValue::from_static("true")).ok()?;
        let (mut head, ()) = Response::new(()).into_parts();
        (head.status, head.headers) = (StatusCode::from_u16(self.status).ok()?, headers);
        Some(Answer { head, body: Ok(self.body) })
    }
}

/// A handler's response on its way to its client.
pub(super) struct Answer {
    head: Parts,
    /// The whole body, or else one that cannot be stored.
    body: Result<Bytes, Body>,
}

impl Answer {
    /// Reads the body if its length is known and within `limit`. A stream may never end, and its
    /// client should not wait for it to.
    pub(super) async fn read(response: Response, limit: usize) -> Self {
        let (head, body) = response.into_parts();
        let fits = body.size_hint().exact().is_some_and(|length| length <= limit as u64);
        if !fits || head.status == StatusCode::SWITCHING_PROTOCOLS {
            return Self { head, body: Err(body) };
        }
        let body = match body.collect().await {
            Ok(whole) if whole.trailers().is_none() => Ok(whole.to_bytes()),
            Ok(with_trailers) => Err(Body::new(with_trailers)),
            Err(error) => {
                let broken = futures_util::stream::iter([Err::<http_body::Frame<Bytes>, _>(error)]);
                Err(Body::new(StreamBody::new(broken)))
            }
        };
        Self { head, body }
    }

    pub(super) fn into_response(self) -> Response {
        Response::from_parts(self.head, self.body.map_or_else(|unstored| unstored, Body::from))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Answers;

impl Codec<Answer> for Answers {
    fn encode(&self, answer: &Answer) -> Result<Bytes, CodecError> {
        match &answer.body {
            Ok(body) => Serde::encode_plain(
                &StoredResponse::new(&answer.head, body.clone()),
                body.len() + 256,
            ),
            Err(_) => Err(CodecError::new("the response was a stream, or too large")),
        }
    }

    fn decode(&self, bytes: Bytes) -> Result<Answer, CodecError> {
        let stored: StoredResponse = Serde.decode(bytes)?;
        stored.replay().ok_or_else(|| CodecError::new("it is not a valid HTTP response"))
    }
}
