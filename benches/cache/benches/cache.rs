//! Hits in memory and in Redis, beside bare moka, a bare GET and other two-tier caches.

use std::{
    collections::HashMap,
    convert::Infallible,
    hint::black_box,
    sync::Arc,
    time::{Duration, Instant},
};

use benchkit::{Contender, Table};
use multi_tier_cache::{CacheManager, MokaCache, MokaCacheConfig, RedisCache};
use staunch_cache::{Cache, Cacheable};
use staunch_redis::{Redis, driver};
use staunch_store::codec::Serde;
use testkit::RedisServer;
use tokio::runtime::Runtime;

const TTL: Duration = Duration::from_secs(3600);
const ROOM: u64 = 2 << 30;

struct Bench {
    runtime: Runtime,
    server: RedisServer,
    redis: Redis,
}

fn keys(count: usize) -> Vec<String> {
    (0..count).map(|n| format!("product-{n}")).collect()
}

async fn must_hit<V>() -> Result<Option<V>, &'static str> {
    Err("a miss")
}

impl Bench {
    /// Reads the keys in a scattered order, which goes on from one round to the next.
    fn reader<'a, T>(
        &'a self,
        name: &str,
        keys: &'a [String],
        mut read: impl AsyncFnMut(&String) -> T + 'a,
    ) -> Contender<'a> {
        let mut at = 0;
        Contender::new(name, move |operations| {
            self.runtime.block_on(async {
                let started = Instant::now();
                for _ in 0..operations {
                    at = (at + 7919) % keys.len();
                    black_box(read(&keys[at]).await);
                }
                started.elapsed()
            })
        })
    }

    /// A cache on Redis that holds `value` under each key.
    async fn filled<V: Cacheable>(
        &self,
        keys: &[String],
        value: &V,
        local_ttl: Duration,
    ) -> Cache<V> {
        self.server.execute(&["FLUSHALL"]).await;
        let builder = Cache::builder("bench", TTL).redis(self.redis.clone()).redis_timeout(TTL);
        let cache = builder.local_ttl(local_ttl).local_capacity_bytes(ROOM).build().await.unwrap();
        let load = |keys: Vec<String>| async {
            Ok::<_, Infallible>(HashMap::<_, _>::from_iter(
                keys.into_iter().map(|key| (key, value.clone())),
            ))
        };
        for keys in keys.chunks(500) {
            cache.get_many_or_load(keys, load).await.unwrap();
        }
        cache
    }

    /// Every contender hands out a counted reference, so that no one pays for a copy.
    fn local_hits(&self, table: &mut Table, count: usize, bytes: usize, label: &str) {
        let rows = [
            format!("Local hit, {label}: bare moka"),
            format!("Local hit, {label}: two-tier crates"),
        ];
        if !rows.iter().any(|row| table.wants(row)) {
            return;
        }
        let (keys, value) = (keys(count), Arc::<str>::from("x".repeat(bytes)));
        let capacity = 2 * count as u64;
        let moka = || moka::sync::Cache::builder().max_capacity(capacity).time_to_live(TTL);
        let (plain, tuned) = (moka().build(), moka().build_with_hasher(ahash::RandomState::new()));
        let (ours, cachet, multi_tier) = self.runtime.block_on(async {
            let ours = self.filled(&keys, &value, TTL).await;
            let tier = || {
                cachet::Cache::builder::<String, Arc<str>>(tick::Clock::new_tokio())
                    .memory()
                    .ttl(TTL)
            };
            let cachet = tier().fallback(tier()).build();
            let config =
                MokaCacheConfig { max_capacity: capacity, time_to_live: TTL, time_to_idle: TTL };
            let first = Arc::new(MokaCache::new(config).unwrap());
            let second = Arc::new(RedisCache::with_url(&self.server.url()).await.unwrap());
            let multi_tier = CacheManager::new_with_backends(first.clone(), second, None).unwrap();
            let bytes = multi_tier_cache::Bytes::from(value.to_string());
            for key in &keys {
                plain.insert(key.clone(), value.clone());
                tuned.insert(key.clone(), value.clone());
                cachet.insert(key.clone(), value.clone()).await.unwrap();

                multi_tier_cache::CacheBackend::set_with_ttl(&*first, key, bytes.clone(), TTL)
                    .await
                    .unwrap();
            }
            (ours, cachet, multi_tier)
        });
        let staunch = || {
            self.reader("staunch", &keys, async |key| {
                ours.get_or_load(key, must_hit).await.unwrap()
            })
        };
        let bare = vec![
            staunch(),
            self.reader("moka", &keys, async |key| plain.get(key).unwrap()),
            self.reader("moka with ahash", &keys, async |key| tuned.get(key).unwrap()),
        ];
        table.row(&rows[0], 100_000, Some(1.0 / 1.3), bare);
        let two_tier = vec![
            staunch(),
            self.reader("cachet", &keys, async |key| cachet.get(key).await.unwrap().unwrap()),
            self.reader("multi-tier-cache", &keys, async |key| {
                multi_tier.get(key).await.unwrap().unwrap()
            }),
        ];
        table.row(&rows[1], 100_000, Some(2.0), two_tier);
        assert_eq!(ours.stats().redis_hits, 0);
    }

    /// The local tier's entries last a microsecond, so each read asks Redis and then stores locally.
    fn redis_hits(&self, table: &mut Table, count: usize, bytes: usize, label: &str) {
        let (row, batch_row) =
            (format!("Redis hit, {label}"), format!("Redis hits, 100 at once, {label}"));
        if !table.wants(&row) && !table.wants(&batch_row) {
            return;
        }
        let (keys, value) = (keys(count), "x".repeat(bytes));
        let ours = self.runtime.block_on(self.filled(&keys, &value, Duration::from_micros(1)));
        let client = driver::Client::open(self.server.url()).unwrap();
        let connection = self.runtime.block_on(client.get_multiplexed_async_connection()).unwrap();
        // The bare reader gets the very same keys and bytes, and skips their header and their tail.
        let stored_as = |key: &String| format!("staunch:cache:{{bench:{key}}}");
        let decode =
            |stored: &Vec<u8>| Serde::decode_slice::<String>(&stored[9..stored.len() - 8]).unwrap();
        let mut bare = connection.clone();
        let one = vec![
            self.reader("staunch", &keys, async |key| {
                ours.get_or_load(key, must_hit).await.unwrap()
            }),
            self.reader("GET and decode", &keys, async |key| {
                decode(
                    &driver::cmd("GET").arg(stored_as(key)).query_async(&mut bare).await.unwrap(),
                )
            }),
        ];
        table.row(&row, 2_000, Some(1.0 / 1.1), one);

        let (batch, mut bare) = (&keys[..100], connection);
        let miss = |_| async { Err::<HashMap<_, _>, _>("a miss") };
        let many = vec![
            self.reader("staunch", &keys, async |_| {
                ours.get_many_or_load(batch, miss).await.unwrap()
            }),
            self.reader("MGET and decode", &keys, async |_| {
                let keys: Vec<_> = batch.iter().map(stored_as).collect();
                let stored: Vec<_> =
                    driver::cmd("MGET").arg(keys).query_async(&mut bare).await.unwrap();
                Vec::from_iter(stored.iter().map(decode))
            }),
        ];
        table.row(&batch_row, 10, Some(0.9), many);
        assert_eq!(ours.stats().local_hits, 0);
    }
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let server = runtime.block_on(RedisServer::start());
    let redis = runtime.block_on(Redis::builder().timeout(TTL).connect(server.url())).unwrap();
    let (bench, mut table) = (Bench { runtime, server, redis }, Table::new("Cache"));
    let sizes =
        [(1000, 100, "100 B"), (1000, 100_000, "100 kB"), (1_000_000, 100, "a million keys")];
    for (count, bytes, label) in sizes {
        bench.local_hits(&mut table, count, bytes, label);
    }
    for (count, bytes, label) in sizes {
        bench.redis_hits(&mut table, count, bytes, label);
    }
}
