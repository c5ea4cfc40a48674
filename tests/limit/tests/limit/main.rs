//! Costs, strict limits, and the limits that processes share.

mod fleet;
mod local;
mod outages;
mod shared;

use std::time::Duration;

use staunch::{Limiter, redis::Redis};

const SECOND: Duration = Duration::from_secs(1);
/// A window that no test outlasts.
const HOUR: Duration = Duration::from_secs(3600);

/// Each handle stands for one process.
async fn connect(url: String) -> Redis {
    Redis::connect(url).await.unwrap()
}

/// How many of `calls` pass, one after another.
async fn passed(limiter: &Limiter, calls: u32) -> u32 {
    let mut passed = 0;
    for _ in 0..calls {
        passed += u32::from(limiter.acquire().await.is_ok());
    }
    passed
}

/// The highest total cost in any span of `length`. The calls are in order of time.
fn busiest(calls: &[(Duration, u32)], length: Duration) -> u32 {
    let from = |first: usize| {
        let inside = calls[first..].iter().take_while(|(at, _)| *at < calls[first].0 + length);
        inside.map(|(_, cost)| cost).sum()
    };
    (0..calls.len()).map(from).max().unwrap_or(0)
}
