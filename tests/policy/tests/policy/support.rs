//! A scripted backend, and short names for what most tests need.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use staunch::{Backoff, Class, Jitter, Policy, Retry};
use tokio::time::{Instant, sleep};

pub const NEVER: Duration = Duration::from_secs(1_000_000);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn hinted(wait: Duration) -> Class {
    Class::Throttled { retry_after: Some(wait) }
}

/// Retry with exactly this delay between attempts.
pub fn every(delay: Duration) -> Retry {
    Retry::new().backoff(Backoff::constant(delay).jitter(Jitter::None))
}

pub fn retrying(retry: Retry) -> Policy {
    Policy::builder("test").retry(retry).build().unwrap()
}

pub type Reply = Result<u32, Class>;

/// Gives its replies in order, each after its delay, and repeats the last.
#[derive(Clone)]
pub struct Backend {
    script: Arc<Vec<(Duration, Reply)>>,
    born: Instant,
    calls: Arc<Mutex<Vec<u128>>>,
}

impl Backend {
    pub fn new(script: impl Into<Vec<(Duration, Reply)>>) -> Self {
        Self { script: Arc::new(script.into()), born: Instant::now(), calls: Arc::default() }
    }

    pub fn instant(replies: impl IntoIterator<Item = Reply>) -> Self {
        Self::new(replies.into_iter().map(|reply| (Duration::ZERO, reply)).collect::<Vec<_>>())
    }

    pub fn failing(class: Class) -> Self {
        Self::instant([Err(class)])
    }

    pub fn hanging() -> Self {
        Self::new([(NEVER, Ok(0))])
    }

    pub fn call(&self) -> impl Future<Output = Reply> + Send + use<> {
        let mut calls = self.calls.lock().unwrap();
        let (delay, reply) = self.script[calls.len().min(self.script.len() - 1)];
        calls.push(self.age());
        async move {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            reply
        }
    }

    /// When each call arrived, in milliseconds.
    pub fn calls(&self) -> Vec<u128> {
        self.calls.lock().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.calls.lock().unwrap().len()
    }

    /// Milliseconds since it was made.
    pub fn age(&self) -> u128 {
        self.born.elapsed().as_millis()
    }
}

/// Spawns `rate` evenly spaced calls a second for `length`, and gives their outputs in order.
pub async fn traffic<F>(rate: u64, length: Duration, mut call: impl FnMut() -> F) -> Vec<F::Output>
where
    F: Future<Output: Send + 'static> + Send + 'static,
{
    let (start, mut tasks) = (Instant::now(), Vec::new());
    for number in 0..rate * length.as_millis() as u64 / 1000 {
        let due = start + ms(number * 1000 / rate);
        if due > Instant::now() {
            tokio::time::sleep_until(due).await;
        }
        tasks.push(tokio::spawn(call()));
    }
    tokio::time::sleep_until(start + length).await;
    let mut outputs = Vec::new();
    for task in tasks {
        outputs.push(task.await.unwrap());
    }
    outputs
}
