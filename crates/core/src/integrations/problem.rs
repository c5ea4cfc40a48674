//! Errors as HTTP responses.

use std::{borrow::Cow, fmt, time::Duration};

use axum_core::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};
use http::{HeaderMap, HeaderValue, StatusCode, header};

use super::{EFFECT, GAVE_UP};
use crate::{Class, Classify, Error, Failure, KeyRefusal, SettingError, Stop};

/// An error response in `application/problem+json` (RFC 9457).
///
/// Return `Result<_, Problem>` from a handler, and `?` works on every staunch error. The body never
/// quotes the error that a call returned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    status: StatusCode,
    name: &'static str,
    detail: Cow<'static, str>,
    retry_after: Option<Duration>,
    effect: Option<&'static str>,
    nothing_happened: bool,
    /// Of the call that failed, if this came from one.
    failure: Option<Failure>,
}

impl Problem {
    /// A problem of the type `urn:staunch:problem:NAME`, for a refusal of your own.
    pub fn new(
        status: StatusCode,
        name: &'static str,
        detail: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self {
            status,
            name,
            detail: detail.into(),
            retry_after: None,
            effect: None,
            nothing_happened: false,
            failure: None,
        }
    }

    /// The problem for any error that has a class: `.map_err(|error| Problem::of(&error))?`.
    pub fn of(error: &impl Classify) -> Self {
        let timeouts = [Stop::DeadlineExceeded, Stop::AttemptTimedOut];
        Self::explain(timeouts.into_iter().find(|it| it.kind() == error.kind()), error.failure())
    }

    /// The response's status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// What went wrong, in words that are safe to send.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// Says that the request had no effect, as [`NothingHappened`] does.
    #[must_use]
    pub fn nothing_happened(self) -> Self {
        Self { nothing_happened: true, ..self }
    }

    /// For a refusal that came before the handler ran: it does not say that an effect is unknown.
    #[must_use]
    pub fn before_any_effect(self) -> Self {
        Self { effect: self.effect.filter(|effect| *effect != "unknown"), ..self }
    }

    /// What is known of the call that failed, if this came from one.
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Whether it was marked with [`nothing_happened`](Self::nothing_happened).
    pub fn says_nothing_happened(&self) -> bool {
        self.nothing_happened
    }

    /// The same problem for a gRPC client: a 200 whose headers stand for its trailers.
    pub fn into_grpc_response(self) -> Response {
        let mut headers = self.grpc_metadata();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert("grpc-status", self.grpc_code().into());
        // gRPC wants anything else percent-encoded, and these texts are our own.
        let plain = self.detail.replace(|it: char| it == '%' || !(' '..='~').contains(&it), "?");
        headers.extend(
            HeaderValue::try_from(plain)
                .ok()
                .map(|it| (http::HeaderName::from_static("grpc-message"), it)),
        );
        (headers, ()).into_response()
    }

    /// Only a failure that is sure to have had no effect is UNAVAILABLE, which other clients retry.
    pub(super) fn grpc_code(&self) -> i32 {
        match self.status.as_u16() {
            _ if self.name == Stop::Cancelled.name() => 1,
            _ if self.effect == Some("in-doubt") => 9,
            400 | 422 => 3,
            401 => 16,
            403 => 7,
            404 => 5,
            408 | 504 => 4,
            409 => 10,
            410 => 6,
            413 | 429 => 8,
            500 => 13,
            501 => 12,
            503 => 14,
            ..500 => 9,
            _ => 2,
        }
    }

    pub(super) fn grpc_metadata(&self) -> HeaderMap {
        let mut headers = self.marks();
        if let Some(wait) = self.retry_after {
            let millis = wait.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX);
            headers.insert("grpc-retry-pushback-ms", millis.into());
        }
        headers
    }

    /// The headers that tell a staunch client whether to retry.
    pub(super) fn marks(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(effect) = self.effect.filter(|_| !self.nothing_happened) {
            headers.insert(EFFECT, HeaderValue::from_static(effect));
        }
        // A refusal by this process has cost no attempt, so a retry of it multiplies nothing.
        if self.failure.is_some_and(|failure| failure.given_up && !failure.local) {
            headers.insert(GAVE_UP, HeaderValue::from_static("true"));
        }
        headers
    }

    pub(super) fn explain(reason: Option<Stop>, failure: Failure) -> Self {
        use StatusCode as S;
        let soon = Some(Duration::from_secs(1));
        let hint = reason.and_then(Stop::retry_after).or(failure.class.retry_after());
        let (status, retry_after) = match reason {
            Some(Stop::Idempotency(refusal)) => match refusal {
                KeyRefusal::InvalidKey => (S::BAD_REQUEST, None),
                KeyRefusal::Mismatch => (S::UNPROCESSABLE_ENTITY, None),
                KeyRefusal::InProgress => (S::CONFLICT, soon),
                KeyRefusal::InDoubt | KeyRefusal::Misconfigured => (S::INTERNAL_SERVER_ERROR, None),
                KeyRefusal::Unreplayable => (S::GONE, None),
                KeyRefusal::Store if failure.may_have_taken_effect => (S::BAD_GATEWAY, None),
                KeyRefusal::Store => (S::SERVICE_UNAVAILABLE, soon),
            },
            Some(Stop::DeadlineExceeded | Stop::AttemptTimedOut | Stop::NotReady) => {
                (S::GATEWAY_TIMEOUT, None)
            }
            Some(Stop::Misconfigured) => (S::INTERNAL_SERVER_ERROR, None),
            // A 429, or a 503 with a hint, would tell the client that nothing happened.
            _ if failure.may_have_taken_effect => (S::BAD_GATEWAY, None),
            Some(Stop::CostTooHigh { .. }) => (S::PAYLOAD_TOO_LARGE, None),
            Some(Stop::RateLimited { .. }) => (S::TOO_MANY_REQUESTS, hint),
            None if failure.local && matches!(failure.class, Class::Throttled { .. }) => {
                (S::TOO_MANY_REQUESTS, hint)
            }
            None if matches!(failure.class, Class::Permanent | Class::Broken) => {
                (S::INTERNAL_SERVER_ERROR, None)
            }
            _ => (S::SERVICE_UNAVAILABLE, hint.or(soon)),
        };
        let effect = match reason {
            Some(Stop::Idempotency(KeyRefusal::InDoubt)) => "in-doubt",
            Some(Stop::Idempotency(KeyRefusal::InProgress)) => "in-progress",
            Some(Stop::Idempotency(KeyRefusal::Unreplayable)) => "done",
            // The call that was refused may have followed another that was not.
            _ => "unknown",
        };
        Self {
            status,
            name: reason.map_or("call_failed", Stop::name),
            detail: reason
                .map_or("a call that this needed failed".into(), |it| it.to_string().into()),
            retry_after,
            effect: Some(effect),
            nothing_happened: false,
            failure: Some(failure),
        }
    }
}

impl From<Stop> for Problem {
    fn from(reason: Stop) -> Self {
        Self::explain(Some(reason), reason.failure())
    }
}

/// The server's own mistake, and not its client's.
impl From<SettingError> for Problem {
    fn from(_: SettingError) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "misconfigured", "a setting makes no sense")
    }
}

impl<E> From<Error<E>> for Problem {
    fn from(error: Error<E>) -> Self {
        Self::explain(error.reason(), error.failure())
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.status, self.detail)
    }
}

impl std::error::Error for Problem {}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let body = serde_json::json!({
            "type": format!("urn:staunch:problem:{}", self.name),
            "title": self.name.replace('_', " "),
            "status": self.status.as_u16(),
            "detail": self.detail,
        });
        let json = [(header::CONTENT_TYPE, HeaderValue::from_static("application/problem+json"))];
        let mut response = (self.status, json, body.to_string()).into_response();
        let headers = response.headers_mut();
        if let Some(wait) = self.retry_after {
            let seconds = wait.as_secs().saturating_add((wait.subsec_nanos() > 0).into());
            headers.insert(header::RETRY_AFTER, seconds.into());
        }
        self.mark(response)
    }
}

impl Problem {
    /// Puts this problem's marks on a response: the headers for a staunch client, and the problem
    /// itself for the layers outside.
    pub fn mark(self, mut response: Response) -> Response {
        response.headers_mut().extend(self.marks());
        response.extensions_mut().insert(self);
        response
    }
}

impl IntoResponse for Stop {
    fn into_response(self) -> Response {
        Problem::from(self).into_response()
    }
}

/// The call's own final answer makes its own response, and the rest is a [`Problem`].
impl<E: IntoResponse> IntoResponse for Error<E> {
    fn into_response(self) -> Response {
        match self {
            Self::Failed { error, failure } => {
                Problem::explain(None, failure).mark(error.into_response())
            }
            stopped => Problem::from(stopped).into_response(),
        }
    }
}

/// Marks a response to say that the request had no effect: `(NothingHappened, response)`.
///
/// The response is then not stored, and the request's idempotency key is free again.
#[derive(Clone, Copy, Debug)]
pub struct NothingHappened;

impl IntoResponseParts for NothingHappened {
    type Error = std::convert::Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Self::Error> {
        parts.extensions_mut().insert(self);
        parts.headers_mut().remove(EFFECT);
        Ok(parts)
    }
}
