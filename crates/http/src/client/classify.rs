//! The classes of HTTP responses and transport errors.

use std::{convert::Infallible, error::Error as StdError, io};

use http::StatusCode;
use staunch_core::{BoxError, Class, Classifier, Classify, Error, Failure, Kind};

use super::{
    HttpResponse,
    status::{of_grpc_response, of_response},
};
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

pub(super) fn redirected_if(failure: Failure, may_redirect: bool) -> Failure {
    if may_redirect { failure.maybe_redirected() } else { failure }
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

/// An error and its causes, including those that an `io::Error` holds and does not list.
pub(crate) fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// The class of any error in the chain that is known.
pub(crate) fn of_chain(error: &(dyn StdError + 'static), may_redirect: bool) -> Failure {
    #[cfg(feature = "reqwest")]
    if let Some(failure) = causes(error).find_map(|it| super::reqwest::of_cause(it, may_redirect)) {
        return failure;
    }
    let known = causes(error).find_map(|cause| {
        if is_connect(cause) {
            return Some(
                if is_tls_refusal(cause) { Class::Permanent } else { Class::Transient }.into(),
            );
        }
        let is_garbled = cause.downcast_ref().is_some_and(hyper::Error::is_parse);
        is_garbled
            .then_some(Class::Broken)
            .or(is_refused_stream(cause).then_some(Class::Transient))
            .map(Failure::from)
    });
    redirected_if(known.unwrap_or(Class::Uncertain.into()), may_redirect)
}

pub(crate) fn is_connect(cause: &(dyn StdError + 'static)) -> bool {
    #[cfg(feature = "tonic")]
    if cause.is::<tonic::ConnectError>() {
        return true;
    }
    cause.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect)
}

/// HTTP/2 promises that nothing was done with a stream that is refused, or that lies beyond the
/// last one which a graceful GOAWAY names. h2 gives the GOAWAY to those streams only.
pub(crate) fn is_refused_stream(cause: &(dyn StdError + 'static)) -> bool {
    cause.downcast_ref::<h2::Error>().filter(|error| error.is_remote()).is_some_and(|error| {
        let promise =
            if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
        error.reason() == Some(promise)
    })
}

/// Neither TLS library is a dependency. rustls fails a handshake with `InvalidData`, and the
/// systems' libraries can be told only by their words.
fn is_tls_refusal(connect_error: &(dyn StdError + 'static)) -> bool {
    causes(connect_error).any(|cause| match cause.downcast_ref::<io::Error>() {
        Some(io) => io.kind() == io::ErrorKind::InvalidData,
        None => cause.to_string().contains("certificate"),
    })
}

pub(super) fn io_kind(error: &(dyn StdError + 'static)) -> Option<Kind> {
    causes(error)
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .last()
        .and_then(Classify::kind)
}

/// hyper follows no redirects.
macro_rules! hyper_errors {
    ($($error:ty),*) => {$(
        impl HttpError for $error {
            fn http_failure(&self, _: bool) -> Failure {
                of_chain(self, false)
            }

            fn http_kind(&self) -> Option<Kind> {
                io_kind(self)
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
