//! Processes count in Postgres by reading and writing back, under the lock and its fence.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use sqlx::{Connection, PgConnection};
use staunch_lock::{Error, Locks};
use testkit::{Postgres, RedisServer, Worker, worker};

use crate::{LONG, connect};

const TEST: &str = "proof::no_guarded_increment_is_lost_while_holders_are_killed_and_paused";
const INCREMENTS: i64 = 10_000;
const FAULTS: usize = 20;
const LEASE: Duration = Duration::from_millis(300);

/// Each write also counts itself atomically in `writes`, which `value` must match.
const WRITE: &str = "UPDATE counter SET value = $1, writes = writes + 1 WHERE fence = $2";
const ENTER: &str = "UPDATE counter SET fence = $1 WHERE fence <= $1 RETURNING value";

async fn count(locks: Locks, mut database: PgConnection, seed: u64) {
    let mut dice = StdRng::seed_from_u64(seed);
    loop {
        let guard = match locks.acquire("counter", LONG).await {
            Err(Error::Busy) => continue,
            guard => guard.unwrap(),
        };
        let fence = guard.fence() as i64;
        let value = sqlx::query_scalar::<_, i64>(ENTER).bind(fence).fetch_optional(&mut database);
        if let Some(value) = value.await.unwrap() {
            if value >= INCREMENTS {
                return;
            }
            // Stands still at the worst moment, until the test has done its worst.
            let exposed = dice.random_ratio(FAULTS as u32 * 2, INCREMENTS as u32);
            if exposed {
                worker::say("exposed");
                worker::listen().await;
            }
            let write = sqlx::query(WRITE).bind(value + 1).bind(fence);
            if write.execute(&mut database).await.unwrap().rows_affected() == 0 {
                worker::say("refused");
            }
        }
        let _ = guard.release().await;
    }
}

async fn read(database: &mut PgConnection) -> (i64, i64) {
    sqlx::query_as("SELECT value, writes FROM counter").fetch_one(database).await.unwrap()
}

#[tokio::test]
async fn no_guarded_increment_is_lost_while_holders_are_killed_and_paused() {
    if let Some(orders) = worker::orders() {
        let [redis, postgres, seed] = orders.split(' ').collect::<Vec<_>>()[..] else { panic!() };
        let locks = connect(redis.into()).await.lease(LEASE);
        return count(locks, PgConnection::connect(postgres).await.unwrap(), seed.parse().unwrap())
            .await;
    }
    let (redis, postgres) = tokio::join!(RedisServer::start(), Postgres::start());
    let mut database = PgConnection::connect(&postgres.url()).await.unwrap();
    let table =
        "CREATE TABLE counter AS SELECT 0::int8 AS value, 0::int8 AS writes, 0::int8 AS fence";
    sqlx::query(table).execute(&mut database).await.unwrap();
    let mut seed = 0;
    let mut spawn = || {
        seed += 1;
        Worker::spawn(TEST, format!("{} {} {seed}", redis.url(), postgres.url()))
    };
    let mut workers = [(); 4].map(|()| spawn());

    let mut dice = StdRng::seed_from_u64(7);
    let (mut killed, mut paused, mut refused) = (0, 0, 0);
    while !workers.iter_mut().all(Worker::has_exited) {
        for worker in &mut workers {
            for line in worker.heard() {
                let (before, _) = read(&mut database).await;
                if line == "refused" {
                    refused += 1;
                } else if killed + paused == FAULTS || before > INCREMENTS - 500 {
                    worker.tell("go on");
                } else if dice.random() {
                    *worker = spawn();
                    killed += 1;
                } else {
                    worker.pause();
                    // The length of the fault: the lease runs out and another holder moves on.
                    tokio::time::sleep(LEASE * 2).await;
                    worker.resume();
                    worker.tell("go on");
                    paused += 1;
                }
            }
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    for worker in workers {
        worker.finish().await;
    }
    assert_eq!(read(&mut database).await, (INCREMENTS, INCREMENTS));
    // Each refusal is a write of a stale value that only the fence stopped.
    assert!(killed > 0 && refused > 0, "{killed} killed, {paused} paused, {refused} refused");
}
