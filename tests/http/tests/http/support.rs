use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Extension, Router, handler::Handler, routing::any};
use bytes::Bytes;
use reqwest::RequestBuilder;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use staunch::{
    Backoff, Policy, PolicyBuilder, Retry, Rule,
    http::{ClientLayer, IdempotencyKeyLayer, ReportRedirects},
    idempotency::{Idempotency, MemoryStore},
};
use tokio::net::{TcpListener, TcpSocket};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Serves `app` on loopback, and gives its URL.
pub async fn serve(app: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

/// A URL that refuses connections for as long as the socket is kept: it is bound and not listening.
pub fn refusing() -> (String, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (format!("http://{}", socket.local_addr().unwrap()), socket)
}

pub fn quick_retry() -> Retry {
    let quick = || Backoff::constant(ms(1));
    let rule = || Rule::new().backoff(quick());
    Retry::new().backoff(quick()).on_overloaded(rule()).on_throttled(rule()).without_budget()
}

pub fn quick() -> PolicyBuilder {
    Policy::builder("test").retry(quick_retry())
}

pub fn layer(settings: PolicyBuilder) -> ClientLayer {
    ClientLayer::new(settings.build().unwrap())
}

pub fn plain() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

pub fn reporting() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().report_redirects().build().unwrap()
}

pub fn client(layer: ClientLayer) -> ClientWithMiddleware {
    ClientBuilder::new(reporting()).with(layer).build()
}

pub fn unwrapped(error: &reqwest_middleware::Error) -> &staunch::Error<reqwest_middleware::Error> {
    let reqwest_middleware::Error::Middleware(error) = error else { panic!("{error}") };
    error.downcast_ref().unwrap()
}

pub fn keyed_by(idempotency: Idempotency) -> IdempotencyKeyLayer {
    IdempotencyKeyLayer::new(idempotency, |request| {
        Some(request.headers.get("account")?.to_str().ok()?.into())
    })
}

pub fn keyed() -> IdempotencyKeyLayer {
    keyed_by(Idempotency::new("test", MemoryStore::new()))
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    /// Adds one, and gives the new count.
    pub fn bump(&self) -> usize {
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub fn take(&self) -> usize {
        self.0.swap(0, SeqCst)
    }

    pub async fn reaches(&self, count: usize) {
        testkit::wait_until("the counter", || async { self.get() >= count }).await;
    }
}

pub type Runs = Extension<Counter>;

/// Serves `handler` at every path behind `layer`. It is given the counter that is returned.
pub async fn behind<T: 'static>(
    layer: IdempotencyKeyLayer,
    handler: impl Handler<T, ()>,
) -> (String, Counter) {
    let runs = Counter::default();
    let app = Router::new().fallback(any(handler)).layer(layer).layer(Extension(runs.clone()));
    (serve(app).await, runs)
}

pub async fn counting(runs: Runs, _: Bytes) -> String {
    runs.bump().to_string()
}

pub fn pay(url: &str, key: &str) -> RequestBuilder {
    plain().post(url).header("account", "ada").header("idempotency-key", key)
}

/// The status, whether it is a replay, and the body.
pub async fn send(request: RequestBuilder) -> (u16, bool, String) {
    let response = request.send().await.unwrap();
    let replayed = response.headers().get("idempotent-replayed").is_some_and(|it| it == "true");
    (response.status().as_u16(), replayed, response.text().await.unwrap())
}
