//! reqwest and reqwest-middleware.

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Extensions, HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use reqwest::{Request, Response};
use reqwest_middleware::{Error as MiddlewareError, Middleware, Next};
use staunch_core::{Classify, Failure, Kind, integrations::client::of_chain};
use staunch_retry::layer::Requests;
use tower_service::Service;

use super::{
    ClientLayer, Copies, HttpError, HttpRequest, HttpResponse, Protocol, RequestError,
    message::without_credentials,
};

impl HttpRequest for Request {
    fn method(&self) -> &Method {
        self.method()
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }

    fn host(&self) -> &str {
        without_credentials(self.url().authority())
    }
}

impl Requests<Request> for Copies {
    fn copy(&self, request: &Request) -> Option<Request> {
        request.try_clone()
    }
}

impl HttpResponse for Response {
    fn status(&self) -> StatusCode {
        self.status()
    }

    fn headers(&self) -> &HeaderMap {
        self.headers()
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }

    fn may_follow_redirect(&self) -> bool {
        true
    }
}

impl HttpError for reqwest::Error {
    fn http_failure(&self, may_redirect: bool) -> Failure {
        of_chain(self, may_redirect)
    }

    fn http_kind(&self) -> Option<Kind> {
        self.kind()
    }
}

impl HttpError for RequestError {
    fn http_failure(&self, may_redirect: bool) -> Failure {
        of_chain(self, may_redirect)
    }

    fn http_kind(&self) -> Option<Kind> {
        self.kind()
    }
}

impl HttpError for MiddlewareError {
    fn http_failure(&self, may_redirect: bool) -> Failure {
        match self {
            Self::Reqwest(error) => error.http_failure(may_redirect),
            Self::Middleware(_) => self.failure(),
        }
    }

    fn http_kind(&self) -> Option<Kind> {
        self.kind()
    }
}

/// Every error is `Error::Middleware`, holding a `staunch::Error<reqwest_middleware::Error>`.
#[async_trait::async_trait]
impl Middleware for ClientLayer {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, MiddlewareError> {
        let rest = Rest { next, extensions: &Mutex::new(extensions) };
        self.send(rest, request, Protocol::Http).await.map_err(MiddlewareError::middleware)
    }
}

/// The rest of the middleware, as a service.
struct Rest<'a, 'b> {
    next: Next<'a>,
    extensions: &'a Mutex<&'b mut Extensions>,
}

impl<'a> Service<Request> for Rest<'a, '_> {
    type Response = Response;
    type Error = MiddlewareError;
    type Future = BoxFuture<'a, Result<Response, MiddlewareError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), MiddlewareError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let (next, shared) = (self.next.clone(), self.extensions);
        // A hedge runs beside the first attempt, so each works on a copy.
        let mut extensions = shared.lock().clone();
        Box::pin(async move {
            let result = next.run(request, &mut extensions).await;
            **shared.lock() = extensions;
            result
        })
    }
}
