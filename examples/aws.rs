//! The AWS SDK under a policy. Copy `class`, and turn the SDK's own retries off: they send a message
//! again after a lost reply. The rest checks `class` against a pretend SQS.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use aws_sdk_sqs::{
    Client, Config,
    config::{Credentials, Region, retry::RetryConfig},
    error::{ProvideErrorMetadata, SdkError},
};
use axum::{Json, Router, http::StatusCode, routing::post};
use serde_json::{Value, json};
use staunch::{ByError, Class, Policy, testing::ClassCheck};
use tokio::net::TcpListener;

/// It serves every AWS service, since all share `SdkError`.
fn class<E: ProvideErrorMetadata + std::error::Error + 'static>(error: &SdkError<E>) -> Class {
    // Most services throttle with a 400, so only the code tells.
    const THROTTLED: [&str; 5] =
        ["Throttl", "TooManyRequests", "SlowDown", "RequestLimitExceeded", "ThroughputExceeded"];
    let code = error.code().unwrap_or_default();
    match error {
        SdkError::ConstructionFailure(_) => Class::Permanent,
        // A connection that was refused, or one that broke after the request was sent.
        SdkError::DispatchFailure(_) => staunch::causes::failure(error).class,
        SdkError::ServiceError(_) if THROTTLED.iter().any(|word| code.contains(word)) => {
            Class::Throttled { retry_after: None }
        }
        SdkError::ServiceError(reply) if reply.raw().status().is_client_error() => Class::Permanent,
        _ => Class::Uncertain,
    }
}

fn client(address: SocketAddr, retries: RetryConfig) -> Client {
    let config = Config::builder().retry_config(retries).endpoint_url(format!("http://{address}"));
    let keys = Credentials::new("pretend", "pretend", None, None, "example");
    Client::from_conf(config.region(Region::new("eu-west-1")).credentials_provider(keys).build())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let address = pretend_sqs().await?;
    let (sqs, policy) = (client(address, RetryConfig::disabled()), Policy::standard("sqs"));
    let send =
        |sqs: &Client, queue| sqs.send_message().queue_url(queue).message_body("paid").send();

    policy.classify_err(class).call(|| send(&sqs, "throttled-once")).await?;
    println!("A throttled message was sent again.");
    let missing = policy.classify_err(class).call(|| send(&sqs, "missing")).await;
    anyhow::ensure!(missing.is_err_and(|error| error.class() == Class::Permanent));
    println!("One for a missing queue was not.");

    let check = |retries: RetryConfig| {
        let send = move |trial: staunch::testing::Trial| {
            send(&client(trial.address, retries.clone()), "orders")
        };
        let check = ClassCheck::new(address).classify(ByError(class));
        check.run(send, || async { QUEUED.load(SeqCst) })
    };
    println!("`class` was true through {} faults.", check(RetryConfig::disabled()).await?);
    let doubled =
        check(RetryConfig::standard().with_initial_backoff(std::time::Duration::ZERO)).await;
    println!("With the SDK's retries on: {}.", doubled.expect_err("the SDK sends again"));
    Ok(())
}

static QUEUED: AtomicU64 = AtomicU64::new(0);
static THROTTLES: AtomicU64 = AtomicU64::new(0);

async fn pretend_sqs() -> anyhow::Result<SocketAddr> {
    async fn send_message(body: String) -> (StatusCode, Json<Value>) {
        let refusal = |code| (StatusCode::BAD_REQUEST, Json(json!({ "__type": code })));
        if body.contains("missing") {
            return refusal("com.amazonaws.sqs#QueueDoesNotExist");
        } else if body.contains("throttled-once") && THROTTLES.fetch_add(1, SeqCst) == 0 {
            return refusal("com.amazonaws.sqs#RequestThrottled");
        }
        (StatusCode::OK, Json(json!({ "MessageId": QUEUED.fetch_add(1, SeqCst).to_string() })))
    }
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, Router::new().route("/", post(send_message))).into_future());
    Ok(address)
}
