//! Processes read and write versioned rows through the cache while they are paused and Redis
//! fails. Afterwards every read is held against every invalidation.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch_cache::Cache;
use staunch_redis::{Redis, driver::cmd, key};
use testkit::{Proxy, RedisConfig, RedisServer, Worker, worker};
use tokio::time::sleep;

use crate::{HOUR, connect};

const TEST: &str = "proof::no_read_is_staler_than_the_bound";
const PROCESSES: usize = 3;
const ROWS: u64 = 16;
const LOCAL_TTL: Duration = Duration::from_millis(100);

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros()
}

struct Process {
    cache: Cache<u64>,
    redis: Redis,
    database: Redis,
    void_leases: bool,
    stop: AtomicBool,
}

impl Process {
    async fn keep_reading(&self, mut dice: StdRng) {
        while !self.stop.load(SeqCst) {
            let (row, dawdle) =
                (dice.random_range(0..ROWS).to_string(), millis(dice.random_range(0..60)));
            let load = || async {
                let version: Option<u64> = self.database.command(cmd("GET").arg(&row)).await?;
                sleep(dawdle).await;
                anyhow::Ok(version)
            };
            let began = now();
            let version = self.cache.get_or_load(&row, load).await.unwrap().unwrap_or(0);
            worker::say(format!("read {row} {version} {began}"));
            sleep(millis(2)).await;
        }
    }

    /// Writes in pairs, so that the second tends to overtake the load that the first causes.
    async fn keep_writing(&self, mut dice: StdRng) {
        while !self.stop.load(SeqCst) {
            let row = dice.random_range(0..ROWS).to_string();
            for _ in 0..2 {
                let version: u64 = self.database.command(cmd("INCR").arg(&row)).await.unwrap();
                if self.void_leases {
                    let landed = self.cache.invalidate(&row).await.is_ok();
                    worker::say(format!("returned {row} {version} {}", now()));
                    if !landed {
                        self.cache.flush().await;
                    }
                } else {
                    let delete = cmd("DEL").arg(key("cache", &["test", &row], &[])).take();
                    while self.redis.command::<()>(&delete).await.is_err() {
                        sleep(millis(20)).await;
                    }
                }
                worker::say(format!("landed {row} {version} {}", now()));
                sleep(millis(dice.random_range(10..70))).await;
            }
        }
    }
}

async fn work(orders: &str) {
    let [redis, database, seed, void_leases] = orders.split(' ').collect::<Vec<_>>()[..] else {
        panic!()
    };
    let redis = Redis::connect(redis).await.unwrap();
    let cache =
        Cache::builder("test", HOUR).redis(redis.clone()).local_ttl(LOCAL_TTL).lease(millis(500));
    let process = Process {
        cache: cache.build().await.unwrap(),
        database: connect(database.into()).await,
        void_leases: void_leases == "true",
        stop: AtomicBool::new(false),
        redis,
    };
    let dice = |task: u64| StdRng::seed_from_u64(seed.parse::<u64>().unwrap() * 100 + task);
    worker::say("ready");
    let readers = join_all((1..5).map(|task| process.keep_reading(dice(task))));
    tokio::join!(readers, process.keep_writing(dice(0)), async {
        worker::listen().await;
        process.stop.store(true, SeqCst);
    });
}

/// Runs the race, and counts its reads, its writes, and the reads that broke a bound.
async fn race(void_leases: bool) -> (usize, usize, usize) {
    // Unlike `everysec`, this never puts off a write, so killing the server loses nothing.
    let durable = RedisConfig::new().set("appendonly", "yes").set("appendfsync", "no").start();
    let (mut server, database) = tokio::join!(durable, RedisServer::start());
    let proxies = join_all((0..PROCESSES).map(|n| Proxy::start(server.port(), n as u64))).await;
    let mut workers = Vec::new();
    for (seed, proxy) in proxies.iter().enumerate() {
        let orders =
            format!("{} {} {seed} {void_leases}", server.url_via(proxy.port()), database.url());
        workers.push(Worker::spawn(TEST, orders));
        assert_eq!(workers[seed].hear().await.unwrap(), "ready");
    }
    let mut dice = StdRng::seed_from_u64(11);
    for fault in (0..7).cycle().take(14) {
        let victim = dice.random_range(0..PROCESSES);
        match fault {
            0 => workers[victim].pause(),
            1 => proxies[victim].cut(),
            2 => proxies[victim].stall(),
            3 => proxies[victim].drop_replies(0.2),
            4 => server.execute(&["SCRIPT", "FLUSH"]).await,
            5 => server.execute(&["CLIENT", "KILL", "TYPE", "pubsub"]).await,
            _ => server.restart().await,
        }
        sleep(millis(dice.random_range(100..700))).await;
        workers[victim].resume();
        proxies[victim].restore();
        sleep(millis(200)).await;
    }
    workers.iter_mut().for_each(|worker| worker.tell("stop"));

    struct Line(usize, String, u128, u128, u128);
    let mut lines = Vec::new();
    for (process, worker) in workers.into_iter().enumerate() {
        for line in worker.finish().await {
            let words: Vec<_> = line.split(' ').collect();
            let [row, version, time] = [1, 2, 3].map(|index| words[index].parse().unwrap());
            lines.push(Line(process, words[0].into(), row, version, time));
        }
    }
    let (reads, writes): (Vec<_>, Vec<_>) = lines.into_iter().partition(|line| line.1 == "read");
    let is_stale = |Line(reader, _, row, version, began): &&Line| {
        writes.iter().any(|Line(writer, stage, written_row, written, at)| {
            let binds = match &**stage {
                "returned" => writer == reader && at < began,
                _ => at + LOCAL_TTL.as_micros() < *began,
            };
            written_row == row && written > version && binds
        })
    };
    let landed = writes.iter().filter(|line| line.1 == "landed").count();
    (reads.len(), landed, reads.iter().filter(is_stale).count())
}

#[tokio::test]
async fn no_read_is_staler_than_the_bound() {
    if let Some(orders) = worker::orders() {
        return work(&orders).await;
    }
    let (reads, writes, stale) = race(true).await;
    println!("{stale} of {reads} reads were stale, with {writes} writes");
    assert!(stale == 0 && reads > 500 && writes > 50);
}

/// The control: writers delete entries as plain cache-aside does, and leave leases standing.
#[tokio::test]
async fn the_same_race_finds_stale_reads_when_leases_are_not_voided() {
    let (reads, writes, stale) = race(false).await;
    println!("{stale} of {reads} reads were stale, with {writes} writes");
    assert!(stale > 0);
}
