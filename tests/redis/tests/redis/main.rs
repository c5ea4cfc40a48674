//! The Redis handle on real servers.

mod faults;
mod keys;
mod steps;
mod topologies;

use futures_util::future::join_all;
use staunch_redis::{Error, Redis, Script};

/// Stores a value unless the key has one, and answers with the key's value.
static KEEP_FIRST: Script = Script::new(
    1,
    "return function(key, value)
        if value == 'raise' then error('asked to') end
        local first = redis.call('GET', key)
        if not first then redis.call('SET', key, value) end
        return first or value
    end",
);

async fn keep_first(redis: &Redis, key: &str, value: &str) -> Result<String, Error> {
    redis.step(&KEEP_FIRST).arg(key).arg(value).run().await
}

/// Runs many steps at once, and checks that each gets its own reply.
async fn exercise(redis: &Redis, prefix: &str) {
    join_all((0..200).map(|n| async move {
        let value = format!("value {n}");
        assert_eq!(keep_first(redis, &format!("{prefix}{n}"), &value).await.unwrap(), value);
    }))
    .await;
}

/// A handle that a busy machine does not time out.
fn patient() -> staunch_redis::Builder {
    let long = std::time::Duration::from_secs(20);
    Redis::builder().timeout(long).connect_timeout(long)
}
