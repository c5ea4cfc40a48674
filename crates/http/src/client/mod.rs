//! A policy on an HTTP client.

mod classify;
#[cfg(feature = "reqwest")]
mod download;
#[cfg(feature = "reqwest")]
mod extensions;
mod message;
#[cfg(feature = "reqwest")]
mod reqwest;

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use classify::Exchange;
pub use classify::{HttpError, Responses};
#[cfg(feature = "reqwest")]
pub use download::{Download, DownloadError};
#[cfg(feature = "reqwest")]
pub use extensions::{ReportRedirects, RequireSuccess};
use http::HeaderValue;
pub use message::{Copies, HttpRequest, HttpResponse};
#[cfg(feature = "reqwest")]
pub use staunch_core::integrations::client::reqwest::RequestError;
use staunch_core::{Deadline, Error, Keyed, NestedCalls, integrations::EFFECT};
use staunch_policy::{Policy, PolicyFuture};
use staunch_retry::layer::{CopiedBy, Requests};
use tower_layer::Layer;
use tower_service::Service;

use crate::headers::{IDEMPOTENCY_KEY, TIMEOUT_MS};

/// A [`Policy`] for an HTTP client, with a breaker and a budget for each host.
///
/// It is a tower layer for reqwest and hyper clients, and a reqwest-middleware `Middleware`.
/// A request is sent again only if its method is idempotent, it has an `Idempotency-Key`, or it is
/// known to have had no effect. When attempts end on a response, the caller gets that response.
///
/// ```
/// use staunch::{Policy, http::{ClientLayer, ReportRedirects}};
///
/// # async fn demo(url: &str) -> Result<(), staunch::BoxError> {
/// let client = reqwest::Client::builder().report_redirects().build()?;
/// let client = reqwest_middleware::ClientBuilder::new(client)
///     .with(ClientLayer::new(Policy::standard("shop")))
///     .build();
/// client.post(url).header("Idempotency-Key", "order-17").send().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientLayer<Q = Copies> {
    hosts: Keyed<String, Policy>,
    responses: Responses,
    adds_keys: bool,
    sends_deadline: bool,
    requests: Q,
}

impl ClientLayer {
    /// Keeps breakers and budgets for up to 1,024 hosts. Layers on one policy share them.
    pub fn new(policy: Policy) -> Self {
        Self::with_hosts(policy.by_host())
    }

    /// Takes each host's policy from `hosts`, made by [`Policy::by_key`]. Its keys are as in
    /// `example.com` or `127.0.0.1:8080`.
    pub fn with_hosts(hosts: Keyed<String, Policy>) -> Self {
        Self {
            hosts,
            responses: Responses,
            adds_keys: false,
            sends_deadline: false,
            requests: Copies,
        }
    }

    /// For requests whose body is not `Clone`. One for which `copy` gives `None` is sent once.
    pub fn copy_with<R, F: Fn(&R) -> Option<R>>(self, copy: F) -> ClientLayer<CopiedBy<F>> {
        self.with_requests(CopiedBy(copy))
    }

    pub(crate) fn with_requests<Q>(self, requests: Q) -> ClientLayer<Q> {
        let Self { hosts, responses, adds_keys, sends_deadline, .. } = self;
        ClientLayer { hosts, responses, adds_keys, sends_deadline, requests }
    }
}

impl<Q> ClientLayer<Q> {
    /// Gives each POST or PATCH with no `Idempotency-Key` a random one, the same for all its
    /// attempts, and so retries it. Use this only for servers that honour the header.
    pub fn add_idempotency_keys(self) -> Self {
        Self { adds_keys: true, ..self }
    }

    #[cfg(feature = "tonic")]
    pub(crate) fn without_added_keys(self) -> Self {
        Self { adds_keys: false, ..self }
    }

    /// Tells the server how long each attempt will be waited for, in `X-Timeout-Ms`.
    pub fn send_deadline(self) -> Self {
        Self { sends_deadline: true, ..self }
    }

    /// See [`Responses::without_redirects`].
    pub fn without_redirects(self) -> Self {
        Self { responses: self.responses.without_redirects(), ..self }
    }

    pub(crate) fn send<S, R>(
        &self,
        service: S,
        mut request: R,
        protocol: Protocol,
    ) -> Sending<S, R, Q>
    where
        S: Service<R, Response: HttpResponse, Error: HttpError>,
        R: HttpRequest,
        Q: Requests<R>,
    {
        let (is_grpc, is_safe) = (protocol != Protocol::Http, request.method().is_safe());
        let idempotent_method =
            request.method().is_idempotent() || protocol == Protocol::Grpc { idempotent: true };
        let key = request.headers_mut().get(IDEMPOTENCY_KEY);
        let mut keyed =
            key.is_some_and(|key| !matches!(key.as_bytes().trim_ascii(), b"" | b"\"\""));
        let mut added_key = None;
        if self.adds_keys && !keyed && !idempotent_method {
            let key = uuid::Builder::from_random_bytes(rand::random()).into_uuid();
            if let Ok(key) = HeaderValue::try_from(format!("\"{key}\"")) {
                keyed = true;
                request.headers_mut().insert(IDEMPOTENCY_KEY, key.clone());
                added_key = Some(key);
            }
        }
        let idempotent = idempotent_method || keyed;
        let responses = if keyed { self.responses.keyed() } else { self.responses };
        // A request with a safe method has no effect for a redirect to hide.
        let responses = if is_safe { responses.without_redirects() } else { responses };
        let exchange = Exchange { responses, is_grpc };
        let policy = match request.host() {
            host if host.contains(char::is_uppercase) => self.hosts.get(&host.to_lowercase()),
            host => self.hosts.get(host),
        };
        let service = Timed { inner: service, on: self.sends_deadline };
        let call = policy.classify(exchange).idempotent_if(idempotent);
        let sent = call.send(service, request, self.requests.clone());
        ClientFuture { sent, nested: NestedCalls::default(), added_key, _in_use: policy }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Http,
    /// Every gRPC method is a POST, so only the user can say that one is idempotent.
    Grpc {
        idempotent: bool,
    },
}

type Sending<S, R, Q> = ClientFuture<PolicyFuture<Timed<S>, R, Exchange, Q>>;

pin_project_lite::pin_project! {
    /// Adds to the last response what the caller needs in order to try again safely.
    pub struct ClientFuture<F> {
        #[pin]
        sent: F,
        nested: NestedCalls,
        added_key: Option<HeaderValue>,
        // Keeps the host from looking idle, and so from being the first to be forgotten.
        _in_use: Policy,
    }
}

impl<T: HttpResponse, E, F: Future<Output = Result<T, E>>> Future for ClientFuture<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        this.nested.watch(|| this.sent.poll(cx)).map_ok(|mut response| {
            let headers = response.headers_mut();
            if this.nested.in_doubt && !headers.contains_key(EFFECT) {
                let _ = headers.try_insert(EFFECT, HeaderValue::from_static("unknown"));
            }
            if let Some(key) = this.added_key.take() {
                let _ = headers.try_insert(IDEMPOTENCY_KEY, key);
            }
            response
        })
    }
}

impl<S, Q: Clone> Layer<S> for ClientLayer<Q> {
    type Service = ClientService<S, Q>;

    fn layer(&self, inner: S) -> Self::Service {
        ClientService { inner, layer: self.clone() }
    }
}

/// The service of [`ClientLayer`].
#[derive(Clone, Debug)]
pub struct ClientService<S, Q = Copies> {
    inner: S,
    layer: ClientLayer<Q>,
}

impl<R: HttpRequest, S, Q: Requests<R>> Service<R> for ClientService<S, Q>
where
    S: Service<R, Response: HttpResponse, Error: HttpError> + Clone,
{
    type Response = S::Response;
    type Error = Error<S::Error>;
    type Future = Sending<S, R, Q>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: R) -> Self::Future {
        self.layer.send(self.inner.clone(), request, Protocol::Http)
    }
}

/// Writes each attempt's own remaining time into its request.
pub struct Timed<S> {
    inner: S,
    on: bool,
}

impl<R: HttpRequest, S: Service<R>> Service<R> for Timed<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: R) -> S::Future {
        if self.on
            && let Some(left) = Deadline::current().remaining()
        {
            request.headers_mut().insert(TIMEOUT_MS, (left.as_millis() as u64).into());
        }
        self.inner.call(request)
    }
}
