//! One line on a reqwest client: what is sent again, and what is not.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use axum::{Router, http::StatusCode};
use reqwest_middleware::ClientBuilder;
use staunch::{Policy, http::ClientLayer};

/// Starts a server that answers 502 to its first two requests, and counts them all.
async fn flaky_server() -> anyhow::Result<(String, Arc<AtomicU32>)> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let (url, requests) =
        (format!("http://{}", listener.local_addr()?), Arc::new(AtomicU32::new(0)));
    let count = requests.clone();
    let app = Router::new().fallback(async move || match count.fetch_add(1, Relaxed) {
        0 | 1 => StatusCode::BAD_GATEWAY,
        _ => StatusCode::OK,
    });
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok((url, requests))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = ClientBuilder::new(reqwest::Client::builder().no_proxy().build()?)
        .with(ClientLayer::new(Policy::standard("shop")))
        .build();

    let (url, requests) = flaky_server().await?;
    for (what, request) in [
        ("GET", client.get(&url)),
        ("POST, which a 502 may have followed", client.post(&url)),
        ("POST with an Idempotency-Key", client.post(&url).header("Idempotency-Key", "order-17")),
    ] {
        let status = request.send().await?.status();
        println!("{what:38} {status}, attempts: {}", requests.swap(0, Relaxed));
    }
    Ok(())
}
