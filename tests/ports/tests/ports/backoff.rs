use std::{io, iter, time::Duration};

use anyhow::{Context, anyhow};
use reqwest::{Client, RequestBuilder};
use serde_json::Value;
use staunch::{Backoff, Class, Classify, Jitter, Retry, Rule};

use crate::{Flaky, serve};

#[derive(Debug, thiserror::Error)]
enum LlmError {
    #[error(transparent)]
    Http(#[from] reqwest::Error),
    #[error("status {0}: {1}")]
    Api(u16, Value),
    #[error("timed out")]
    TimedOut,
}

async fn send(request: RequestBuilder) -> Result<Vec<u8>, LlmError> {
    let response = request.send().await?;
    match response.status().as_u16() {
        200..300 => Ok(response.bytes().await?.into()),
        status => Err(LlmError::Api(status, response.json().await?)),
    }
}

// 64bit/async-openai, async-openai/src/client.rs
async fn execute(request: impl Fn() -> RequestBuilder) -> Result<Vec<u8>, LlmError> {
    let class = |error: &LlmError| match error {
        LlmError::Api(429, body) if body["type"] != "insufficient_quota" => {
            Class::Throttled { retry_after: None }
        }
        LlmError::Api(400..500, _) => Class::Permanent,
        _ => Class::Uncertain,
    };
    let backoff = Backoff::exponential(Duration::from_millis(500)).factor(1.5);
    let backoff = backoff.max(Duration::from_secs(60)).jitter(Jitter::Proportional);
    let retry = Retry::forever().on_throttled(Rule::new().backoff(backoff));
    let retry = retry.timeout(Duration::from_secs(900)).here();
    let attempt = || send(request());
    let bytes = retry.classify_err(class).log_error_text().call(attempt).await;
    bytes.map_err(|error| error.into_last().unwrap_or(LlmError::TimedOut))
}

#[derive(Debug, thiserror::Error)]
#[error("HTTP")]
struct Http(#[from] reqwest::Error);

#[derive(Debug, thiserror::Error, Classify)]
enum DownloadError {
    #[error("the request failed")]
    #[class(by_causes)]
    Send(#[source] Http),
    #[error("a bad status")]
    #[class(by_causes)]
    Status(#[source] Http),
    #[error("the body broke off")]
    #[class(uncertain)]
    Body(#[source] Http),
    #[error("no length")]
    #[class(broken)]
    NoLength,
    #[error("could not create the file")]
    #[class(permanent)]
    Create(#[source] io::Error),
    #[error("could not write the file")]
    #[class(broken)]
    Write(#[source] io::Error),
    #[error("timed out")]
    #[class(uncertain)]
    TimedOut,
}

async fn save(url: &str) -> Result<Vec<u8>, DownloadError> {
    let response = reqwest::get(url).await.map_err(|e| DownloadError::Send(Http(e)))?;
    let response = response.error_for_status().map_err(|e| DownloadError::Status(Http(e)))?;
    response.content_length().ok_or(DownloadError::NoLength)?;
    let mut file = io::Result::Ok(Vec::new()).map_err(DownloadError::Create)?;
    let body = response.bytes().await.map_err(|e| DownloadError::Body(Http(e)))?;
    io::Write::write_all(&mut file, &body).map_err(DownloadError::Write)?;
    Ok(file)
}

// dfinity/dfxvm, src/download.rs
async fn download(url: &str) -> Result<Vec<u8>, DownloadError> {
    let backoff = Backoff::exponential(Duration::from_millis(500)).factor(1.5);
    let backoff = backoff.max(Duration::from_secs(60)).jitter(Jitter::Proportional);
    let retry = Retry::forever().backoff(backoff).timeout(Duration::from_secs(900)).here();
    let file = retry.idempotent().log_error_text().call(|| save(url)).await;
    file.map_err(|error| error.into_last().unwrap_or(DownloadError::TimedOut))
}

// rathole-org/rathole, src/client.rs
async fn connect(transport: &Flaky, address: &str) -> anyhow::Result<u32> {
    let delays = iter::once(500).chain(iter::repeat(100)).map(Duration::from_millis);
    let backoff = Backoff::from_delays(delays).jitter(Jitter::Proportional);
    let retry = Retry::forever().backoff(backoff).timeout(Duration::from_secs(10)).here();
    let connect = || async { transport.ask::<io::Error>().await.context(address.to_owned()) };
    retry.idempotent().log_error_text().call(connect).anyhow().await
}

// chainwayxyz/citrea, crates/common/src/da.rs
async fn block<E: From<io::Error> + std::fmt::Display>(service: &Flaky) -> anyhow::Result<u32> {
    let backoff = Backoff::exponential(Duration::from_secs(1)).factor(1.5);
    let backoff = backoff.max(Duration::from_secs(60)).jitter(Jitter::Proportional);
    let retry = Retry::forever().backoff(backoff).timeout(Duration::from_secs(900)).here();
    let read = || async { service.ask::<E>().await.map_err(|e| anyhow!("no block: {e}")) };
    retry.idempotent().call(read).anyhow().await
}

#[tokio::test(start_paused = true)]
async fn each_call_outlasts_one_failure() {
    assert_eq!(connect(&Flaky::default(), "server").await.unwrap(), 2);
    assert_eq!(block::<io::Error>(&Flaky::default()).await.unwrap(), 2);
}

#[tokio::test]
async fn each_request_outlasts_one_failure() {
    let url = serve(429).await;
    assert_eq!(execute(|| Client::new().post(&url)).await.unwrap(), b"2");
    assert_eq!(download(&serve(500).await).await.unwrap(), b"2");
}
