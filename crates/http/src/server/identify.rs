//! From a request to its key.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use axum::{body::Body, extract::OriginalUri};
use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use staunch_core::Deadline;
use staunch_idempotency::{Fingerprint, Key};

use super::{has_type, hooks::CLASH, once::refusal, settings::Settings};
use crate::{
    Problem,
    headers::{IDEMPOTENCY_KEY, parse_idempotency_key},
};

/// The longest that a request's body may take to arrive.
const UPLOAD_TIME: Duration = Duration::from_secs(120);

/// Marks a request whose key an outer layer has claimed, so that an inner one does not wait for it.
#[derive(Clone, Copy)]
pub(super) struct Keyed;

impl Settings {
    /// Finds the request's key, which takes reading its body.
    pub(super) async fn identify(
        &self,
        request: Request<Body>,
    ) -> Result<(Key, Request<Body>), Problem> {
        let invalid = |name, why| Problem::new(StatusCode::BAD_REQUEST, name, why);
        if self.clashes.load(Relaxed) {
            return Err(Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "misconfigured", CLASH));
        }
        let (mut head, body) = request.into_parts();
        head.extensions.insert(Keyed);
        let mut keys = head.headers.get_all(IDEMPOTENCY_KEY).iter();
        let id = match (keys.next(), keys.next()) {
            (None, _) => {
                return Err(invalid("missing_key", "this request needs an Idempotency-Key"));
            }
            (Some(key), None) => parse_idempotency_key(key.as_bytes()),
            _ => Err("the request has more than one Idempotency-Key"),
        };
        let id = id.map_err(|why| invalid("invalid_key", why))?;
        let caller = (self.caller)(&head).filter(|caller| !caller.is_empty()).ok_or_else(|| {
            let why = "an Idempotency-Key is accepted only from an identified caller";
            Problem::new(StatusCode::UNAUTHORIZED, "unknown_caller", why)
        })?;

        let body = self.read(body).await?;
        let key = |body| {
            Ok::<_, Problem>(Key::once_per_id_with(&*id, fingerprint(&head, body))?.scope(&*caller))
        };
        let as_bytes = || key(Fingerprint::of_bytes(&body));
        let key = match (canonical_json(&head.headers, &body), canonical_form(&head.headers, &body))
        {
            (Some(json), _) => key(json)?,
            // The first release took a form as bytes, and its records must still be replayed.
            (_, Some(form)) if !self.has_record(&as_bytes()?).await? => key(form)?,
            _ => as_bytes()?,
        };
        Ok((key, Request::from_parts(head, body.into())))
    }

    async fn read(&self, body: Body) -> Result<Bytes, Problem> {
        let limit = self.max_request_size;
        let too_large = || {
            let why = format!("the request's body is over the limit of {limit} bytes");
            Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", why)
        };
        if http_body::Body::size_hint(&body).lower() > limit as u64 {
            return Err(too_large());
        }
        match Deadline::after(UPLOAD_TIME).run(Limited::new(body, limit).collect()).await {
            Ok(Ok(whole)) => Ok(whole.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
            Ok(Err(_)) => {
                Err(Problem::new(StatusCode::BAD_REQUEST, "broken_body", "the body was cut off"))
            }
            Err(_) => Err(Problem::new(
                StatusCode::REQUEST_TIMEOUT,
                "slow_body",
                "the body came too slowly",
            )),
        }
    }

    async fn has_record(&self, key: &Key) -> Result<bool, Problem> {
        let found = self.idempotency.inspect(key).await.map_err(refusal)?;
        Ok(found.is_some_and(|found| found.key == *key))
    }
}

/// Stored records depend on this and the two functions below: see docs/stored-formats.md.
fn fingerprint(head: &Parts, body: Fingerprint) -> Fingerprint {
    // A nested router sees the path without its prefix.
    let uri = head.extensions.get::<OriginalUri>().map_or(&head.uri, |original| &original.0);
    let target = uri.path_and_query().map_or("", |target| target.as_str());
    Fingerprint::of_bytes(format!("{} {target} {body}", head.method))
}

fn canonical_json(headers: &HeaderMap, body: &[u8]) -> Option<Fingerprint> {
    let value = headers.get(header::CONTENT_TYPE)?.to_str().ok()?;
    let media_type = value.split(';').next()?.trim().to_ascii_lowercase();
    let is_json = media_type == "application/json" || media_type.ends_with("+json");
    is_json.then(|| Fingerprint::of_json(body).ok())?
}

/// A client draws a new boundary each time that it sends a multipart body, so only the parts count.
fn canonical_form(headers: &HeaderMap, body: &[u8]) -> Option<Fingerprint> {
    let value = headers.get(header::CONTENT_TYPE).filter(|_| has_type(headers, "multipart/"))?;
    let mut parameters = value.to_str().ok()?.split(';').filter_map(|it| it.split_once('='));
    let (_, boundary) =
        parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("boundary"))?;
    let delimiter = format!("\r\n--{}", boundary.trim().trim_matches('"'));
    // The first delimiter needs no line break before it.
    let rest = body.strip_prefix(&delimiter.as_bytes()[2..]).unwrap_or(body);
    let (mut digests, mut start) = (Vec::new(), 0);
    for end in memchr::memmem::find_iter(rest, &delimiter).chain([rest.len()]) {
        digests.extend(Fingerprint::of_bytes(&rest[start..end]).digest());
        start = end + delimiter.len();
    }
    Fingerprint::of(&("multipart", Fingerprint::of_bytes(digests).to_string())).ok()
}
