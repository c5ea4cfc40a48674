//! What each layer adds to a request. There are no sockets, whose cost would hide it: each round
//! times the requests with the layer, and takes off their time without it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Body,
    routing::{get, post},
};
use axum_idempotent::{IdempotentLayer, IdempotentOptions};
use benchkit::{Contender, Table};
use bytes::Bytes;
use http::{Extensions, HeaderValue, Method};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next};
use reqwest_retry::{RetryTransientMiddleware, policies::ExponentialBackoff};
use ruts::{
    CookieOptions, Session, SessionLayer,
    store::{Ttl, moka::MokaStore},
};
use staunch::{
    Policy, Retry,
    http::{ClientLayer, IdempotencyKeyLayer},
    idempotency::{Idempotency, MemoryStore},
};
use tokio::runtime::Runtime;
use tower::Service;

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _entered = runtime.enter();
    let bodies = [("200 B", json(200)), ("1 MB", json(1_000_000))];
    clients(&runtime, &bodies);
    servers(&runtime, &bodies);
}

fn json(size: usize) -> Bytes {
    let item = |number| format!(r#"{{"sku":"item-{number:07}","count":2,"cents":1250}}"#);
    let items: Vec<_> = (0..size / 46).map(item).collect();
    format!(r#"{{"items":[{}]}}"#, items.join(",")).into()
}

fn time(runtime: &Runtime, requests: u64, mut send: impl AsyncFnMut()) -> Duration {
    let started = Instant::now();
    runtime.block_on(async {
        for _ in 0..requests {
            send().await;
        }
    });
    started.elapsed()
}

/// Stands for the network.
struct Answers;

#[async_trait::async_trait]
impl Middleware for Answers {
    async fn handle(
        &self,
        _: reqwest::Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        tokio::task::yield_now().await;
        Ok(http::Response::new("").into())
    }
}

fn clients(runtime: &Runtime, bodies: &[(&str, Bytes)]) {
    let mut table = Table::new("HTTP client: cost added to a request");
    let builder = || ClientBuilder::new(reqwest::Client::new());
    let ours = |policy| builder().with(ClientLayer::new(policy)).with(Answers).build();
    let theirs = RetryTransientMiddleware::new_with_policy(
        ExponentialBackoff::builder().build_with_max_retries(2),
    );
    let (bare, theirs) =
        (builder().with(Answers).build(), builder().with(theirs).with(Answers).build());
    let url: reqwest::Url = "http://127.0.0.1:9/orders?page=2".parse().unwrap();

    for (size, body) in bodies {
        let run = |client: &ClientWithMiddleware, requests| {
            time(runtime, requests, async || {
                let request = client
                    .request(Method::PUT, url.clone())
                    .header("content-type", "application/json");
                request.body(body.clone()).send().await.unwrap();
            })
        };
        let added = |name, client: ClientWithMiddleware| {
            let (run, bare) = (&run, &bare);
            Contender::new(name, move |requests| {
                run(&client, requests).saturating_sub(run(bare, requests))
            })
        };
        let retry_only = Policy::builder("bench").retry(Retry::new()).build().unwrap();
        for (steps, policy) in
            [("retry", retry_only), ("standard policy", Policy::standard("bench"))]
        {
            let contenders =
                vec![added("staunch", ours(policy)), added("reqwest-retry", theirs.clone())];
            table.row(&format!("{steps}, {size}"), 20_000, Some(2.0), contenders);
        }
    }
}

fn echo() -> Router {
    Router::new().route("/charges", post(async |body: Bytes| body))
}

fn with_staunch() -> Router {
    let charges = Idempotency::new("bench", MemoryStore::new());
    echo().layer(IdempotencyKeyLayer::new(charges, |request| {
        Some(request.headers.get("cookie")?.to_str().ok()?.to_owned())
    }))
}

/// It hashes the request as bytes, headers included, and keeps responses in the caller's session.
fn with_axum_idempotent() -> Router {
    let options =
        IdempotentOptions::default().max_body_size(2 << 20).max_cached_response_size(2 << 20);
    let log_in = async |session: Session<MokaStore>| {
        session.set("account", &1, Ttl::new(600).unwrap(), None).await.unwrap();
    };
    let store = MokaStore::builder().max_capacity(10_000 * u64::from(benchkit::scale()));
    let sessions = SessionLayer::new(Arc::new(store.build()));
    echo()
        .layer(IdempotentLayer::<MokaStore>::new(options))
        .route("/login", get(log_in))
        .layer(sessions.with_cookie_options(CookieOptions::build().name("session").max_age(600)))
        .layer(tower_cookies::CookieManagerLayer::new())
}

/// The peer stores nothing for a caller with no session. The others get a cookie too, for fairness.
fn log_in(runtime: &Runtime, app: &mut Router) -> HeaderValue {
    let response =
        runtime.block_on(app.call(http::Request::get("/login").body(Body::empty()).unwrap()));
    let cookie = response.unwrap().headers_mut().remove("set-cookie");
    let cookie =
        cookie.as_ref().map_or("session=0123456789abcdefghijkl", |it| it.to_str().unwrap());
    cookie.split(';').next().unwrap().parse().unwrap()
}

/// Times requests with a key each, on a fresh store, or their replays. Also counts the replays.
fn post_all(
    runtime: &Runtime,
    app: Router,
    (kind, body): (&str, &Bytes),
    count: u64,
    replay: bool,
) -> (Duration, u64) {
    let mut app = app.with_state(());
    let cookies: Vec<_> = (0..count).map(|_| log_in(runtime, &mut app)).collect();
    let mut pass = || {
        let (mut callers, mut replays) = (cookies.iter().zip(0u64..), 0);
        let took = time(runtime, count, async || {
            let (cookie, key) = callers.next().unwrap();
            let request = http::Request::post("/charges").header("content-type", kind);
            let request = request.header("cookie", cookie).header("idempotency-key", key);
            let response = app.call(request.body(Body::from(body.clone())).unwrap()).await.unwrap();
            assert!(response.status().is_success());
            replays +=
                u64::from(response.headers().keys().any(|it| it.as_str().ends_with("replayed")));
        });
        (took, replays)
    };
    let (first, again) = (pass(), pass());
    (if replay { again.0 } else { first.0 }, first.1 + again.1)
}

fn servers(runtime: &Runtime, bodies: &[(&str, Bytes)]) {
    let mut table = Table::new("HTTP server: cost added to a request");
    let kinds = ["application/json", "application/octet-stream"];
    for ((size, body), kind) in bodies.iter().flat_map(|body| kinds.map(|kind| (body, kind))) {
        for replay in [false, true] {
            let added = |name, make: fn() -> Router| {
                Contender::new(name, move |count| {
                    let (with_layer, replays) =
                        post_all(runtime, make(), (kind, body), count, replay);
                    assert_eq!(replays, count, "{name}");
                    with_layer
                        .saturating_sub(post_all(runtime, echo(), (kind, body), count, replay).0)
                })
            };
            let contenders = vec![
                added("staunch", with_staunch),
                added("axum-idempotent", with_axum_idempotent),
            ];
            let row =
                format!("{}, {size}, {kind}", if replay { "replay" } else { "first request" });
            table.row(&row, if body.len() < 1000 { 3000 } else { 15 }, Some(2.0), contenders);
        }
    }
}
