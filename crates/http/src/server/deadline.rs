//! The caller's deadline, on the server.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use axum::{body::Body, response::Response};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Request, StatusCode};
use staunch_core::{BoxError, Deadline, NestedCalls};
use staunch_idempotency::Claim;
use tower_layer::Layer;
use tower_service::Service;

use super::{Protocol, pass_on};
use crate::{
    Problem,
    headers::{GRPC_TIMEOUT, TIMEOUT_MS, digits, parse_grpc_timeout},
};

/// Gives each handler the time that its caller has left, and answers 504 when that ends.
///
/// The caller's time comes from `X-Timeout-Ms` or `grpc-timeout`. It becomes the current
/// [`Deadline`], so every policy in the handler obeys it. A gRPC request gets `DEADLINE_EXCEEDED`.
/// A handler that has claimed an idempotency key is not cut off, and nor is a response's body.
///
/// ```
/// # use std::time::Duration;
/// let layer = staunch::http::DeadlineLayer::new(Duration::from_secs(30));
/// let app: axum::Router = axum::Router::new().fallback(async || "hello").layer(layer);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct DeadlineLayer {
    longest: Duration,
}

impl DeadlineLayer {
    /// `longest` is the server's own limit, which a caller can shorten and not lengthen.
    pub fn new(longest: Duration) -> Self {
        Self { longest }
    }

    fn deadline(&self, headers: &HeaderMap) -> Result<Deadline, &'static str> {
        let millis = headers.get(TIMEOUT_MS).map(|value| {
            let millis = digits(value.as_bytes().trim_ascii()).map(Duration::from_millis);
            millis.ok_or("X-Timeout-Ms must be a whole number of milliseconds")
        });
        let grpc = headers.get(GRPC_TIMEOUT).map(|value| {
            parse_grpc_timeout(value.as_bytes())
                .ok_or("grpc-timeout must be up to 8 digits and a unit")
        });
        let asked = millis.transpose()?.into_iter().chain(grpc.transpose()?);
        Ok(Deadline::after(asked.fold(self.longest, Duration::min)))
    }
}

impl<S> Layer<S> for DeadlineLayer {
    type Service = DeadlineService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        DeadlineService { inner, layer: *self }
    }
}

/// The service of [`DeadlineLayer`].
#[derive(Clone, Debug)]
pub struct DeadlineService<S> {
    inner: S,
    layer: DeadlineLayer,
}

impl<S, In, Out> Service<Request<In>> for DeadlineService<S>
where
    S: Service<Request<In>, Response = http::Response<Out>, Future: Send> + Clone + Send + 'static,
    In: Send + 'static,
    Out: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let mut ready = staunch_core::internal::take_ready(&mut self.inner);
        let deadline = self.layer.deadline(request.headers());
        let protocol = Protocol::of(request.headers());
        Box::pin(async move {
            let deadline = match deadline {
                // The answer will be stored, and a retry must find the handler's, not a 504.
                _ if Claim::current().is_some() => Deadline::never(),
                Ok(deadline) => deadline,
                Err(why) => {
                    return Ok(protocol.refuse(Problem::new(
                        StatusCode::BAD_REQUEST,
                        "invalid_timeout",
                        why,
                    )));
                }
            };
            let handling = deadline.run(async move { ready.call(request).await });
            let (handled, nested) = NestedCalls::observe(handling).await;
            match handled {
                Ok(response) => {
                    let mut response = response?.map(Body::new);
                    pass_on(nested, &mut response);
                    Ok(response)
                }
                Err(stop) => Ok(protocol.refuse(stop.into())),
            }
        })
    }
}
