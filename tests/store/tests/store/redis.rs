use futures_util::future::join_all;
use staunch::{
    idempotency::{Error, Idempotency, RedisConnectError, RedisStore, StoreError},
    lock::Locks,
    redis::{Forgetful, Redis},
};
use testkit::{Cluster, RedisServer, Sentinel, wait_until};
use tokio::{
    runtime::Runtime,
    time::{Instant, sleep},
};

use crate::support::*;

async fn number(server: &RedisServer, field: &str) -> u64 {
    server.info(field).await.parse().unwrap()
}

#[tokio::test]
async fn a_server_that_refuses_writes_is_owed_nothing_and_seldom_redialled() {
    let nowhere = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = nowhere.local_addr().unwrap().port().to_string();
    let faults: [&[&str]; 2] =
        [&["CONFIG", "SET", "min-replicas-to-write", "1"], &["REPLICAOF", "127.0.0.1", &port]];
    for fault in faults {
        let server = logged().start().await;
        let redis = Redis::connect(server.url()).await.unwrap();
        let calls = Idempotency::new("charge", RedisStore::new(redis.clone()).await.unwrap());
        let locks = Locks::new(redis);
        // This loads the scripts, which would otherwise be sent with every call.
        charge(&calls, 1000).await.unwrap();
        locks.try_acquire("order").await.unwrap().release().await.unwrap();
        server.execute(fault).await;
        let (began, dialled) =
            (Instant::now(), number(&server, "total_connections_received").await);
        for round in 0..100 {
            for refused in join_all((0..3).map(|n| charge(&calls, round * 3 + n))).await {
                assert!(
                    matches!(refused, Err(Error::Store(StoreError::NotSent(_)))),
                    "{refused:?}"
                );
            }
            locks.try_acquire("order").await.unwrap_err();
            sleep(ms(10)).await;
        }
        // It would wait 15 minutes for a release that was owed.
        calls.shutdown().await;
        let dialled = number(&server, "total_connections_received").await - dialled;
        let periods = began.elapsed().as_millis() as u64 / 250 + 2;
        assert!(dialled <= periods, "{fault:?}: {dialled} connections");
        let scripts = server.calls("evalsha").await;
        assert!(scripts <= 404 + 2 * periods, "{fault:?}: {scripts} scripts for 400 calls");
    }
}

#[tokio::test]
async fn a_pause_leaves_no_key_claimed_whose_work_never_ran() {
    let mut server = logged().start().await;
    let redis = Redis::builder().timeout(ms(1000)).connect(server.url()).await.unwrap();
    let calls = Idempotency::new("charge", RedisStore::new(redis).await.unwrap());
    // This loads the script, without which no late claim could apply.
    calls.inspect(&key(0)).await.unwrap();
    server.pause();
    let each = |number| {
        let calls = calls.clone();
        tokio::spawn(async move { charge(&calls, number).await.unwrap_err() })
    };
    for refusal in join_all((0..20_000).map(each)).await {
        assert!(matches!(refusal.unwrap(), Error::Store(_)));
    }
    server.resume();
    calls.shutdown().await;
    assert!(server.calls("psetex").await > 0, "no claim arrived late");
    assert_eq!(server.query::<u64>(&["DBSIZE"]).await, 0);
}

#[tokio::test]
async fn eviction_that_is_turned_on_later_stops_new_keys_but_not_replays() {
    let server = logged().start().await;
    let calls = charges(server.url()).await;
    charge(&calls, 0).await.unwrap();
    let numbers = std::cell::RefCell::new(1..);
    let next = || charge(&calls, numbers.borrow_mut().next().unwrap());

    server.execute(&["CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru"]).await;
    wait_until("a refusal", || async { next().await.is_err() }).await;
    let refusal = format!("{:?}", next().await.unwrap_err());
    assert!(refusal.contains("allkeys-lru"), "{refusal}");
    assert!(charge(&calls, 0).await.unwrap().replayed);

    server.execute(&["CONFIG", "SET", "maxmemory-policy", "noeviction"]).await;
    wait_until("new keys to be taken", || async { next().await.is_ok() }).await;
}

#[tokio::test]
async fn a_replica_stands_in_for_the_append_only_file_only_at_the_users_word() {
    let server = RedisServer::start().await;
    let redis = Redis::connect(server.url()).await.unwrap();
    RedisStore::with_managed_failover(redis.clone()).await.unwrap_err();
    let _replica = server.start_replica().await;
    let refusal = RedisStore::new(redis.clone()).await.unwrap_err();
    assert!(matches!(refusal, RedisConnectError::Forgetful(Forgetful::OnlyReplicated { .. })));
    RedisStore::with_managed_failover(redis).await.unwrap();
}

#[tokio::test]
async fn a_user_who_may_run_nothing_dangerous_is_served() {
    let sentinel = Sentinel::start(logged()).await;
    let acl = ["ACL", "SETUSER", "app", "on", ">word", "~staunch:*", "+@all", "-@dangerous"];
    sentinel.primary.execute(&acl).await;
    for (number, url) in (0..).zip([sentinel.primary.url(), sentinel.url()]) {
        let calls = charges(url.replacen("://", "://app:word@", 1)).await;
        assert!(charge(&calls, number).await.unwrap().recorded);
        assert!(charge(&calls, number).await.unwrap().replayed);
    }
}

#[test]
fn a_handle_outlives_the_runtime_that_connected_it() {
    let servers = Runtime::new().unwrap();
    let server = servers.block_on(logged().start());
    let calls = Runtime::new().unwrap().block_on(charges(server.url()));
    for round in 0..3 {
        let batch = (0..20).map(|number| charge(&calls, round * 20 + number));
        for outcome in Runtime::new().unwrap().block_on(join_all(batch)) {
            assert!(outcome.unwrap().recorded);
        }
    }
}

#[tokio::test]
async fn a_server_that_cannot_run_scripts_is_refused_at_connect() {
    let server = logged().set("rename-command", "EVAL \"\"").start().await;
    let refusal = Redis::connect(server.url()).await.unwrap_err().to_string();
    assert!(refusal.contains("cannot run staunch's scripts"), "{refusal}");
}

#[tokio::test]
async fn a_refusal_owes_nothing_on_a_cluster_or_with_a_wait_for_replicas() {
    let (server, cluster) = tokio::join!(logged().start(), Cluster::start(logged()));
    for (url, replicas) in [(server.url(), 1), (cluster.url(), 0), (cluster.url(), 1)] {
        let redis = Redis::builder().timeout(ms(1000)).connect(url).await.unwrap();
        let store = RedisStore::new(redis.clone()).await.unwrap().wait_for_replicas(replicas);
        let causes = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
        let heard = causes.clone();
        let calls = Idempotency::new("charge", store)
            .listener(move |event| heard.lock().unwrap().extend(event.cause.clone()));
        for node in cluster.nodes.iter().chain([&server]) {
            node.execute(&["CONFIG", "SET", "min-replicas-to-write", "1"]).await;
        }
        for number in 0..5 {
            let refused = charge(&calls, number).await;
            assert!(matches!(refused, Err(Error::Store(StoreError::NotSent(_)))), "{refused:?}");
        }
        calls.shutdown().await;
        assert!(redis.connections() <= 1);
        let causes = causes.lock().unwrap();
        assert!(causes.len() == 5 && causes[0].contains("NOREPLICAS"), "{causes:?}");
    }
}
