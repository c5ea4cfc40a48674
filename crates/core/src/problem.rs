//! Errors as HTTP responses. The orphan rule puts this here and not in `staunch-http`.

use std::{borrow::Cow, fmt, time::Duration};

use axum_core::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};
use http::{HeaderName, HeaderValue, StatusCode, header};

use crate::{Class, Classify, Error, KeyRefusal, Stop};

/// Says what a refusal's status cannot: `unknown` if the handler may have had its effect before it,
/// `in-doubt` if that is recorded under the request's key, so that a retry cannot help, and
/// `in-progress` if the first request with its key is still running.
pub const EFFECT: &str = "x-effect";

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
        }
    }

    /// The problem for any error that has a class: `.map_err(|error| Problem::of(&error))?`.
    pub fn of(error: &impl Classify) -> Self {
        Self::explain(None, error.failure())
    }

    /// The response's status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// Says that the request had no effect, as [`NothingHappened`] does.
    #[must_use]
    pub fn nothing_happened(self) -> Self {
        Self { nothing_happened: true, ..self }
    }

    /// For a refusal that came before the handler.
    #[doc(hidden)]
    #[must_use]
    pub fn before_any_effect(self) -> Self {
        Self { effect: self.effect.filter(|effect| *effect != "unknown"), ..self }
    }

    fn explain(reason: Option<Stop>, failure: crate::Failure) -> Self {
        use StatusCode as S;
        let soon = Some(Duration::from_secs(1));
        let hint = reason.and_then(Stop::retry_after).or(failure.class.retry_after());
        let (status, retry_after) = match reason {
            Some(Stop::Idempotency(refusal)) => match refusal {
                KeyRefusal::InvalidKey => (S::BAD_REQUEST, None),
                KeyRefusal::Mismatch => (S::UNPROCESSABLE_ENTITY, None),
                KeyRefusal::InProgress => (S::CONFLICT, soon),
                KeyRefusal::InDoubt => (S::INTERNAL_SERVER_ERROR, None),
                KeyRefusal::Unreplayable => (S::GONE, None),
                KeyRefusal::Store if failure.may_have_taken_effect => (S::BAD_GATEWAY, None),
                KeyRefusal::Store => (S::SERVICE_UNAVAILABLE, soon),
            },
            Some(Stop::DeadlineExceeded | Stop::AttemptTimedOut) => (S::GATEWAY_TIMEOUT, None),
            // A 429, or a 503 with a hint, would tell the client that nothing happened.
            _ if failure.may_have_taken_effect => (S::BAD_GATEWAY, None),
            Some(Stop::RateLimited { .. }) => (S::TOO_MANY_REQUESTS, hint),
            None if failure.class == Class::Permanent => (S::INTERNAL_SERVER_ERROR, None),
            _ => (S::SERVICE_UNAVAILABLE, hint.or(soon)),
        };
        let effect = match reason {
            Some(Stop::Idempotency(KeyRefusal::InDoubt)) => "in-doubt",
            Some(Stop::Idempotency(KeyRefusal::InProgress)) => "in-progress",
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
        }
    }
}

impl From<Stop> for Problem {
    fn from(reason: Stop) -> Self {
        Self::explain(Some(reason), reason.failure())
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
        headers.extend(
            self.effect
                .map(|effect| (HeaderName::from_static(EFFECT), HeaderValue::from_static(effect))),
        );
        (self.nothing_happened.then_some(NothingHappened), response).into_response()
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
            Self::Failed { error, .. } => after_other_effects(error),
            stopped => Problem::from(stopped).into_response(),
        }
    }
}

/// The response for a call's own error, which says nothing of what the handler did before it.
pub fn after_other_effects(error: impl IntoResponse) -> Response {
    ([(EFFECT, "unknown")], error).into_response()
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
