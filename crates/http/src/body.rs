//! Reading a body that may be long, or never end, without losing any of it.

use std::pin::pin;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{
    StreamExt,
    future::{Either, select},
    stream,
};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use staunch_core::BoxError;

pub(crate) enum Read {
    Whole {
        data: Bytes,
        trailers: Option<HeaderMap>,
    },
    /// It was too long or too slow, or it failed. This gives all of it, from its start.
    Unfinished(Body),
}

/// Reads up to `limit` bytes, for as long as the body has more ready or `patience` lasts.
pub(crate) async fn read_until<B>(body: B, limit: usize, patience: impl Future<Output = ()>) -> Read
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let (mut body, mut patience) = (Body::new(body), pin!(patience));
    let (mut chunks, mut length) = (Vec::new(), 0);
    let whole = |chunks: Vec<Bytes>, trailers| {
        let data = <[_; 1]>::try_from(chunks).map_or_else(|many| many.concat().into(), |[one]| one);
        Read::Whole { data, trailers }
    };
    let failure = loop {
        if length + http_body::Body::size_hint(&body).lower() > limit as u64 {
            break None;
        }
        match select(body.frame(), &mut patience).await {
            Either::Left((None, _)) => return whole(chunks, None),
            Either::Left((Some(Ok(frame)), _)) => match frame.into_data() {
                Ok(chunk) => {
                    length += chunk.len() as u64;
                    chunks.push(chunk);
                }
                Err(last) => return whole(chunks, last.into_trailers().ok()),
            },
            Either::Left((Some(Err(error)), _)) => break Some(Err(error)),
            Either::Right(_) => break None,
        }
    };
    if chunks.is_empty() && failure.is_none() {
        return Read::Unfinished(body);
    }
    let start = stream::iter(chunks.into_iter().map(Frame::data).map(Ok).chain(failure));
    Read::Unfinished(Body::new(StreamBody::new(start.chain(BodyStream::new(body)))))
}

impl Read {
    pub(crate) fn into_body(self) -> Body {
        match self {
            Self::Whole { data, trailers: None } => data.into(),
            Self::Whole { data, trailers: Some(trailers) } => {
                let frames = [Frame::data(data), Frame::trailers(trailers)];
                Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, BoxError>))))
            }
            Self::Unfinished(body) => body,
        }
    }
}
