//! What reqwest's errors mean.

use std::{error::Error as StdError, fmt};

use http::{HeaderMap, StatusCode};
use reqwest::Response;
use reqwest_middleware::Error as MiddlewareError;

use super::{of_chain, of_response, redirected_if};
use crate::{Class, Classify, Error, Failure, Kind, causes::io_kind};

/// The class of an error that is reqwest's own or [`RequestError`]'s, and not a connection's.
pub(super) fn of_cause(cause: &(dyn StdError + 'static), may_redirect: bool) -> Option<Failure> {
    if let Some(RequestError::Status(response)) = cause.downcast_ref() {
        let failure = of_response(response.status(), response.headers(), false)?;
        return Some(redirected_if(failure, may_redirect));
    }
    let error: &reqwest::Error = cause.downcast_ref()?;
    if let Some(status) = error.status() {
        // `error_for_status` drops the headers, in which the server may have told of an effect.
        Some(of_response(status, &HeaderMap::new(), false)?.in_doubt(true))
    } else if error.is_builder() {
        // A redirect to an unknown scheme gives this too, with the URL that it named.
        Some(
            Failure::from(Class::Permanent).local().in_doubt(may_redirect && error.url().is_some()),
        )
    } else {
        // A body that is cut off is reported as one that cannot be decoded.
        let cut_off = error.is_timeout() || io_kind(error).is_some();
        (error.is_redirect() || (error.is_decode() && !cut_off)).then(|| Class::Broken.into())
    }
}

impl Classify for reqwest::Error {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        of_chain(self, true)
    }

    fn kind(&self) -> Option<Kind> {
        let status = self.status().map(|status| Kind::Status(status.as_u16()));
        status.or(self.is_timeout().then_some(Kind::Named("timed out"))).or_else(|| io_kind(self))
    }
}

impl Classify for MiddlewareError {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        match self {
            Self::Reqwest(error) => error.failure(),
            Self::Middleware(error) => match error.downcast_ref::<Error<Self>>() {
                Some(error) => error.failure(),
                // Another middleware's own error, from before or after the request.
                None => Failure::from(Class::Broken).local(),
            },
        }
    }

    fn kind(&self) -> Option<Kind> {
        if let Self::Reqwest(error) = self { error.kind() } else { None }
    }
}

/// The error of `require_success`. Unlike reqwest's own, it keeps the response.
#[derive(Debug)]
#[non_exhaustive]
pub enum RequestError {
    /// The response has an error's status.
    Status(Box<Response>),
    /// There was no response, or its body could not be read.
    Transport(reqwest::Error),
}

impl RequestError {
    /// The response's status, if there was a response.
    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Status(response) => Some(response.status()),
            Self::Transport(error) => error.status(),
        }
    }
}

impl From<reqwest::Error> for RequestError {
    fn from(error: reqwest::Error) -> Self {
        Self::Transport(error)
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(response) => write!(f, "the server answered {}", response.status()),
            Self::Transport(_) => f.write_str("the request failed"),
        }
    }
}

impl StdError for RequestError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        if let Self::Transport(error) = self { Some(error) } else { None }
    }
}

impl Classify for RequestError {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        of_chain(self, true)
    }

    fn kind(&self) -> Option<Kind> {
        match self {
            Self::Status(response) => Some(Kind::Status(response.status().as_u16())),
            Self::Transport(error) => error.kind(),
        }
    }
}
