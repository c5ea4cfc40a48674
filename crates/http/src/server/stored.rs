//! Responses as they are stored and replayed.

use std::{future::pending, sync::Arc, time::Duration};

use axum::response::Response;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header, response::Parts};
use http_body::Body as _;
use serde::{Deserialize, Serialize};
use staunch_idempotency::codec::{Codec, CodecError, Serde};

use super::{ending::is_failure, has_type};
use crate::{
    body::{Read, read_until},
    headers::REPLAYED,
};

/// How long a client is kept waiting for the end of a body whose length is not known.
const PATIENCE: Duration = Duration::from_secs(1);
/// A unary reply is whole at once, so one that is not is a stream.
const GRPC_PATIENCE: Duration = Duration::from_millis(10);

type Fields = Vec<(Bytes, Bytes)>;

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
    headers: Fields,
    body: Bytes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trailers: Option<Fields>,
}

impl<B: Into<Bytes>> From<http::Response<B>> for StoredResponse {
    fn from(response: http::Response<B>) -> Self {
        let (head, body) = response.into_parts();
        Self::new(&head, body.into(), None)
    }
}

impl StoredResponse {
    /// The response to a unary gRPC call. `message` is the encoded message, as from prost's
    /// `encode_to_vec`.
    pub fn grpc(message: &[u8]) -> Self {
        let field = |name: &'static str, value: &'static str| vec![(name.into(), value.into())];
        let body = [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat().into();
        let trailers = Some(field("grpc-status", "0"));
        Self { status: 200, headers: field("content-type", "application/grpc"), body, trailers }
    }

    fn new(head: &Parts, body: Bytes, trailers: Option<&HeaderMap>) -> Self {
        let connection = head.headers.get_all(header::CONNECTION);
        let is_replayed = |name: &HeaderName| {
            let mut listed =
                connection.iter().flat_map(|it| it.as_bytes().split(|byte| *byte == b','));
            name != REPLAYED
                && !NOT_REPLAYED.contains(&name.as_str())
                && !listed.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
        };
        let headers = to_fields(head.headers.iter().filter(|(name, _)| is_replayed(name)));
        Self { status: head.status.as_u16(), headers, body, trailers: trailers.map(to_fields) }
    }
}

fn to_fields<'a>(fields: impl IntoIterator<Item = (&'a HeaderName, &'a HeaderValue)>) -> Fields {
    let copy = Bytes::copy_from_slice;
    fields.into_iter().map(|(name, value)| (copy(name.as_ref()), copy(value.as_ref()))).collect()
}

fn from_fields(fields: Fields) -> Option<HeaderMap> {
    let mut map = HeaderMap::try_with_capacity(fields.len() + 1).ok()?;
    for (name, value) in fields {
        let value = HeaderValue::from_maybe_shared(value).ok()?;
        map.try_append(HeaderName::from_bytes(&name).ok()?, value).ok()?;
    }
    Some(map)
}

/// A handler's response on its way to its client.
pub(super) struct Answer {
    head: Parts,
    body: Read,
}

impl Answer {
    /// Reads the body if it is within `limit`. One of unknown length may never end, so it is waited
    /// for only briefly, and a stream of events not at all.
    pub(super) async fn read(response: Response, limit: usize) -> Self {
        let (head, body) = response.into_parts();
        if head.status == StatusCode::SWITCHING_PROTOCOLS
            || has_type(&head.headers, "text/event-stream")
        {
            return Self { head, body: Read::Unfinished(body) };
        }
        let has_length = body.size_hint().exact().is_some();
        let limit_on_time =
            if has_type(&head.headers, "application/grpc") { GRPC_PATIENCE } else { PATIENCE };
        let patience = async move {
            if has_length { pending().await } else { tokio::time::sleep(limit_on_time).await }
        };
        Self { head, body: read_until(body, limit, patience).await }
    }

    pub(super) fn replay(stored: StoredResponse) -> Option<Self> {
        let (mut head, ()) = Response::new(()).into_parts();
        (head.status, head.headers) =
            (StatusCode::from_u16(stored.status).ok()?, from_fields(stored.headers)?);
        head.headers.try_insert(REPLAYED, HeaderValue::from_static("true")).ok()?;
        let trailers = match stored.trailers {
            Some(trailers) => Some(from_fields(trailers)?),
            None => None,
        };
        Some(Self { head, body: Read::Whole { data: stored.body, trailers } })
    }

    pub(super) fn is_failure(&self) -> bool {
        let trailers =
            if let Read::Whole { trailers, .. } = &self.body { trailers.as_ref() } else { None };
        [&self.head.headers]
            .into_iter()
            .chain(trailers)
            .any(|fields| is_failure(self.head.status, fields))
    }

    pub(super) fn into_response(self) -> Response {
        Response::from_parts(self.head, self.body.into_body())
    }
}

/// Stores answers through the user's codec, or else the default one.
#[derive(Clone, Default)]
pub(super) struct Answers(pub Option<Arc<dyn Codec<StoredResponse> + Send + Sync>>);

impl Codec<Answer> for Answers {
    fn encode(&self, answer: &Answer) -> Result<Bytes, CodecError> {
        let Read::Whole { data, trailers } = &answer.body else {
            return Err(CodecError::new("the response was a stream, or too large"));
        };
        let stored = StoredResponse::new(&answer.head, data.clone(), trailers.as_ref());
        match &self.0 {
            Some(codec) => codec.encode(&stored),
            None => Serde::encode_plain(&stored, data.len() + 256),
        }
    }

    fn decode(&self, bytes: Bytes) -> Result<Answer, CodecError> {
        let stored = self.0.as_deref().unwrap_or(&Serde).decode(bytes)?;
        Answer::replay(stored).ok_or_else(|| CodecError::new("it is not a valid HTTP response"))
    }
}
