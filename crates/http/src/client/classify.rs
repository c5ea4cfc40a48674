//! The classes of HTTP responses and transport errors.

use std::{convert::Infallible, error::Error as StdError, io};

use http::{HeaderMap, StatusCode};
use staunch_core::{BoxError, Class, Classifier, Classify, Error, Failure, Kind, problem::EFFECT};

use super::HttpResponse;
use crate::headers::{REPLAYED, retry_after};

/// Classes the results of a reqwest or hyper client: `policy.classify(Responses).call(…)`.
///
/// | Result | Class |
/// |---|---|
/// | 408, 500, 502, 504; a timeout or a broken connection | `Uncertain` |
/// | those statuses with `Retry-After` | `Overloaded`, but it may have taken effect |
/// | 503 | `Overloaded`, with its `Retry-After` |
/// | 429 | `Throttled`, with its `Retry-After` |
/// | 409 with `Retry-After` | `Throttled`, but it may have taken effect |
/// | any other 4xx; a replayed error; a bad request or certificate | `Permanent` |
/// | any other 5xx; an unreadable reply | `Broken` |
/// | a failure to connect | `Transient`, but see [`without_redirects`](Self::without_redirects) |
#[derive(Clone, Copy, Debug)]
pub struct Responses {
    may_redirect: bool,
}

/// The classifier with its default settings.
#[expect(non_upper_case_globals, reason = "it is used as a unit struct would be")]
pub const Responses: Responses = Responses { may_redirect: true };

impl Responses {
    /// Says that the client follows no redirects, as with reqwest's `redirect::Policy::none()`.
    ///
    /// Otherwise a reqwest request that failed to connect may have taken effect, for the failed
    /// connection may be to the target of a redirect that answered it.
    #[must_use]
    pub fn without_redirects(self) -> Self {
        Self { may_redirect: false }
    }
}

impl<T: HttpResponse, E: HttpError> Classifier<T, E> for Responses {
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        match result {
            Ok(response) => of_response(response.status(), response.headers()),
            Err(error) => Some(error.http_failure(self.may_redirect)),
        }
    }

    fn kind(&self, result: &Result<T, E>) -> Option<Kind> {
        match result {
            Ok(response) => Some(Kind::Status(response.status().as_u16())),
            Err(error) => error.http_kind(),
        }
    }
}

pub(crate) fn of_response(status: StatusCode, headers: &HeaderMap) -> Option<Failure> {
    if !status.is_client_error() && !status.is_server_error() {
        return None;
    }
    let effect = headers.get(EFFECT);
    let replayed =
        headers.get(REPLAYED).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"true"));
    let retry_after = retry_after(headers);
    let (class, in_doubt) = match status.as_u16() {
        // Every retry would get this same answer.
        _ if replayed || effect.is_some_and(|effect| effect == "in-doubt") => {
            (Class::Permanent, true)
        }
        408 | 500 | 502 | 504 if retry_after.is_some() => (Class::Overloaded { retry_after }, true),
        408 | 500 | 502 | 504 => (Class::Uncertain, true),
        409 if retry_after.is_some() => (Class::Throttled { retry_after }, true),
        429 => (Class::Throttled { retry_after }, false),
        503 => (Class::Overloaded { retry_after }, retry_after.is_none()),
        ..500 => (Class::Permanent, false),
        _ => (Class::Broken, true),
    };
    let mut failure = Failure::from(class).in_doubt(in_doubt || effect.is_some());
    failure.in_progress = effect.is_some_and(|effect| effect == "in-progress");
    Some(failure)
}

/// [`Responses`](struct@Responses), with what the layer knows of the request.
pub struct Exchange {
    pub(super) responses: Responses,
    pub(super) keyed: bool,
    /// Kept only for a request that is not idempotent.
    pub(super) sent_to: Option<Box<str>>,
}

impl<T: HttpResponse, E: HttpError> Classifier<T, E> for Exchange {
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        let failure = self.responses.classify(result)?;
        let Ok(response) = result else { return Some(failure) };
        if response.status() == StatusCode::CONFLICT && !self.keyed {
            return Some(Failure::from(Class::Permanent).in_doubt(failure.may_have_taken_effect));
        }
        // A refusal by the target of a redirect follows a request that was answered.
        let urls = self.sent_to.as_deref().zip(response.final_url());
        let redirected =
            urls.is_some_and(|(sent, ended)| sent.split('#').next() != ended.split('#').next());
        Some(failure.in_doubt(failure.may_have_taken_effect || redirected))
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
pub(super) fn of_chain(error: &(dyn StdError + 'static), may_redirect: bool) -> Failure {
    for cause in causes(error) {
        #[cfg(feature = "reqwest")]
        if let Some(failure) = cause.downcast_ref().and_then(super::reqwest::of_error) {
            return failure;
        }
        if cause.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect) {
            let class = if is_tls_refusal(cause) { Class::Permanent } else { Class::Transient };
            return Failure::from(class).in_doubt(may_redirect);
        }
        if cause.downcast_ref().is_some_and(hyper::Error::is_parse) {
            return Class::Broken.into();
        }
    }
    Class::Uncertain.into()
}

/// Neither TLS library is a dependency. rustls fails a handshake with `InvalidData`, and the
/// systems' libraries can be told only by their words.
pub(crate) fn is_tls_refusal(connect_error: &(dyn StdError + 'static)) -> bool {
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
