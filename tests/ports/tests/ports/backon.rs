use std::{io, path::Path, time::Duration};

use eyre::eyre;
use reqwest::{Client, Method, Request, Response};
use staunch::{
    Backoff, ByCauses, ByReport, Class, Classify, Jitter, Policy, Retry,
    http::{ClientLayer, ReportRedirects},
};
use tonic::Status;
use tower::{Layer, ServiceExt};
use tracing::Instrument;

use crate::{Flaky, serve};

// paradigmxyz/reth, crates/cli/commands/src/p2p/mod.rs
async fn header(peer: &Flaky, retries: u32) -> eyre::Result<u32> {
    let retry = Retry::every(Duration::from_secs(1)).max_attempts(retries.max(1) + 1).here();
    let fetch = || peer.ask::<eyre::Report>();
    let header = retry.idempotent().classify(ByReport).log_error_text().call(fetch).await;
    header.map_err(|error| eyre!(error.boxed()))
}

// base/tips, crates/ingress-rpc/src/kafka_mempool_consumer.rs
async fn process_next(consumer: &Flaky) -> anyhow::Result<u32> {
    let backoff = Backoff::exponential(Duration::from_millis(100)).max(Duration::from_secs(5));
    let retry = Retry::new().max_attempts(6).backoff(backoff.jitter(Jitter::None)).here();
    let next = || consumer.ask::<anyhow::Error>();
    retry.log_error_text().call(next).anyhow().await
}

#[derive(Debug, Classify)]
enum JwtError {
    #[class(permanent)]
    BadSignature,
    #[class(uncertain)]
    Exchange(#[expect(dead_code)] String),
}

// base/base, crates/utilities/jwt/src/validator.rs
async fn validate_secret(engine: &Flaky) -> Result<u32, JwtError> {
    let own_error = |report: eyre::Report| {
        let signs = ["signature", "unauthorized", "forbidden", "401"];
        let mut texts = report.chain().map(|cause| cause.to_string().to_lowercase());
        let is_auth = texts.any(|text| signs.iter().any(|sign| text.contains(sign)));
        if is_auth { JwtError::BadSignature } else { JwtError::Exchange(report.to_string()) }
    };
    let backoff = Backoff::exponential(Duration::from_secs(1)).jitter(Jitter::None);
    let retry = Retry::new().max_attempts(4).backoff(backoff).here();
    let handshake = || async { engine.ask().await.map_err(own_error) };
    let secret = retry.idempotent().call(handshake).await;
    secret.map_err(|error| error.into_last().unwrap_or(JwtError::Exchange("not sent".into())))
}

#[derive(Debug, thiserror::Error)]
enum RemoteError {
    #[error("transport: {0}")]
    Transport(String),
    #[error("timed out")]
    Timeout,
    #[error("status {0}: {1}")]
    Http(u16, String),
    #[error("unauthorised")]
    Unauthorised,
}

struct Remote {
    http: Client,
    retry: ClientLayer,
}

// BloopAI/vibe-kanban, crates/services/src/services/remote_client.rs
impl Remote {
    fn new() -> anyhow::Result<Self> {
        let http = Client::builder().timeout(Duration::from_secs(30));
        let http = http.report_redirects().build()?;
        let backoff = Backoff::exponential(Duration::from_millis(500)).max(Duration::from_secs(2));
        let policy = Policy::builder("remote").retry(Retry::new().backoff(backoff)).build()?;
        Ok(Self { http, retry: ClientLayer::new(policy) })
    }

    async fn send(&self, request: Request) -> Result<Response, RemoteError> {
        let sent = self.retry.layer(self.http.clone()).oneshot(request).await;
        let response = sent.map_err(|error| match error.last() {
            Some(last) if last.is_timeout() => RemoteError::Timeout,
            _ => RemoteError::Transport(error.to_string()),
        })?;
        match response.status().as_u16() {
            200..300 => Ok(response),
            401 | 403 => Err(RemoteError::Unauthorised),
            status => Err(RemoteError::Http(status, response.text().await.unwrap_or_default())),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum ManifestError {
    #[error("the request failed")]
    Request(#[from] reqwest::Error),
    #[error("status {0}")]
    Status(u16),
}

async fn read_manifest(url: &str) -> Result<u32, ManifestError> {
    let response = reqwest::get(url).await?;
    match response.status().as_u16() {
        200 => Ok(response.json().await?),
        status => Err(ManifestError::Status(status)),
    }
}

// edgeandnode/amp, crates/bin/ampsync/src/manifest.rs
async fn manifest(url: &str, retries: u32) -> Result<u32, ManifestError> {
    let backoff = Backoff::exponential(Duration::from_secs(1)).max(Duration::from_secs(60));
    let retry = Retry::new().max_attempts(retries + 1).backoff(backoff.jitter(Jitter::None)).here();
    let fetch = || read_manifest(url);
    let manifest = retry.idempotent().classify(ByCauses).log_error_text().call(fetch).await;
    manifest.map_err(|error| error.into_last().expect("an attempt ended"))
}

// velas/velas-chain, replica-lib/src/triedb/client/proto/retried.rs
async fn block_range(server: &Flaky, address: &str) -> Result<u32, Status> {
    let backoff = Backoff::exponential(Duration::from_secs(1)).max(Duration::from_secs(60));
    let retry = Retry::new().max_attempts(9).backoff(backoff.jitter(Jitter::None)).here();
    let range = retry.idempotent().call_with(|attempt| {
        tracing::trace!(address, attempt = attempt.number(), "reading the block range");
        server.ask::<Status>()
    });
    range.await.map_err(|error| error.into_last().expect("an attempt ended"))
}

// astral-sh/uv, crates/uv-fs/src/lib.rs
async fn rename(from: &Path, to: &Path, mv: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let class = |error: &io::Error| match error.kind() {
        io::ErrorKind::PermissionDenied => Class::Transient,
        _ => Class::Permanent,
    };
    let backoff = Backoff::exponential(Duration::from_millis(10)).jitter(Jitter::None);
    let retry = Retry::new().max_attempts(11).backoff(backoff).here();
    let rename = || async { mv() };
    let renamed = retry.classify_err(class).log_error_text().call(rename);
    let renamed = renamed.instrument(tracing::warn_span!("rename", ?from, ?to)).await;
    renamed.map_err(|error| error.into_last().expect("an attempt ended"))
}

#[tokio::test(start_paused = true)]
async fn each_call_outlasts_one_failure() {
    assert_eq!(header(&Flaky::default(), 5).await.unwrap(), 2);
    assert_eq!(process_next(&Flaky::default()).await.unwrap(), 2);
    assert_eq!(validate_secret(&Flaky::default()).await.unwrap(), 2);
    assert_eq!(block_range(&Flaky::default(), "node").await.unwrap(), 2);

    let disk = Flaky::default();
    let locked = || disk.now().map(drop).map_err(|_| io::ErrorKind::PermissionDenied.into());
    rename("a".as_ref(), "b".as_ref(), locked).await.unwrap();
    assert_eq!(disk.calls(), 2);
}

#[tokio::test]
async fn each_request_outlasts_one_failure() {
    let request = Request::new(Method::GET, serve(500).await.parse().unwrap());
    assert_eq!(Remote::new().unwrap().send(request).await.unwrap().text().await.unwrap(), "2");
    assert_eq!(manifest(&serve(500).await, 3).await.unwrap(), 2);
}
