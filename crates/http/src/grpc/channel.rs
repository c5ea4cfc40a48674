//! A policy on a tonic channel.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{
    TryFutureExt,
    future::{BoxFuture, MapErr},
};
use http::{Request, Response};
use staunch_core::{BoxError, Keyed};
use staunch_policy::Policy;
use staunch_retry::layer::Requests;
use tonic::{Status, body::Body};
use tower_layer::Layer;
use tower_service::Service;

use crate::{
    ClientLayer, Problem,
    body::{Read, read_until},
    client::Protocol,
};

/// The most that a gRPC server takes by default. A larger request is sent once.
const LARGEST_COPY: usize = 4 << 20;

/// A [`Policy`] for every call on a tonic channel: `Client::new(ChannelLayer::new(policy).layer(channel))`.
///
/// A call is sent again only if it has the metadata `idempotency-key`, its method is
/// [idempotent](Self::idempotent_if), or it is known to have had no effect. A stream of requests that
/// is still open when the call starts is sent once. The policy ends when the response begins.
#[derive(Clone)]
#[must_use]
pub struct ChannelLayer {
    client: ClientLayer<WholeBodies>,
    is_idempotent: Arc<dyn Fn(&str) -> bool + Send + Sync>,
    sends_deadline: bool,
}

impl ChannelLayer {
    /// Every channel that it is put on shares the policy's breaker and budget.
    pub fn new(policy: Policy) -> Self {
        let client = ClientLayer::with_hosts(Keyed::new(1, move || policy.clone()));
        let client = client.without_redirects().with_requests(WholeBodies);
        Self { client, is_idempotent: Arc::new(|_| false), sends_deadline: false }
    }

    /// Says which methods do no harm when repeated. `test` gets a path such as `/shop.Orders/Get`.
    pub fn idempotent_if(self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self { is_idempotent: Arc::new(test), ..self }
    }

    /// Gives each other call that has no key a random one, the same for all its attempts, and so
    /// retries it. Use this only for servers that honour the key.
    pub fn add_idempotency_keys(self) -> Self {
        Self { client: self.client.add_idempotency_keys(), ..self }
    }

    /// Sends each attempt's remaining time as `grpc-timeout`. Some servers end a stream of
    /// responses then too.
    pub fn send_deadline(self) -> Self {
        Self { sends_deadline: true, ..self }
    }
}

impl fmt::Debug for ChannelLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChannelLayer").finish_non_exhaustive()
    }
}

impl<S> Layer<S> for ChannelLayer {
    type Service = PolicyChannel<S>;

    fn layer(&self, inner: S) -> Self::Service {
        PolicyChannel { inner, layer: self.clone() }
    }
}

/// The service of [`ChannelLayer`].
#[derive(Clone, Debug)]
pub struct PolicyChannel<S> {
    inner: S,
    layer: ChannelLayer,
}

impl<S, B: Send + 'static> Service<Request<Body>> for PolicyChannel<S>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
{
    type Response = Response<B>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<B>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Self { inner, layer } = self.clone();
        let idempotent = (layer.is_idempotent)(request.uri().path());
        Box::pin(async move {
            // tonic has a unary request's whole body ready, and a stream's only in part.
            let (head, body) = request.into_parts();
            let body = read_until(body, LARGEST_COPY, std::future::ready(())).await;
            // A server reads the whole of a request that has a key before it answers.
            let is_whole = matches!(body, Read::Whole { .. });
            let client = if is_whole { layer.client } else { layer.client.without_added_keys() };
            let attempts = Attempts { inner, sends_deadline: layer.sends_deadline };
            let sent = client.send(
                attempts,
                Request::from_parts(head, body),
                Protocol::Grpc { idempotent },
            );
            sent.await.map_err(|error| {
                let (message, in_doubt) = (error.to_string(), error.may_have_taken_effect());
                let problem = Problem::from(error);
                let problem = if in_doubt { problem } else { problem.before_any_effect() };
                let plain = Status::from(problem.clone());
                let mut status =
                    Status::with_metadata(plain.code(), message, plain.metadata().clone());
                status.set_source(Arc::new(problem));
                status
            })
        })
    }
}

#[derive(Clone)]
struct WholeBodies;

impl Requests<Request<Read>> for WholeBodies {
    fn copy(&self, request: &Request<Read>) -> Option<Request<Read>> {
        let Read::Whole { data, trailers: None } = request.body() else { return None };
        let mut copy = Request::new(Read::Whole { data: Bytes::clone(data), trailers: None });
        (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
        (*copy.version_mut(), *copy.headers_mut()) = (request.version(), request.headers().clone());
        *copy.extensions_mut() = request.extensions().clone();
        Some(copy)
    }
}

/// Gives each attempt to the channel in the form that it takes.
struct Attempts<S> {
    inner: S,
    sends_deadline: bool,
}

impl<S: Service<Request<Body>, Error: Into<BoxError>>> Service<Request<Read>> for Attempts<S> {
    type Response = S::Response;
    type Error = BoxError;
    type Future = MapErr<S::Future, fn(S::Error) -> BoxError>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, mut request: Request<Read>) -> Self::Future {
        if self.sends_deadline {
            super::shorten_timeout(request.headers_mut());
        }
        self.inner.call(request.map(|body| Body::new(body.into_body()))).map_err(Into::into)
    }
}
