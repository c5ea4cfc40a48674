use std::{
    collections::{BTreeMap, HashMap},
    future::pending,
    io,
    time::Duration,
};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use staunch_cache::Cache;
use staunch_core::events::What;
use testkit::{Cluster, Proxy, RedisConfig, RedisServer, Worker, wait_until, worker};
use tokio::sync::Notify;

use crate::{Events, Source, connect, on_redis};

const ENTRY: &str = "staunch:cache:{test:a}";
const LEASE: &str = "staunch:cache:{test:a}:lease";

async fn two_processes_share_entries_and_invalidations(url: String) {
    let here = on_redis(url.clone()).await.build().await.unwrap();
    let there = on_redis(url.clone()).await.build().await.unwrap();
    let other = Cache::builder("test:a", crate::HOUR).redis(connect(url).await);
    let other = other.redis_timeout(crate::LONG).local_ttl(Duration::ZERO).build().await.unwrap();
    let (source, keys) = (Source::default(), ["a", "", "a}:lease", "{b}", "é\0*"]);
    source.read(&other, "a").await;
    for key in keys {
        source.read(&here, key).await;
        source.read(&there, key).await;
    }
    assert_eq!((source.loads(), there.stats().redis_hit_rate()), (6, 1.0));

    for (value, all) in [(1, false), (2, true)] {
        source.set(value);
        if all { here.clear().await } else { here.invalidate_many(&keys).await }.unwrap();
        for key in keys {
            assert_eq!(source.read(&here, key).await, value);
            wait_until("the message", || async { source.read(&there, key).await == value }).await;
        }
    }
    assert_eq!(source.read(&other, "a").await, 0);
}

#[tokio::test]
async fn entries_and_invalidations_are_shared_on_redis() {
    let server = RedisServer::start().await;
    two_processes_share_entries_and_invalidations(server.url()).await;
}

#[tokio::test]
async fn entries_and_invalidations_are_shared_on_valkey() {
    if !testkit::valkey_is_left_out() {
        let server = RedisConfig::new().valkey().start().await;
        two_processes_share_entries_and_invalidations(server.url()).await;
    }
}

#[tokio::test]
async fn entries_and_invalidations_are_shared_on_a_cluster() {
    let cluster = Cluster::start(RedisConfig::new()).await;
    two_processes_share_entries_and_invalidations(cluster.url()).await;
}

#[tokio::test]
async fn a_thousand_misses_in_four_processes_load_once() {
    if let Some(url) = worker::orders() {
        let cache = on_redis(url).await.build().await.unwrap();
        let load = || async {
            worker::say("loading");
            worker::listen().await;
            anyhow::Ok(Some(7))
        };
        let mut reads = std::pin::pin!(join_all((0..250).map(|_| cache.get_or_load("a", load))));
        assert!(futures_util::FutureExt::now_or_never(&mut reads).is_none());
        worker::say("missed");
        return assert!(reads.await.into_iter().all(|read| read.unwrap() == Some(7)));
    }
    let server = RedisServer::start().await;
    let test = "on_redis::a_thousand_misses_in_four_processes_load_once";
    let mut workers = [(); 4].map(|()| Worker::spawn(test, server.url()));
    for worker in &mut workers {
        assert_eq!(worker.hear().await.unwrap(), "missed");
    }
    workers.iter_mut().for_each(|worker| worker.tell("finish loading"));
    assert_eq!(join_all(workers.map(Worker::finish)).await.concat(), ["loading"]);
}

#[tokio::test]
async fn a_slow_loader_keeps_its_lease_and_a_dead_one_is_replaced() {
    if let Some(url) = worker::orders() {
        let cache = on_redis::<u64>(url).await.lease(Duration::from_secs(2)).build().await.unwrap();
        let stuck = || {
            worker::say("loading");
            pending::<io::Result<_>>()
        };
        cache.get_or_load("a", stuck).await.unwrap();
    }
    let (server, source) = (RedisServer::start().await, Source::default());
    let test = "on_redis::a_slow_loader_keeps_its_lease_and_a_dead_one_is_replaced";
    let mut loader = Worker::spawn(test, server.url());
    loader.hear().await.unwrap();
    let cache = on_redis(server.url()).await.build().await.unwrap();
    tokio::join!(source.read(&cache, "a"), async {
        wait_until("over a lease of renewals", || async { server.calls("pexpire").await >= 4 })
            .await;
        assert_eq!(source.loads(), 0);
        loader.kill();
    });
    assert_eq!(source.loads(), 1);
}

#[tokio::test]
async fn a_loader_that_is_dropped_or_fails_frees_its_lease_for_another_process() {
    let (server, source) = (RedisServer::start().await, Source::default());
    let here = on_redis(server.url()).await.build().await.unwrap();
    let there = on_redis(server.url()).await.build().await.unwrap();
    tokio::select! {
        _ = here.get_or_load("a", pending::<io::Result<Option<u64>>>) => unreachable!(),
        () = wait_until("the lease", || async { server.query(&["EXISTS", LEASE]).await }) => {}
    }
    assert!(matches!(
        here.get_or_load("b", || async { Err("down") }).await,
        Err(staunch_cache::Error::Load(_))
    ));
    source.read(&there, "a").await;
    source.read(&there, "b").await;
    assert_eq!(source.loads(), 2);
}

#[tokio::test]
async fn a_loader_that_paused_while_another_process_invalidated_stores_nothing() {
    // With no messages, only the lease can stop the fill.
    let server =
        RedisConfig::new().set("user", "default on nopass ~* resetchannels +@all").start().await;
    let here = on_redis(server.url()).await.build().await.unwrap();
    let there = on_redis::<u64>(server.url()).await.build().await.unwrap();
    let source = Source::default();
    let overtaken = || async {
        let old = source.load().await;
        source.set(1);
        there.invalidate("a").await.unwrap();
        old
    };
    assert_eq!(here.get_or_load("a", overtaken).await.unwrap(), Some(0));
    assert_eq!((source.read(&here, "a").await, source.read(&there, "a").await), (1, 1));
}

#[tokio::test]
async fn an_invalidation_between_the_reply_and_the_local_insert_leaves_the_local_tier_empty() {
    let (server, source) = (RedisServer::start().await, Source::default());
    source.read(&on_redis(server.url()).await.build().await.unwrap(), "a").await;
    let cache = on_redis(server.url()).await.build().await.unwrap();
    // One poll sends the read. Its reply then waits, unread, while the key is invalidated.
    let mut slow = std::pin::pin!(source.read(&cache, "a"));
    assert!(futures_util::FutureExt::now_or_never(&mut slow).is_none());
    source.set(1);
    cache.invalidate("a").await.unwrap();
    assert_eq!((slow.await, source.read(&cache, "a").await), (0, 1));
}

#[tokio::test]
async fn a_hit_is_one_trip_and_a_batch_is_one_trip_and_one_load() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 0).await;
    // A handle on its own connection has no subscription, whose pings would count as trips.
    let client = staunch_redis::driver::Client::open(server.url_via(proxy.port())).unwrap();
    let config = staunch_redis::driver::AsyncConnectionConfig::new().set_response_timeout(None);
    let connection = client.get_multiplexed_async_connection_with_config(&config).await.unwrap();
    let redis = staunch_redis::Redis::from_connection(connection).await.unwrap();
    let cache = on_redis::<u64>(server.url()).await.redis(redis).local_ttl(Duration::ZERO);
    let cache = cache.build().await.unwrap();
    let read = async |keys: std::ops::Range<u64>| {
        let (before, mut calls) = (proxy.round_trips(), Vec::new());
        let load = |missing: Vec<String>| {
            calls.push(missing.len());
            let found = missing.into_iter().map(|key| (key.clone(), key.parse().unwrap()));
            std::future::ready(anyhow::Ok(found.collect::<HashMap<_, _>>()))
        };
        let names: Vec<_> = keys.clone().map(|key| key.to_string()).collect();
        assert_eq!(
            cache.get_many_or_load(&names, load).await.unwrap(),
            Vec::from_iter(keys.map(Some))
        );
        (proxy.round_trips() - before, calls)
    };
    read(0..20).await;
    assert_eq!(read(0..1).await, (1, vec![]));
    assert_eq!(read(0..20).await, (1, vec![]));
    // The misses add a trip to take their leases and one to store them.
    assert_eq!(read(0..50).await, (3, vec![30]));
}

#[tokio::test]
async fn a_value_over_the_limit_is_returned_and_reported_but_not_stored() {
    let (server, events) = (RedisServer::start().await, Events::default());
    let cache = on_redis(server.url()).await.listener(events.listener()).build().await.unwrap();
    for _ in 0..2 {
        let value = cache.get_or_load("a", || async { anyhow::Ok(Some("x".repeat(1 << 20))) });
        assert_eq!(value.await.unwrap().unwrap().len(), 1 << 20);
    }
    assert_eq!(events.count(What::TooLarge { bytes: (1 << 20) + 5 }), 2);
    wait_until("an empty server", || async { server.query::<u32>(&["DBSIZE"]).await == 0 }).await;
}

#[tokio::test]
async fn an_entry_that_cannot_be_read_is_a_miss_and_is_replaced() {
    let (server, source) = (RedisServer::start().await, Source::default());
    let cache = on_redis(server.url()).await.local_ttl(Duration::ZERO).build().await.unwrap();
    let texts = on_redis(server.url()).await.build().await.unwrap();
    texts.get_or_load("a", || async { anyhow::Ok(Some("text".to_owned())) }).await.unwrap();
    for (round, garbage) in (1..).zip(["", "\x01", "\x02 a later format", "end"]) {
        source.read(&cache, "a").await;
        source.read(&cache, "a").await;
        assert_eq!(source.loads(), round);
        server.execute(&["SET", ENTRY, garbage]).await;
    }
}

#[tokio::test]
async fn values_come_back_from_redis_exactly_and_the_format_is_pinned() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Host { address: std::net::IpAddr },
    }
    type Awkward = (Option<f64>, f64, u128, BTreeMap<(u8, u8), ()>, Tagged);
    let host = Tagged::Host { address: [127, 0, 0, 1].into() };
    let value: Awkward = (Some(f64::INFINITY), 0.1 + 0.2, u128::MAX, [((1, 2), ())].into(), host);
    let server = RedisServer::start().await;
    for loaded in [Some(value.clone()), None] {
        let cache = on_redis(server.url()).await.build().await.unwrap();
        assert_eq!(
            cache.get_or_load("b", || async { anyhow::Ok(loaded) }).await.unwrap().unwrap(),
            value
        );
    }
    assert!((3200..=3600).contains(&server.query::<u32>(&["TTL", "staunch:cache:{test:b}"]).await));

    let cache = on_redis::<HashMap<String, u8>>(server.url()).await.build().await.unwrap();
    cache.get_or_load("a", async || anyhow::Ok(Some([("price".into(), 7)].into()))).await.unwrap();
    let stored: Vec<u8> = server.query(&["GET", ENTRY]).await;
    let (value, run) = stored[9..].split_last_chunk::<8>().unwrap();
    assert_eq!((stored[0], value), (2, &b"\x01\x0c\t\x05price\x17\r"[..]));
    let info: String = server.query(&["INFO", "server"]).await;
    assert!(info.contains(&format!("run_id:{}", String::from_utf8_lossy(run))));
}

#[tokio::test]
async fn both_tiers_give_the_same_value() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Product {
        discount: Option<Option<u8>>,
        #[serde(skip)]
        scratch: u8,
    }
    let server = RedisServer::start().await;
    for _ in 0..2 {
        let cache = on_redis(server.url()).await.build().await.unwrap();
        let load = async || anyhow::Ok(Some(Product { discount: Some(None), scratch: 9 }));
        let expected = Some(Product { discount: Some(None), scratch: 0 });
        assert_eq!(cache.get_or_load("a", load).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn a_restart_from_a_snapshot_brings_no_invalidated_value_back() {
    let (mut server, source) = (RedisServer::start().await, Source::default());
    let open = async |url| on_redis(url).await.local_ttl(Duration::ZERO).build().await.unwrap();
    let cache = open(server.url()).await;
    source.read(&cache, "a").await;
    source.read(&cache, "b").await;
    server.execute(&["SAVE"]).await;
    source.set(1);
    cache.invalidate_many(&["a", "b"]).await.unwrap();
    server.restart().await;
    assert_eq!(
        (source.read(&cache, "a").await, source.read(&open(server.url()).await, "b").await),
        (1, 1)
    );
}

#[tokio::test]
async fn a_hung_loader_delays_another_process_for_little_more_than_a_lease() {
    let (server, source) = (RedisServer::start().await, Source::default());
    let open =
        async || on_redis(server.url()).await.lease(Duration::from_secs(1)).build().await.unwrap();
    let (sick, healthy, third) = (open().await, open().await, open().await);
    let others = async {
        wait_until("the lease", || async { server.query(&["EXISTS", LEASE]).await }).await;
        source.read(&healthy, "a").await + source.read(&third, "a").await
    };
    tokio::select! {
        _ = sick.get_or_load("a", pending::<io::Result<Option<u64>>>) => unreachable!(),
        _ = others => assert_eq!(source.loads(), 1),
    }
}

#[tokio::test]
async fn one_process_refreshes_a_hot_key_while_the_others_read_on() {
    let (server, source) = (RedisServer::start().await, Source::default());
    // The cache's TTL is an hour, so an entry with a minute left is due.
    let brief = Cache::builder("test", Duration::from_secs(60)).redis(connect(server.url()).await);
    source.read(&brief.redis_timeout(crate::LONG).build().await.unwrap(), "a").await;
    let here = on_redis(server.url())
        .await
        .soft_timeout(crate::LONG)
        .hot_threshold(5)
        .build()
        .await
        .unwrap();
    let there = on_redis(server.url()).await.hot_threshold(5).build().await.unwrap();
    let (began, finish) = (Notify::new(), Notify::new());
    let refreshing = async {
        let slow = || async {
            began.notify_one();
            finish.notified().await;
            anyhow::Ok(Some(1))
        };
        while here.get_or_load("a", slow).await.unwrap() == Some(0) {}
    };
    tokio::join!(refreshing, async {
        began.notified().await;
        for _ in 0..20 {
            assert_eq!((source.read(&here, "a").await, source.read(&there, "a").await), (0, 0));
        }
        finish.notify_one();
    });
    assert_eq!(source.loads(), 1);
    assert!(server.query::<u32>(&["TTL", ENTRY]).await > 3000);
}
