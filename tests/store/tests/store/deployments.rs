//! Every part on Redis as providers run it.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use staunch::{
    cache::Cache,
    idempotency::{Idempotency, RedisStore},
    lock::{self, Locks},
    redis::{
        Redis,
        driver::{
            self, Cmd, Pipeline, RedisFuture, Value,
            aio::{ConnectionLike, MultiplexedConnection},
        },
    },
};
use testkit::{Cluster, wait_until};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

/// Every read of it asks Redis.
async fn cache(redis: &Redis) -> Cache<u64> {
    let settings = Cache::builder("price", HOUR).redis(redis.clone()).redis_timeout(ms(20_000));
    settings.local_ttl(Duration::ZERO).build().await.unwrap()
}

/// Gives the cached value, or else `source`.
async fn read(cache: &Cache<u64>, key: &str, source: u64) -> u64 {
    cache.get_or_load(key, || async { io::Result::Ok(Some(source)) }).await.unwrap().unwrap()
}

/// Makes many calls at once to each part, on keys from `first` on.
async fn every_part_works(redis: &Redis, first: u64) {
    let calls = Idempotency::new("charge", RedisStore::new(redis.clone()).await.unwrap());
    let (locks, cache) = (Locks::new(redis.clone()), cache(redis).await);
    join_all((first..first + 50).map(async |number| {
        assert!(charge(&calls, number).await.unwrap().recorded);
        assert!(charge(&calls, number).await.unwrap().replayed);
        let name = number.to_string();
        locks.try_acquire(&name).await.unwrap().release().await.unwrap();
        assert_eq!([read(&cache, &name, 1).await, read(&cache, &name, 2).await], [1, 1]);
    }))
    .await;
    let names = Vec::from_iter((first..first + 50).map(|number| number.to_string()));
    let none = async |_| io::Result::Ok(std::collections::HashMap::new());
    assert_eq!(cache.get_many_or_load(&names, none).await.unwrap(), [Some(1); 50]);
    cache.invalidate_many(&names).await.unwrap();
    assert_eq!(read(&cache, &names[0], 3).await, 3);
    fail(&calls, first + 50).await;
    assert!(doubts(&calls).await.contains(&(first + 50)));
}

/// A Cluster node that says it is none. It refuses calls across slots, as a sharded endpoint does.
#[derive(Clone)]
struct ShardedEndpoint(MultiplexedConnection);

impl ConnectionLike for ShardedEndpoint {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async {
            Ok(match self.0.req_packed_command(command).await? {
                Value::BulkString(info) if info.starts_with(b"# Server") => {
                    let info = String::from_utf8_lossy(&info).replace("cluster_enabled:1", "");
                    Value::BulkString(info.into())
                }
                reply => reply,
            })
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        commands: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.0.req_packed_commands(commands, offset, count)
    }

    fn get_db(&self) -> i64 {
        0
    }
}

#[tokio::test]
async fn behind_one_endpoint_that_is_sharded() {
    let cluster = Cluster::start_alone(logged()).await;
    let patient = driver::AsyncConnectionConfig::new().set_response_timeout(None);
    let client = driver::Client::open(cluster.url()).unwrap();
    let endpoint = ShardedEndpoint(
        client.get_multiplexed_async_connection_with_config(&patient).await.unwrap(),
    );
    let redis = Redis::from_connection(endpoint).await.unwrap();
    assert!(redis.is_sharded() && !redis.is_cluster());
    every_part_works(&redis, 0).await;
}

#[tokio::test]
async fn with_a_password_that_rotates() {
    let (server, cluster) = tokio::join!(logged().start(), Cluster::start(logged()));
    for servers in [&[server][..], &cluster.nodes] {
        let password = Arc::new(Mutex::new(String::new()));
        let rotate = async |new: &str| {
            *password.lock().unwrap() = new.into();
            let acl = format!(
                "ACL SETUSER app on resetpass >{new} ~staunch:* &staunch:* +@all -@dangerous +info"
            );
            for server in servers {
                server.execute(&Vec::from_iter(acl.split(' '))).await;
                server.execute(&["CLIENT", "KILL", "USER", "app"]).await;
            }
        };
        rotate("first").await;
        let current = password.clone();
        let credentials = move || {
            std::future::ready(io::Result::Ok(("app".into(), current.lock().unwrap().clone())))
        };
        let redis =
            Redis::builder().credentials(credentials).connect(servers[0].url()).await.unwrap();
        every_part_works(&redis, 0).await;
        rotate("second").await;
        let who = driver::cmd("ACL").arg("WHOAMI").take();
        wait_until("a new login", || async {
            redis.command::<String>(&who).await.is_ok_and(|it| it == "app")
        })
        .await;
        every_part_works(&redis, 100).await;
    }
}

#[tokio::test]
async fn while_a_slot_stays_between_two_nodes() {
    let cluster = Cluster::start(logged()).await;
    let redis = Redis::connect(cluster.url()).await.unwrap();
    let (locks, cache) = (Locks::new(redis.clone()), cache(&redis).await);
    let calls = Idempotency::new("charge", RedisStore::new(redis).await.unwrap());
    let names = Vec::from_iter((0..200).map(|number| number.to_string()));
    let acquire_all = async || join_all(names.iter().map(|name| locks.try_acquire(name))).await;
    let mut old: Vec<_> = acquire_all().await.into_iter().map(Result::unwrap).collect();
    let highest = old.iter().map(lock::Guard::fence).max().unwrap();
    join_all(old.split_off(100).into_iter().map(lock::Guard::release)).await;
    assert_eq!(read(&cache, "tea", 1).await, 1);

    let tags = (0..64).map(|shard| shard.to_string());
    for tag in
        tags.chain(["price:tea", "staunch:pending", "staunch:idem:charge::1"].map(From::from))
    {
        cluster.begin_move(cluster.slot_of(&tag).await).await;
    }
    let new = acquire_all().await;
    assert!(new[..100].iter().all(|it| matches!(it, Err(lock::Error::Busy))));
    assert!(new[100..].iter().all(|it| it.as_ref().unwrap().fence() > highest));
    let guards = old.into_iter().chain(new.into_iter().flatten());
    assert!(join_all(guards.map(lock::Guard::release)).await.iter().all(Result::is_ok));

    assert_eq!(read(&cache, "tea", 2).await, 1);
    cache.invalidate("tea").await.unwrap();
    assert_eq!(read(&cache, "tea", 2).await, 2);
    assert!(charge(&calls, 1).await.unwrap().recorded && charge(&calls, 1).await.unwrap().replayed);
}

#[tokio::test]
async fn a_cache_starts_while_redis_is_down_and_joins_the_others_later() {
    let (server, cluster) = tokio::join!(logged().start(), Cluster::start(logged()));
    for (port, url) in [(server.port(), server.url()), (cluster.nodes[0].port(), cluster.url())] {
        let proxy = testkit::Proxy::start(port, 1).await;
        proxy.cut();
        let redis = Redis::connect_lazy(server.url_via(proxy.port())).unwrap();
        let late = Cache::builder("price", HOUR)
            .redis(redis.clone())
            .local_ttl(HOUR)
            .build()
            .await
            .unwrap();
        assert_eq!(read(&late, "tea", 1).await, 1);
        assert!(matches!(
            Locks::new(redis.clone()).try_acquire("a").await,
            Err(lock::Error::Store(_))
        ));

        let other = cache(&Redis::connect(url).await.unwrap()).await;
        other.invalidate("tea").await.unwrap();
        assert_eq!(read(&other, "tea", 2).await, 2);
        proxy.restore();
        wait_until("the cache to learn what it missed", || async {
            read(&late, "tea", 2).await == 2
        })
        .await;
        every_part_works(&redis, 0).await;
    }
}

#[test]
fn a_cache_hears_the_others_after_the_runtime_that_built_it_has_stopped() {
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let servers = runtime();
    let server = servers.block_on(logged().start());
    let build = async || {
        let redis = Redis::connect(server.url()).await.unwrap();
        Cache::builder("price", HOUR).redis(redis).local_ttl(HOUR).build().await.unwrap()
    };
    let old = runtime().block_on(build());
    runtime().block_on(async {
        assert_eq!(read(&old, "tea", 1).await, 1);
        build().await.invalidate("tea").await.unwrap();
        wait_until("the message", || async { read(&old, "tea", 2).await == 2 }).await;
    });
}

#[test]
fn a_lazy_handle_can_be_made_outside_a_runtime() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let server = runtime.block_on(logged().start());
    let store = RedisStore::allow_forgetful(Redis::connect_lazy(server.url()).unwrap());
    runtime.block_on(charge(&Idempotency::new("charge", store), 1)).unwrap();
}
