//! An axum server whose POST runs once for each `Idempotency-Key`.
//!
//! It tries itself out and ends. With the argument `serve`, it goes on until you stop it.
//! Set `REDIS_URL` to keep the records in Redis.

mod common;

use std::time::Duration;

use axum::{
    Extension, Json, Router,
    extract::Request,
    http::StatusCode,
    middleware::{self, Next},
    response::Response,
    routing::post,
};
use serde_json::{Value, json};
use staunch::{
    http::{DeadlineLayer, IdempotencyKeyLayer},
    idempotency::Idempotency,
};

#[derive(Clone)]
struct Account(String);

/// Stands for real authentication: it takes the header's word.
async fn authenticate(mut request: Request, next: Next) -> Result<Response, StatusCode> {
    let name = request.headers().get("account").and_then(|name| name.to_str().ok());
    let account = Account(name.ok_or(StatusCode::FORBIDDEN)?.to_owned());
    request.extensions_mut().insert(account);
    Ok(next.run(request).await)
}

async fn charge(
    account: Extension<Account>,
    Json(order): Json<Value>,
) -> (StatusCode, Json<Value>) {
    println!("  (charging {})", account.0.0);
    (
        StatusCode::CREATED,
        Json(json!({ "receipt": rand::random::<u32>(), "cents": order["cents"] })),
    )
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let charges = Idempotency::new("charge", common::store().await?);
    let once = IdempotencyKeyLayer::new(charges.clone(), |request| {
        Some(request.extensions.get::<Account>()?.0.clone())
    });

    // The last layer is the outermost. A replay skips everything inside `once`, so authentication
    // and rate limits go outside it.
    let app = Router::new()
        .route("/charges", post(charge))
        .layer(once.required())
        .layer(middleware::from_fn(authenticate))
        .layer(DeadlineLayer::new(Duration::from_secs(30)));

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/charges", listener.local_addr()?);
    let until_stopped = async move {
        try_it(&url).await.expect("the server answers");
        if std::env::args().any(|arg| arg == "serve") {
            println!("Serving until Ctrl-C. Try those lines, or another key.");
            let _ = tokio::signal::ctrl_c().await;
        } else {
            println!(
                "To try those lines yourself: cargo run --example http_server --features full -- serve"
            );
        }
    };
    axum::serve(listener, app).with_graceful_shutdown(until_stopped).await?;
    // Handlers whose clients have left may still be running.
    charges.shutdown().await;
    Ok(())
}

async fn try_it(url: &str) -> reqwest::Result<()> {
    let (client, key) = (reqwest::Client::builder().no_proxy().build()?, rand::random::<u32>());
    for cents in [250, 250, 999] {
        let order = json!({ "cents": cents });
        println!("curl -i {url} -H 'Account: ada' -H 'Idempotency-Key: {key}' --json '{order}'");
        let request = client.post(url).header("account", "ada").header("idempotency-key", key);
        let response = request.json(&order).send().await?;
        let replayed = response.headers().contains_key("idempotent-replayed");
        println!("  {}, replayed: {replayed}", response.status());
        println!("  {}\n", response.text().await?);
    }
    Ok(())
}
