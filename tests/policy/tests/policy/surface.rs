//! The public call shapes, inside `tokio::spawn`, where futures that are not `Send` would fail.

use std::time::Duration;

use staunch::{
    Backoff, Breaker, CancellationToken, Class, Classify, Deadline, Error, Jitter, Policy,
    PolicyLayer, Retry, Stop,
    idempotency::{self, Idempotency, Key, MemoryStore},
};
use tower::{ServiceBuilder, ServiceExt};

#[derive(Debug)]
enum PayError {
    Declined,
}

impl std::fmt::Display for PayError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("declined")
    }
}

impl std::error::Error for PayError {}

impl Classify for PayError {
    fn class(&self) -> Class {
        Class::Permanent
    }
}

struct Gateway;

impl Gateway {
    async fn charge(&self, order: &str) -> Result<String, PayError> {
        tokio::task::yield_now().await;
        if order.is_empty() { Err(PayError::Declined) } else { Ok(format!("paid {order}")) }
    }
}

async fn foreign() -> anyhow::Result<()> {
    anyhow::bail!("no route")
}

async fn policy_shapes() -> anyhow::Result<()> {
    let (gateway, order) = (Gateway, String::from("17"));
    let backoff = Backoff::exponential(Duration::from_millis(50)).max(Duration::from_secs(1));
    let payments = Policy::builder("payments")
        .timeout(Duration::from_secs(2))
        .attempt_timeout(Duration::from_millis(500))
        .retry(Retry::new().max_attempts(5).backoff(backoff.jitter(Jitter::Full)))
        .breaker(Breaker::new())
        .build()?;

    assert_eq!(payments.call(|| gateway.charge(&order)).await?, "paid 17");
    payments.idempotent().call(|| gateway.charge(&order)).await?;
    payments.call(|| async { gateway.charge(&order).await }).fallback_value(String::new()).await?;
    let unknown = payments.classify_err(|_: &anyhow::Error| Class::Uncertain).call(foreign).await;
    let report = anyhow::Error::from(unknown.map_err(Error::boxed).unwrap_err());
    assert!(report.to_string().ends_with("(the call may have taken effect); last error: no route"));

    match payments.call(|| gateway.charge("")).await {
        Err(Error::Failed { error: PayError::Declined, .. }) => {}
        Err(Error::Stopped { reason: Stop::CircuitOpen { retry_after, .. }, last, .. }) => {
            panic!("{retry_after:?} {last:?}")
        }
        other => panic!("{other:?}"),
    }

    let deadline = Deadline::after(Duration::from_secs(1)).with_token(CancellationToken::new());
    deadline.scope(payments.call(|| gateway.charge(&order))).await?;

    let inner = tower::service_fn(|order: String| async move { Gateway.charge(&order).await });
    let service = ServiceBuilder::new().layer(PolicyLayer::new(payments.clone())).service(inner);
    service.oneshot(order).await?;
    Ok(())
}

async fn idempotency_shapes() -> anyhow::Result<()> {
    let (gateway, payments, request) = (Gateway, Policy::standard("payments"), String::from("17"));
    let charges = Idempotency::new("charge", MemoryStore::new())
        .window(Duration::from_secs(24 * 3600))
        .lease(Duration::from_secs(30));

    let key = Key::once_per_id("order-17", &request)?;
    assert!(!charges.run(&key, || gateway.charge(&request)).await?.replayed);
    let guarded = || payments.call(|| gateway.charge(&request));
    let outcome = charges.all_or_nothing().run(&key, guarded).await?;
    assert_eq!((&*outcome.value, outcome.replayed), ("paid 17", true));

    let other = Key::once_per_id("order-17", &"18")?;
    let mismatch = charges.run(&other, || gateway.charge("18")).await;
    assert!(matches!(mismatch, Err(idempotency::Error::Mismatch)));
    let key = Key::once_per_request("order-17", &"18")?.scope("account-9");
    assert!(!charges.run(&key, || gateway.charge("18")).await?.replayed);
    Ok(())
}

/// Borrowed and boxed types, whose lifetimes the compiler is apt to lose track of.
async fn shapes_with_lifetimes() {
    let (policy, name) = (Policy::standard("test"), String::from("ada"));
    let text = || async { Err::<&str, &'static str>("no") };
    let boxed = || async { Ok::<&str, staunch::BoxError>(&name) };
    let by_text = policy.classify_err(|_: &&str| Class::Permanent);
    assert_eq!(by_text.call(text).fallback_value(&name).await.unwrap_err().last(), Some(&"no"));
    let by_box = policy.idempotent().classify_err(|_: &staunch::BoxError| Class::Uncertain);
    assert_eq!(policy.call(|| by_box.call(boxed)).await.unwrap(), "ada");
    assert_eq!(by_box.log_error_text().call_with(|_| boxed()).await.unwrap(), "ada");
    assert!(by_box.attempts().run(boxed()).await.is_break());
    let whole = policy.classify(|result: &Result<&str, &str>| result.err().map(|_| Class::Broken));
    assert_eq!(whole.call(text).await.unwrap_err().class(), Class::Broken);
    let guarded = || policy.circuit().classify_err(|_: &&str| Class::Permanent).call(text);
    let nested = policy.limiter().call(|| policy.call(guarded)).await;
    assert_eq!(nested.unwrap_err().class(), Class::Permanent);
}

async fn other_shapes() -> Result<(), staunch::BoxError> {
    use futures_util::{TryStreamExt, stream};
    let (policy, name) = (Policy::standard("test"), String::from("ada"));
    let boxed = || async { Ok::<&str, staunch::BoxError>(&name) };
    staunch::retry().call(boxed).await.map_err(Error::boxed)?;
    Retry::new().here().call(|| async { anyhow::Ok(&name) }).anyhow().await?;
    let ready = || async { boxed().await.map(Some) };
    policy.poll(Duration::from_secs(1)).call(ready).await.map_err(Error::boxed)?;
    let open = |_| async { boxed().await.map(|_| stream::iter([Ok(1)])) };
    policy.stream().resume(open).try_collect::<Vec<_>>().await.map_err(Error::boxed)?;
    let token = staunch::Refresh::new(|| async { anyhow::Ok(1) });
    policy
        .refreshing(&token)
        .call(|_| async { boxed().await.map(drop) })
        .await
        .map_err(Error::boxed)?;
    assert_eq!(policy.batch([1], |_| async { Ok(vec![boxed().await]) }).await.len(), 1);
    Ok(())
}

#[tokio::test]
async fn the_documented_call_shapes_work_inside_spawn() {
    tokio::spawn(policy_shapes()).await.unwrap().unwrap();
    tokio::spawn(other_shapes()).await.unwrap().unwrap();
    tokio::spawn(shapes_with_lifetimes()).await.unwrap();
    tokio::spawn(idempotency_shapes()).await.unwrap().unwrap();
}
