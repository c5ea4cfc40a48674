//! What several examples need.

use std::sync::Arc;

use staunch::{
    idempotency::{MemoryStore, RedisConnectError, RedisStore, Store},
    redis::Redis,
};

/// The Redis at `REDIS_URL` if that is set, and otherwise memory.
pub async fn store() -> anyhow::Result<Arc<dyn Store>> {
    let Ok(url) = std::env::var("REDIS_URL") else { return Ok(Arc::new(MemoryStore::new())) };
    let redis = Redis::connect(&url).await?;
    println!("Keeping the records in Redis.");
    match RedisStore::new(redis.clone()).await {
        Err(why @ RedisConnectError::Forgetful { .. }) => {
            println!("It is not durable, which will do for a demo but not for money:\n  {why}");
            Ok(Arc::new(RedisStore::allow_forgetful(redis)))
        }
        store => Ok(Arc::new(store?)),
    }
}
