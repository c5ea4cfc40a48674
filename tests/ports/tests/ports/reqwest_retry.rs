use std::{sync::LazyLock, time::Duration};

use reqwest::{Client, Method};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use staunch::{
    Backoff, BoxError, Policy, Retry,
    http::{ClientLayer, ReportRedirects},
};

use crate::serve;

// MinisculeGirraffe/tdl, src/api/mod.rs
async fn track(url: &str) -> anyhow::Result<u32> {
    static CLIENT: LazyLock<ClientWithMiddleware> = LazyLock::new(|| {
        let retry = Retry::new().max_attempts(6).backoff(Backoff::constant(Duration::from_secs(1)));
        let policy = Policy::builder("music").retry(retry).build().expect("valid settings");
        ClientBuilder::new(Client::new()).with(ClientLayer::new(policy)).build()
    });
    let response = CLIENT.get(url).bearer_auth("token").query(&[("country", "US")]).send().await?;
    Ok(response.json().await?)
}

// zero-one-group/gitlab-migrator, src/http.rs and src/gitlab.rs
fn shared_client() -> Result<ClientWithMiddleware, BoxError> {
    let retry = Retry::new().max_attempts(4).backoff(Backoff::exponential(Duration::from_secs(1)));
    let policy = Policy::builder("gitlab").retry(retry).build()?;
    let http = Client::builder().report_redirects().build()?;
    Ok(ClientBuilder::new(http).with(ClientLayer::new(policy)).build())
}

async fn projects(client: &ClientWithMiddleware, url: &str) -> Result<u32, BoxError> {
    let response = client.get(url).header("Private-Token", "token").send().await?;
    Ok(response.error_for_status()?.json().await?)
}

#[derive(Debug, thiserror::Error)]
enum ListError {
    #[error("could not send")]
    Send(#[from] reqwest_middleware::Error),
    #[error("could not receive")]
    Receive(#[from] reqwest::Error),
}

// DavidS/egads, src/fetcher.rs and src/list.rs
async fn directory(url: &str) -> Result<u32, ListError> {
    static CLIENT: LazyLock<ClientWithMiddleware> = LazyLock::new(|| {
        let backoff = Backoff::exponential(Duration::from_secs(1));
        let retry = Retry::new().max_attempts(4).backoff(backoff);
        let policy = Policy::builder("directory").retry(retry).build().expect("valid settings");
        ClientBuilder::new(Client::new()).with(ClientLayer::new(policy)).build()
    });
    let response = CLIENT.get(url).query(&[("preferred", true)]).send().await?;
    Ok(response.json().await?)
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct BooksError(String);

// meteroid-oss/meteroid, modules/meteroid/crates/pennylane-client/src/client.rs
fn books_client(retries: u32) -> Result<ClientWithMiddleware, BoxError> {
    let http = Client::builder().connect_timeout(Duration::from_secs(5));
    let http = http.timeout(Duration::from_secs(10)).report_redirects().build()?;
    let backoff = Backoff::exponential(Duration::from_secs(1)).max(Duration::from_secs(1800));
    let retry = Retry::new().max_attempts(retries + 1).backoff(backoff);
    let policy = Policy::builder("books").retry(retry).build()?;
    Ok(ClientBuilder::new(http).with(ClientLayer::new(policy)).build())
}

async fn books(http: &ClientWithMiddleware, method: Method, url: &str) -> Result<u32, BooksError> {
    let request = http.request(method, url).bearer_auth("token").json(&1);
    let response = request.send().await.map_err(|error| BooksError(error.to_string()))?;
    response.json().await.map_err(|error| BooksError(error.to_string()))
}

#[tokio::test]
async fn each_request_outlasts_one_failure() {
    assert_eq!(track(&serve(500).await).await.unwrap(), 2);
    assert_eq!(projects(&shared_client().unwrap(), &serve(500).await).await.unwrap(), 2);
    assert_eq!(directory(&serve(500).await).await.unwrap(), 2);
    assert_eq!(books(&books_client(3).unwrap(), Method::POST, &serve(429).await).await.unwrap(), 2);
}
