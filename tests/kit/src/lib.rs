//! Real servers and faulty networks on loopback.
//!
//! Each server gets its own ports and directory, and is gone when its value is dropped or this
//! process dies. Anything that goes wrong here, a missing program included, is a panic that says
//! why.

mod cluster;
mod mysql;
mod port;
mod postgres;
mod process;
mod proxy;
mod redis_server;
mod sentinel;
pub mod worker;

use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use mysql::{Flavor, MySql, MySqlDatabase};
pub use postgres::{PgBouncer, Postgres};
pub use proxy::Proxy;
pub use redis_server::{RedisConfig, RedisServer, valkey_is_left_out};
pub use sentinel::Sentinel;
pub use worker::Worker;

/// Long enough for a busy machine; a passing test never waits for it.
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` holds. Panics after a minute, naming `what` was awaited.
pub async fn wait_until<F: Future<Output = bool>>(what: &str, mut condition: impl FnMut() -> F) {
    wait_for(what, || {
        let holds = condition();
        async { holds.await.then_some(()) }
    })
    .await
}

/// Polls until `probe` gives a value. Panics after a minute, naming `what` was awaited.
pub async fn wait_for<T, F>(what: &str, mut probe: impl FnMut() -> F) -> T
where
    F: Future<Output = Option<T>>,
{
    let started = Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
