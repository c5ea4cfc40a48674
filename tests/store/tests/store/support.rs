use std::{io, time::Duration};

use staunch::idempotency::{Error, Idempotency, Key, Outcome};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn key(number: u64) -> Key {
    Key::once_per_id(number.to_string(), &250).unwrap()
}

pub async fn charge(calls: &Idempotency, number: u64) -> Result<Outcome<u64>, Error<io::Error>> {
    calls.run(&key(number), || async move { Ok(number) }).await
}
