//! What the client needs of requests and responses.

use http::{HeaderMap, Method, StatusCode, header};
use staunch_retry::layer::Requests;

/// A request of reqwest or of the `http` crate.
pub trait HttpRequest {
    /// Its method.
    fn method(&self) -> &Method;

    /// Its headers.
    fn headers_mut(&mut self) -> &mut HeaderMap;

    /// Its host, with the port if that is not its scheme's own.
    fn host(&self) -> &str;
}

/// A response of reqwest or of the `http` crate.
pub trait HttpResponse {
    /// Its status.
    fn status(&self) -> StatusCode;

    /// Its headers.
    fn headers(&self) -> &HeaderMap;

    /// Its headers.
    fn headers_mut(&mut self) -> &mut HeaderMap;

    /// Whether its client follows redirects, so that an earlier response may have led to this one.
    fn may_follow_redirect(&self) -> bool {
        false
    }
}

/// Copies a reqwest request unless its body is a stream, and an `http::Request` whose body is
/// `Clone`.
#[derive(Clone, Copy, Debug)]
pub struct Copies;

impl<B: Clone> Requests<http::Request<B>> for Copies {
    fn copy(&self, request: &http::Request<B>) -> Option<http::Request<B>> {
        Some(request.clone())
    }
}

pub(super) fn without_credentials(authority: &str) -> &str {
    authority.rsplit_once('@').map_or(authority, |(_, host)| host)
}

impl<B> HttpRequest for http::Request<B> {
    fn method(&self) -> &Method {
        self.method()
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }

    fn host(&self) -> &str {
        let uri = self.uri();
        match (uri.authority(), uri.scheme_str(), uri.port_u16()) {
            (Some(it), Some("http"), Some(80)) | (Some(it), Some("https"), Some(443)) => it.host(),
            (Some(authority), ..) => without_credentials(authority.as_str()),
            _ => self.headers().get(header::HOST).and_then(|it| it.to_str().ok()).unwrap_or(""),
        }
    }
}

impl<B> HttpResponse for http::Response<B> {
    fn status(&self) -> StatusCode {
        self.status()
    }

    fn headers(&self) -> &HeaderMap {
        self.headers()
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }
}
