use std::{io, time::Duration};

use staunch::idempotency::{Error, Idempotency, Key, Outcome, RedisStore};
use testkit::RedisConfig;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn key(number: u64) -> Key {
    Key::once_per_id(number.to_string(), &250).unwrap()
}

pub async fn charge(calls: &Idempotency, number: u64) -> Result<Outcome<u64>, Error<io::Error>> {
    calls.run(&key(number), || async move { Ok(number) }).await
}

/// With a sync each second, a busy disk can hold up the server for longer than a call may take.
pub fn logged() -> RedisConfig {
    RedisConfig::new().set("appendonly", "yes").set("appendfsync", "no")
}

pub async fn charges(url: String) -> Idempotency {
    Idempotency::new("charge", RedisStore::connect(url).await.unwrap())
}

/// Leaves a key in doubt.
pub async fn fail(calls: &Idempotency, number: u64) {
    calls.run(&key(number), || async { Err::<u64, _>(()) }).await.unwrap_err();
}

/// The IDs of all the records in doubt, in order.
pub async fn doubts(calls: &Idempotency) -> Vec<u64> {
    let (mut ids, mut cursor) = (Vec::new(), None);
    loop {
        let page = calls.in_doubt(cursor.as_deref(), 50).await.unwrap();
        ids.extend(page.items.iter().map(|doubt| doubt.key().id().parse::<u64>().unwrap()));
        cursor = page.next;
        if cursor.is_none() {
            ids.sort();
            return ids;
        }
    }
}
