//! reqwest and reqwest-middleware.

use std::{
    error::Error as StdError,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::{Extensions, HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use reqwest::{Request, Response};
use reqwest_middleware::{Error as MiddlewareError, Middleware, Next};
use staunch_core::{Class, Error, Failure, Kind};
use staunch_retry::layer::Requests;
use tower_service::Service;

use super::{
    ClientLayer, Copies, HttpError, HttpRequest, HttpResponse, Protocol, RequestError,
    classify::{io_kind, of_chain, redirected_if},
    message::without_credentials,
    status::of_response,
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

impl HttpError for reqwest::Error {
    fn http_failure(&self, may_redirect: bool) -> Failure {
        of_chain(self, may_redirect)
    }

    fn http_kind(&self) -> Option<Kind> {
        let status = self.status().map(|status| Kind::Status(status.as_u16()));
        status.or(self.is_timeout().then_some(Kind::Named("timed out"))).or_else(|| io_kind(self))
    }
}

impl HttpError for MiddlewareError {
    fn http_failure(&self, may_redirect: bool) -> Failure {
        match self {
            Self::Reqwest(error) => error.http_failure(may_redirect),
            Self::Middleware(error) => match error.downcast_ref::<Error<Self>>() {
                Some(error) => error.http_failure(may_redirect),
                // Another middleware's own error, from before or after the request.
                None => Failure::from(Class::Broken).local(),
            },
        }
    }

    fn http_kind(&self) -> Option<Kind> {
        if let Self::Reqwest(error) = self { error.http_kind() } else { None }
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
