//! The classes of HTTP responses and transport errors.

use std::convert::Infallible;

use http::StatusCode;
use staunch_core::{
    BoxError, Class, Classifier, Classify, Error, Failure, Kind,
    causes::io_kind,
    integrations::client::{of_chain, of_grpc_response, of_response, redirected_if},
};

use super::HttpResponse;
use crate::headers::{REPLAYED, says};

/// Classes the results of a reqwest or hyper client: `policy.classify(Responses).call(…)`.
///
/// | Result | Class |
/// |---|---|
/// | 408, 500, 502, 504, 520 to 524, 529; a timeout or a broken connection | `Uncertain` |
/// | those statuses with `Retry-After` | `Overloaded`, but it may have taken effect |
/// | 503 | `Overloaded`, with its `Retry-After` |
/// | 429 | `Throttled`, with its `Retry-After` |
/// | 409 with `Retry-After`, or to a [keyed](Self::keyed) request | `Throttled`, but it may have taken effect |
/// | 421, 425; a failure to connect; an HTTP/2 stream that was refused | `Transient` |
/// | any other 4xx; a bad request or certificate | `Permanent` |
/// | any other 5xx; an unreadable reply | `Broken` |
///
/// With reqwest, any of these may have followed a redirect, and so may have taken effect, unless
/// the client reports its redirects or [has none](Self::without_redirects).
#[derive(Clone, Copy, Debug)]
pub struct Responses {
    may_redirect: bool,
    keyed: bool,
}

/// The classifier with its default settings.
#[expect(non_upper_case_globals, reason = "it is used as a unit struct would be")]
pub const Responses: Responses = Responses { may_redirect: true, keyed: false };

impl Responses {
    /// Says that the client follows no redirects, as with reqwest's `redirect::Policy::none()`.
    #[must_use]
    pub fn without_redirects(self) -> Self {
        Self { may_redirect: false, ..self }
    }

    /// Says that the request has an idempotency key, so that a 409 is asked again.
    #[must_use]
    pub fn keyed(self) -> Self {
        Self { keyed: true, ..self }
    }
}

impl<T: HttpResponse, E: HttpError> Classifier<T, E> for Responses {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        match result {
            Ok(response) => {
                let failure = of_response(response.status(), response.headers(), self.keyed)?;
                Some(redirected_if(failure, self.may_redirect && response.may_follow_redirect()))
            }
            Err(error) => Some(error.http_failure(self.may_redirect)),
        }
    }

    #[inline]
    fn reached_service(&self, response: &T) -> bool {
        !says(response.headers(), REPLAYED, "true")
    }

    fn kind(&self, result: &Result<T, E>) -> Option<Kind> {
        match result {
            Ok(response) => Some(Kind::Status(response.status().as_u16())),
            Err(error) => error.http_kind(),
        }
    }
}

/// [`Responses`](struct@Responses), with what the layer knows of the request.
pub struct Exchange {
    pub(super) responses: Responses,
    pub(super) is_grpc: bool,
}

impl<T: HttpResponse, E: HttpError> Classifier<T, E> for Exchange {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        let failure = self.responses.classify(result);
        match (result, failure) {
            (Ok(response), None) if self.is_grpc => of_grpc_response(response.headers()),
            (Ok(response), Some(mut failure))
                if response.status() == StatusCode::CONFLICT && !self.responses.keyed =>
            {
                // With no key, there is no first request to wait for.
                (failure.class, failure.in_progress) = (Class::Permanent, false);
                Some(failure)
            }
            _ => failure,
        }
    }

    #[inline]
    fn reached_service(&self, response: &T) -> bool {
        Classifier::<T, E>::reached_service(&self.responses, response)
    }

    fn kind(&self, result: &Result<T, E>) -> Option<Kind> {
        self.responses.kind(result)
    }
}

/// An error of an HTTP client, which [`Responses`](struct@Responses) can class.
pub trait HttpError {
    /// What the error means. `may_redirect` is whether the client may have followed a redirect.
    fn http_failure(&self, may_redirect: bool) -> Failure;

    /// Its name in events.
    fn http_kind(&self) -> Option<Kind> {
        None
    }
}

/// hyper follows no redirects.
macro_rules! hyper_errors {
    ($($error:ty),*) => {$(
        impl HttpError for $error {
            fn http_failure(&self, _: bool) -> Failure {
                self.failure()
            }

            fn http_kind(&self) -> Option<Kind> {
                self.kind()
            }
        }
    )*};
}

hyper_errors!(hyper::Error, hyper_util::client::legacy::Error);

impl HttpError for BoxError {
    fn http_failure(&self, may_redirect: bool) -> Failure {
        of_chain(&**self, may_redirect)
    }

    fn http_kind(&self) -> Option<Kind> {
        io_kind(&**self)
    }
}

impl HttpError for Infallible {
    fn http_failure(&self, _: bool) -> Failure {
        match *self {}
    }
}

/// In a stack of layers, the error was classed when it was lifted.
impl<E> HttpError for Error<E> {
    fn http_failure(&self, _: bool) -> Failure {
        self.failure()
    }

    fn http_kind(&self) -> Option<Kind> {
        self.kind()
    }
}
