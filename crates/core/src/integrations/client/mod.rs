//! What the failures of HTTP and gRPC clients mean.

#[cfg(feature = "tonic")]
pub mod grpc;
pub mod headers;
#[cfg(feature = "reqwest")]
pub mod reqwest;
mod status;

use std::{error::Error as StdError, io};

pub use status::{of_grpc_code, of_grpc_response, of_response};

use crate::{
    Class, Classify, Failure, Kind,
    causes::{causes, io_kind},
};

/// Adds the doubt of a redirect, if the client may have followed one.
pub fn redirected_if(failure: Failure, may_redirect: bool) -> Failure {
    if may_redirect { failure.maybe_redirected() } else { failure }
}

/// What an HTTP client's error means. `may_redirect` is whether the client follows redirects.
pub fn of_chain(error: &(dyn StdError + 'static), may_redirect: bool) -> Failure {
    #[cfg(feature = "reqwest")]
    if let Some(failure) = causes(error).find_map(|it| reqwest::of_cause(it, may_redirect)) {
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

fn is_connect(cause: &(dyn StdError + 'static)) -> bool {
    #[cfg(feature = "tonic")]
    if cause.is::<tonic::ConnectError>() {
        return true;
    }
    cause.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect)
}

/// HTTP/2 promises that nothing was done with a stream that is refused, or that lies beyond the
/// last one which a graceful GOAWAY names. h2 gives the GOAWAY to those streams only.
pub fn is_refused_stream(cause: &(dyn StdError + 'static)) -> bool {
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

/// These come from clients that follow no redirects.
macro_rules! connection_errors {
    ($($error:ty),*) => {$(
        impl Classify for $error {
            fn class(&self) -> Class {
                self.failure().class
            }

            fn failure(&self) -> Failure {
                of_chain(self, false)
            }

            fn kind(&self) -> Option<Kind> {
                io_kind(self)
            }
        }
    )*};
}

connection_errors!(hyper::Error, hyper_util::client::legacy::Error);
#[cfg(feature = "tonic")]
connection_errors!(tonic::ConnectError);
