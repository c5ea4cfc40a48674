//! One order per store per day, though two clerks submit it at the same moment.
//!
//! `cargo run --example daily_order --features full`. With `REDIS_URL` set, the lock is on that Redis.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use anyhow::ensure;
use staunch::{lock::Locks, redis::Redis};
use tokio::time::sleep;

const DAY: &str = "Monday";
const QUERY_TIME: Duration = Duration::from_millis(50);

/// Stands in for a database.
#[derive(Default)]
struct Orders {
    placed: Mutex<Vec<(u32, &'static str)>>,
    /// For each store, the highest fence seen.
    fences: Mutex<HashMap<u32, u64>>,
}

impl Orders {
    /// Refuses a fence below one that it has seen, so a holder that was paused past its lease can
    /// do no harm.
    fn check(
        &self,
        store: u32,
        fence: u64,
    ) -> anyhow::Result<std::sync::MutexGuard<'_, HashMap<u32, u64>>> {
        let mut fences = self.fences.lock().unwrap();
        let highest = fences.entry(store).or_default();
        ensure!(fence >= *highest, "the lock has passed to a later holder");
        *highest = fence;
        Ok(fences)
    }

    /// Looks, then inserts: two steps, between which another clerk can slip.
    async fn submit(&self, clerk: &str, store: u32, fence: u64) -> anyhow::Result<()> {
        drop(self.check(store, fence)?);
        let is_first = self.count(store) == 0;
        sleep(QUERY_TIME).await;
        if is_first {
            let _same_transaction = self.check(store, fence)?;
            self.placed.lock().unwrap().push((store, DAY));
            println!("  {clerk} placed the order");
        } else {
            println!("  {clerk} found it placed already");
        }
        Ok(())
    }

    fn count(&self, store: u32) -> usize {
        self.placed.lock().unwrap().iter().filter(|order| **order == (store, DAY)).count()
    }
}

async fn submit_locked(
    locks: &Locks,
    orders: &Orders,
    clerk: &str,
    store: u32,
) -> anyhow::Result<()> {
    let name = format!("daily-order:{store}");
    locks.run(&name, Duration::from_secs(3), |fence| orders.submit(clerk, store, fence)).await?
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let locks = match std::env::var("REDIS_URL") {
        Ok(url) => Locks::new(Redis::connect(url).await?),
        Err(_) => Locks::in_process(),
    };
    let orders = Orders::default();

    println!("Store 41, with no lock:");
    tokio::try_join!(
        orders.submit("The first clerk", 41, 0),
        orders.submit("The second clerk", 41, 0)
    )?;
    println!("Store 42, with the lock:");
    tokio::try_join!(
        submit_locked(&locks, &orders, "The first clerk", 42),
        submit_locked(&locks, &orders, "The second clerk", 42),
    )?;

    println!(
        "Orders for {DAY}: store 41 has {}, store 42 has {}",
        orders.count(41),
        orders.count(42)
    );
    ensure!(orders.count(42) == 1, "the lock let a second order through");
    Ok(())
}
