//! The lock, in process and on real servers.

mod contract;
mod faults;
mod proof;

use std::time::Duration;

use staunch_lock::Locks;
use staunch_redis::Redis;

const LONG: Duration = Duration::from_secs(50);

async fn connect(url: String) -> Locks {
    Locks::new(Redis::builder().timeout(LONG).connect_timeout(LONG).connect(url).await.unwrap())
}
