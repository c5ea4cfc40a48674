//! What several examples need.

use std::sync::Arc;

use staunch::{
    idempotency::{MemoryStore, RedisConnectError, RedisStore, Store},
    redis::Redis,
};

/// The Redis at `REDIS_URL` if that is set, and otherwise memory.
#[allow(dead_code, reason = "each example uses only a part of this module")]
pub async fn store() -> anyhow::Result<Arc<dyn Store>> {
    Ok(match redis_store().await? {
        Some(store) => Arc::new(store),
        None => Arc::new(MemoryStore::new()),
    })
}

/// The Redis at `REDIS_URL`, if that is set.
pub async fn redis_store() -> anyhow::Result<Option<RedisStore>> {
    let Ok(url) = std::env::var("REDIS_URL") else { return Ok(None) };
    let redis = Redis::connect(&url).await?;
    println!("Keeping the records in Redis.");
    match RedisStore::new(redis.clone()).await {
        Err(why @ RedisConnectError::Forgetful { .. }) => {
            println!("It is not durable, which will do for a demo but not for money:\n  {why}");
            Ok(Some(RedisStore::allow_forgetful(redis)))
        }
        store => Ok(Some(store?)),
    }
}

/// The exporter keeps every time that it is given until this, or a scrape, sums them up.
#[cfg(feature = "full")]
#[allow(dead_code, reason = "each example uses only a part of this module")]
pub async fn keep_up(prometheus: metrics_exporter_prometheus::PrometheusHandle) {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        prometheus.run_upkeep();
    }
}
