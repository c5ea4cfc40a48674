//! An LLM's API under a policy. A 429 can mean "slow down" or "no credit", and only its body tells
//! which. Copy `LlmError` and `complete`. The rest checks them against a pretend API.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use axum::{Json, Router, http::StatusCode, response::IntoResponse, routing::post};
use reqwest::Client;
use serde_json::{Value, json};
use staunch::{
    Classify, Error, Policy,
    http::{ReportRedirects, RequestError, RequireSuccess, headers::retry_after},
    testing::ClassCheck,
};
use tokio::net::TcpListener;

#[derive(Debug, thiserror::Error, Classify)]
enum LlmError {
    #[error("the account has no credit")]
    #[class(permanent)]
    NoCredit,
    #[error("too many requests")]
    #[class(throttled)]
    SlowDown(#[class(retry_after)] Option<Duration>),
    #[error("the request failed")]
    #[class(forward)]
    Request(#[from] RequestError),
}

async fn complete(http: &Client, api: SocketAddr, prompt: &str) -> Result<Value, LlmError> {
    let request = http.post(format!("http://{api}/v1/responses")).json(&json!({ "input": prompt }));
    let response = request.send().await.map_err(RequestError::from)?;
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        let hint = retry_after(response.headers());
        let body: Value = response.json().await.unwrap_or_default();
        let no_credit = body["error"]["code"] == "insufficient_quota";
        return Err(if no_credit { LlmError::NoCredit } else { LlmError::SlowDown(hint) });
    }
    Ok(response.require_success()?.json().await.map_err(RequestError::from)?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (api, http) =
        (pretend_api().await?, Client::builder().report_redirects().no_proxy().build()?);
    // A completion takes longer than the standard 10 s. It is billed, so it is not `idempotent()`.
    let minutes = |count: u64| Duration::from_secs(60 * count);
    let policy = Policy::builder("llm")
        .timeout(minutes(5))
        .attempt_timeout(minutes(2))
        .standard()
        .build()?;

    let answer = policy.call(|| complete(&http, api, "busy")).await?;
    println!("After waiting as it was told to: {}", answer["output_text"]);
    let unpaid = policy.call(|| complete(&http, api, "unpaid")).await;
    anyhow::ensure!(matches!(unpaid, Err(Error::Failed { error: LlmError::NoCredit, .. })));
    anyhow::ensure!(REQUESTS.load(SeqCst) == 3);
    println!("With no credit, it asked only once.");

    let check = ClassCheck::new(api)
        .run(|trial| complete(&http, trial.address, "hello"), || async { BILLED.load(SeqCst) });
    println!("The classes were true through {} faults.", check.await?);
    Ok(())
}

static REQUESTS: AtomicU64 = AtomicU64::new(0);
static BILLED: AtomicU64 = AtomicU64::new(0);

async fn pretend_api() -> anyhow::Result<SocketAddr> {
    async fn respond(Json(request): Json<Value>) -> impl IntoResponse {
        let code = match (request["input"].as_str(), REQUESTS.fetch_add(1, SeqCst)) {
            (Some("unpaid"), _) => "insufficient_quota",
            (Some("busy"), 0) => "rate_limit_exceeded",
            _ => {
                BILLED.fetch_add(1, SeqCst);
                return Ok(Json(json!({ "output_text": "Hello." })));
            }
        };
        let body = Json(json!({ "error": { "code": code } }));
        Err((StatusCode::TOO_MANY_REQUESTS, [("retry-after-ms", "200")], body))
    }
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (address, router) =
        (listener.local_addr()?, Router::new().route("/v1/responses", post(respond)));
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(address)
}
