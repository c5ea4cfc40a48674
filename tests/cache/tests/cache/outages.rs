use std::time::Duration;

use futures_util::FutureExt;
use staunch_breaker::{Breaker, State};
use staunch_cache::{Cache, StoreError};
use staunch_core::events::What;
use testkit::{Proxy, RedisConfig, RedisServer, Sentinel, wait_until};

use crate::{Events, HOUR, Source, on_redis};

#[tokio::test]
async fn a_write_invalidated_while_redis_is_cut_off_is_not_served_when_it_returns() {
    let (server, source, events) =
        (RedisServer::start().await, Source::default(), Events::default());
    let proxy = Proxy::start(server.port(), 0).await;
    let cache = on_redis(server.url_via(proxy.port())).await.local_ttl(Duration::ZERO);
    let cache = cache.listener(events.listener()).build().await.unwrap();
    let there = on_redis(server.url()).await.build().await.unwrap();
    source.read(&there, "a").await;
    proxy.cut();
    source.set(1);
    let error = cache.invalidate("a").await.unwrap_err();
    assert!(matches!(
        error,
        StoreError::Backend(_) | StoreError::NotSent(_) | StoreError::TimedOut
    ));
    assert!(events.count(What::StoreFailed { operation: "invalidate" }) > 0);
    assert_eq!(source.read(&cache, "a").await, 1);

    // Reads come back before invalidations do.
    server.execute(&["ACL", "SETUSER", "default", "-unlink"]).await;
    proxy.restore();
    wait_until("a hit on another key", || async {
        source.read(&cache, "b").await;
        cache.stats().redis_hits > 0
    })
    .await;
    assert_eq!((source.read(&cache, "a").await, source.read(&there, "a").await), (1, 0));

    server.execute(&["ACL", "SETUSER", "default", "+unlink"]).await;
    cache.flush().await;
    wait_until("the other process", || async { source.read(&there, "a").await == 1 }).await;
}

#[tokio::test]
async fn an_invalidation_lands_though_its_future_and_its_cache_are_dropped() {
    let (server, source) = (RedisServer::start().await, Source::default());
    let cache = on_redis(server.url()).await.build().await.unwrap();
    source.read(&cache, "a").await;
    assert!(cache.invalidate("a").now_or_never().is_none());
    drop(cache);
    wait_until("the entry, and then the connections, to go", || async {
        server.query::<u32>(&["DBSIZE"]).await == 0 && server.info("connected_clients").await == "1"
    })
    .await;
}

#[tokio::test]
async fn reads_go_to_the_loader_while_redis_hangs_and_the_breaker_stops_asking_it() {
    let (mut server, source, events) =
        (RedisServer::start().await, Source::default(), Events::default());
    let breaker = Breaker::new().consecutive_failures(3).min_span(Duration::ZERO).open_for(HOUR);
    let cache = on_redis(server.url()).await.redis_timeout(Duration::from_millis(20));
    let cache = cache.breaker(breaker).listener(events.listener()).build().await.unwrap();
    server.pause();
    for key in 0..50 {
        source.read(&cache, &key.to_string()).await;
        source.read(&cache, &key.to_string()).await;
    }
    server.resume();
    assert_eq!(source.loads(), 50);
    // Three reads were sent. The counts include their scripts' own commands, and their releases.
    assert!(server.calls("get").await + server.calls("evalsha").await <= 3 * 6);
    assert_eq!(events.count(What::Breaker { from: State::Closed, to: State::Open }), 1);
}

#[tokio::test]
async fn a_process_that_hears_no_messages_is_stale_for_no_longer_than_its_local_ttl() {
    let server =
        RedisConfig::new().set("user", "default on nopass ~* resetchannels +@all").start().await;
    let (source, bound) = (Source::default(), Duration::from_millis(300));
    let deaf = on_redis(server.url()).await.local_ttl(bound).build().await.unwrap();
    let writer = on_redis::<u64>(server.url()).await.build().await.unwrap();
    source.read(&deaf, "a").await;
    source.set(1);
    writer.invalidate("a").await.unwrap();
    tokio::time::sleep(bound).await;
    assert_eq!(source.read(&deaf, "a").await, 1);
}

#[tokio::test]
async fn a_process_forgets_everything_after_a_gap_in_its_messages() {
    let (server, source) = (RedisServer::start().await, Source::default());
    let proxy = Proxy::start(server.port(), 0).await;
    let cache = on_redis(server.url_via(proxy.port())).await.build().await.unwrap();
    source.read(&cache, "a").await;
    proxy.cut();
    source.set(1);
    on_redis::<u64>(server.url()).await.build().await.unwrap().invalidate("a").await.unwrap();
    proxy.restore();
    wait_until("the new value", || async { source.read(&cache, "a").await == 1 }).await;
}

#[tokio::test]
async fn with_memory_full_reads_and_invalidations_work() {
    let (server, source, events) =
        (RedisServer::start().await, Source::default(), Events::default());
    let cache = on_redis(server.url()).await.listener(events.listener()).build().await.unwrap();
    source.read(&cache, "a").await;
    server.execute(&["CONFIG", "SET", "maxmemory", "1"]).await;
    source.set(1);
    cache.invalidate("a").await.unwrap();
    assert_eq!(source.read(&cache, "a").await, 1);
    assert_eq!(events.count(What::StoreFailed { operation: "claim" }), 1);
}

#[tokio::test]
async fn an_invalidation_that_replicas_acknowledged_survives_a_failover() {
    let (mut servers, source) = (Sentinel::start(RedisConfig::new()).await, Source::default());
    let cache: Cache<u64> =
        on_redis(servers.url()).await.wait_for_replicas(1).build().await.unwrap();
    source.read(&cache, "a").await;
    cache.invalidate("a").await.unwrap();
    assert!(servers.primary.calls("wait").await > 0);
    source.set(1);
    servers.fail_over().await;
    assert_eq!(source.read(&cache, "a").await, 1);
}
