use std::time::Duration;

use anyhow::Context;
use reqwest::Client;
use staunch::{
    Backoff, BoxError, ByCauses, CancellationToken, Classify, Deadline, Retry,
    http::ReportRedirects,
};

use crate::{Flaky, serve};

#[derive(Debug, thiserror::Error)]
enum SendError {
    #[error("refused: {0}")]
    Unsuccessful(String),
    #[error("the request failed")]
    Request(#[from] reqwest::Error),
}

async fn post(http: &Client, url: &str) -> Result<(), SendError> {
    let response = http.post(url).body("sealed").send().await?;
    match response.status().is_success() {
        true => Ok(()),
        false => Err(SendError::Unsuccessful(response.text().await?)),
    }
}

// near/mpc-recovery, node/src/http_client.rs
async fn send_encrypted(http: &Client, url: impl Fn() -> String) -> Result<(), SendError> {
    let backoff = Backoff::exponential(Duration::from_millis(10)).factor(10.0);
    let retry = Retry::new().max_attempts(4).backoff(backoff).here();
    let send = || async { post(http, &url()).await };
    retry.classify(ByCauses).call(send).await.map_err(|e| e.into_last().expect("an attempt ended"))
}

async fn finished(node: &Flaky) -> eyre::Result<Option<u32>> {
    Ok(Some(node.now()?).filter(|call| *call > 2))
}

// build-trust/ockam, implementations/rust/ockam/ockam_command/src/operation/util.rs
async fn completion(node: &Flaky) -> eyre::Result<u32> {
    let look = || async { finished(node).await.map_err(BoxError::from) };
    let (limit, pause) = (Duration::from_secs(600), Duration::from_secs(5));
    let done = staunch::retry().idempotent().poll(limit).every(pause).call(look).await;
    done.map_err(|error| eyre::eyre!(error.boxed()))
}

// matter-labs/era-consensus, node/tools/src/k8s.rs
async fn seed_nodes(cluster: &Flaky) -> anyhow::Result<u32> {
    let retry = Retry::every(Duration::from_secs(1)).max_attempts(16).here();
    retry.idempotent().call(|| cluster.ask::<anyhow::Error>()).anyhow().await
}

#[derive(Debug, thiserror::Error, Classify)]
enum FetchError {
    #[error("{0}")]
    #[class(permanent)]
    Permanent(String),
    #[error("{0}")]
    #[class(uncertain)]
    Temporary(String),
}

async fn get(url: &str) -> Result<Vec<u8>, FetchError> {
    let temporary = |error: reqwest::Error| FetchError::Temporary(error.to_string());
    let response = reqwest::get(url).await.map_err(temporary)?;
    match response.status().as_u16() {
        200 => Ok(response.bytes().await.map_err(temporary)?.into()),
        404 => Err(FetchError::Permanent(format!("{url}: not found"))),
        status => Err(FetchError::Temporary(format!("{url}: status {status}"))),
    }
}

// utooland/utoo, crates/pm/src/util/downloader.rs
async fn tarball(url: &str) -> anyhow::Result<Vec<u8>> {
    let delays = [100, 200, 1000, 1000, 1000, 1000, 20_000, 20_000, 20_000, 20_000];
    let backoff = Backoff::from_delays(delays.map(Duration::from_millis));
    let retry = Retry::new().max_attempts(11).backoff(backoff).here();
    let bytes = retry.idempotent().log_error_text().call_with(|attempt| async move {
        let bytes = get(url).await?;
        if attempt.number() > 1 {
            tracing::info!(url, attempt = attempt.number(), "recovered");
        }
        Ok::<_, FetchError>(bytes)
    });
    bytes.anyhow().await.context("downloading the tarball")
}

#[derive(Debug, Classify)]
#[expect(dead_code, reason = "the stand-in fails in one way only")]
enum CrawlError {
    #[class(transient)]
    NothingYet,
    #[class(uncertain)]
    Rpc,
    #[class(uncertain)]
    Database,
    #[class(broken)]
    Join,
}

// anoma/namada-indexer, shared/src/crawler.rs
async fn crawl<F: Future<Output = Result<u32, CrawlError>>>(
    step: impl Fn() -> F,
    ctrl_c: CancellationToken,
) {
    let retry = Retry::forever().backoff(Backoff::constant(Duration::from_secs(5))).here();
    let _ = Deadline::never().with_token(ctrl_c).scope(retry.idempotent().call(step)).await;
}

#[tokio::test(start_paused = true)]
async fn each_call_outlasts_one_failure() {
    assert_eq!(completion(&Flaky::default()).await.unwrap(), 3);
    assert_eq!(seed_nodes(&Flaky::default()).await.unwrap(), 2);

    let chain = Flaky::default();
    crawl(|| async { chain.now().map_err(|_| CrawlError::Rpc) }, CancellationToken::new()).await;
    assert_eq!(chain.calls(), 2);
}

#[tokio::test]
async fn each_request_outlasts_one_failure() {
    assert_eq!(tarball(&serve(500).await).await.unwrap(), b"2");

    // A port that is bound, but not listening, refuses the first attempt.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (down, up) = (format!("http://{}", closed.local_addr().unwrap()), serve(200).await);
    let (peer, http) = (Flaky::default(), Client::builder().report_redirects().build().unwrap());
    send_encrypted(&http, || peer.now().map_or(&down, |_| &up).clone()).await.unwrap();
    assert_eq!(peer.calls(), 2);
}
