use std::{io, time::Duration};

use staunch_idempotency::{
    Error, Idempotency, RedisConnectError, RedisStore, StateMachine, StoreError, testing,
};
use staunch_redis::Redis;
use testkit::{Cluster, Proxy, RedisConfig, RedisServer, Sentinel, wait_for, worker};

use crate::{cases, support::*};

/// With a sync each second, a busy disk can hold up the server for longer than a call may take.
fn logged() -> RedisConfig {
    RedisConfig::new().set("appendonly", "yes").set("appendfsync", "no")
}

async fn check(store: RedisStore) {
    tokio::join!(cases::all(store.clone()), testing::check_machine_store(store));
}

async fn charges(url: String) -> Idempotency {
    Idempotency::new("charge", RedisStore::connect(url).await.unwrap())
}

#[tokio::test]
async fn every_case_holds_on_one_server() {
    let server = logged().start().await;
    check(RedisStore::connect(server.url()).await.unwrap()).await;
}

#[tokio::test]
async fn every_case_holds_on_valkey() {
    if testkit::valkey_is_left_out() {
        return;
    }
    let server = logged().valkey().start().await;
    check(RedisStore::connect(server.url()).await.unwrap()).await;
}

#[tokio::test]
async fn every_case_holds_over_tls_with_a_password() {
    let server = logged().tls().password("sesame").start().await;
    let redis = Redis::builder().root_certificate(server.certificate()).connect(server.url()).await;
    check(RedisStore::new(redis.unwrap()).await.unwrap()).await;
}

#[tokio::test]
async fn every_case_holds_on_the_users_own_connection() {
    let server = logged().start().await;
    let settings = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    let client = redis::Client::open(server.url()).unwrap();
    let connection = client.get_multiplexed_async_connection_with_config(&settings).await.unwrap();
    check(RedisStore::new(Redis::from_connection(connection).await.unwrap()).await.unwrap()).await;
}

#[tokio::test]
async fn every_case_holds_on_a_cluster() {
    let cluster = Cluster::start(logged()).await;
    check(RedisStore::connect(cluster.url()).await.unwrap()).await;
}

#[tokio::test]
async fn every_case_holds_behind_sentinel_with_replica_acknowledgement() {
    let sentinel = Sentinel::start(logged()).await;
    check(RedisStore::connect(sentinel.url()).await.unwrap().wait_for_replicas(1)).await;
}

#[tokio::test]
async fn two_hundred_equal_requests_from_four_processes_run_once() {
    if let Some(url) = worker::orders() {
        return cases::make_fifty_equal_requests(RedisStore::connect(url).await.unwrap()).await;
    }
    let server = logged().start().await;
    let test = "redis::two_hundred_equal_requests_from_four_processes_run_once";
    cases::four_processes_run_once(test, &server.url()).await;
}

#[tokio::test]
async fn a_server_that_would_forget_is_refused_with_the_fix_and_the_opt_out() {
    let evicting = logged().set("maxmemory", "50mb").set("maxmemory-policy", "volatile-lru");
    for (config, fix) in [(RedisConfig::new(), "appendonly yes"), (evicting, "noeviction")] {
        let server = config.start().await;
        let error = RedisStore::connect(server.url()).await.unwrap_err();
        assert!(matches!(error, RedisConnectError::Forgetful(_)));
        assert!(error.to_string().contains(fix) && error.to_string().contains("allow_forgetful"));
    }
}

#[tokio::test]
async fn nothing_runs_on_a_claim_that_no_replica_has() {
    let server = logged().start().await;
    let store = RedisStore::connect(server.url()).await.unwrap().wait_for_replicas(1);
    let calls = Idempotency::new("charge", store);
    assert!(matches!(replayed(&calls, &key()).await, Err(Error::Store(_))));
    calls.shutdown().await;
    assert_eq!(status(&calls, &key()).await, None);
}

#[tokio::test]
async fn a_full_server_refuses_new_keys_but_records_and_replays() {
    let (server, runs) = (logged().start().await, Runs::default());
    let calls = charges(server.url()).await;
    let work = || async {
        server.execute(&["CONFIG", "SET", "maxmemory", "1"]).await;
        runs.run().await
    };
    assert!(calls.run(&key(), work).await.unwrap().recorded);
    assert_eq!(replayed(&calls, &key()).await.unwrap(), 1);
    assert!(matches!(replayed(&calls, &key_of(2)).await, Err(Error::Store(StoreError::Full))));
}

#[tokio::test]
async fn a_first_call_takes_two_round_trips_and_a_replay_one() {
    let (server, runs) = (logged().start().await, Runs::default());
    let proxy = Proxy::start(server.port(), 0).await;
    let calls = charges(server.url_via(proxy.port())).await;
    calls.run(&key_of("loads the scripts"), || runs.run()).await.unwrap();
    for trips in [2, 1] {
        let before = proxy.round_trips();
        calls.run(&key(), || runs.run()).await.unwrap();
        assert_eq!(proxy.round_trips() - before, trips);
    }
}

#[tokio::test]
async fn lost_replies_to_a_claim_and_a_completion_change_nothing() {
    let (server, runs) = (logged().start().await, Runs::default());
    let proxy = Proxy::start(server.port(), 0).await;
    let calls = charges(server.url_via(proxy.port())).await;
    calls.run(&key_of("loads the scripts"), || runs.run()).await.unwrap();
    proxy.drop_next_reply();
    let work = || {
        proxy.drop_next_reply();
        runs.run()
    };
    let outcome = calls.run(&key(), work).await.unwrap();
    assert_eq!((outcome.value, outcome.replayed, outcome.recorded), (2, false, true));
    assert_eq!(proxy.dropped_replies(), 2);
}

#[tokio::test]
async fn a_server_that_dies_after_the_work_gets_the_result_when_it_is_back() {
    let (mut server, runs, key) =
        (RedisConfig::new().durable().start().await, Runs::default(), key());
    let calls = charges(server.url()).await;
    let work = || {
        server.kill();
        runs.run()
    };
    assert_eq!(
        calls.run(&key, work).await.map(|first| (first.value, first.recorded)).unwrap(),
        (1, false)
    );
    server.restart().await;
    assert_eq!(wait_for("the replay", || async { replayed(&calls, &key).await.ok() }).await, 1);
}

#[tokio::test]
async fn the_longest_settings_do_not_overflow() {
    let server = logged().start().await;
    let calls = charges(server.url())
        .await
        .window(Duration::MAX)
        .lease(Duration::MAX)
        .max_wait(Duration::MAX);
    let calls = calls
        .settle_after(Duration::MAX)
        .store_timeout(Duration::MAX)
        .detached_timeout(Duration::MAX);
    put_in_doubt(&calls, &key()).await;
    let work = |_| async { io::Result::Ok(1) };
    assert!(calls.safe_to_rerun().run_detached(&key(), work).await.unwrap().recorded);
}

#[tokio::test]
async fn the_stored_layout_is_the_documented_one_and_a_later_one_is_left_alone() {
    let server = RedisServer::start().await;
    let store = RedisStore::allow_forgetful(Redis::connect(server.url()).await.unwrap());
    let (calls, key, runs) =
        (Idempotency::new("charge", store.clone()), key_of("{17}").scope("a:b"), Runs::default());
    let name = "staunch:idem:charge:a%3Ab:%7B17%7D";
    let stored = || async {
        let bytes: Vec<u8> = server.query(&["GET", name]).await;
        assert_eq!(bytes[18..50], *key.fingerprint().digest());
        [&bytes[..2], &bytes[50..]].concat()
    };
    put_in_doubt(&calls, &key).await;
    let detail = b"\x01\x0c\t\x05cause\t\x06Failed\t\x07failure\x03\t\x04note\x03\
                   \t\x0dsaw_no_effect\x02\t\x08in_steps\x01\t\x05reply\x03\r";
    assert_eq!(stored().await, [b"\x02p2592000000 ", &detail[..]].concat());
    calls.safe_to_rerun().run(&key, || runs.run()).await.unwrap();
    assert_eq!(stored().await, b"\x01v\x01\x11");
    server.execute(&["SETRANGE", name, "0", "\x03"]).await;
    assert!(matches!(replayed(&calls, &key).await, Err(Error::Store(StoreError::Unreadable))));
    assert_eq!(stored().await, b"\x03v\x01\x11");

    StateMachine::builder("order", "new").build(store).unwrap().start("17").await.unwrap();
    let position: Vec<u8> = server.query(&["GET", "staunch:state:order:17"]).await;
    assert_eq!((&position[..5], position.len()), (&b"\x01\x03new"[..], 21));
}

#[tokio::test]
async fn a_waiting_duplicate_whose_store_dies_is_not_told_that_nothing_ran() {
    let mut server = RedisConfig::new().set("appendonly", "yes").start().await;
    let calls = Idempotency::new("charge", RedisStore::connect(server.url()).await.unwrap());
    let (key, (started, has_started)) = (key(), tokio::sync::oneshot::channel());
    let first = calls.run(&key, || async {
        started.send(()).unwrap();
        std::future::pending::<std::io::Result<u32>>().await
    });
    let duplicate = async {
        has_started.await.unwrap();
        let kill = async {
            testkit::wait_until("its second look", || async { server.calls("mget").await >= 3 })
                .await;
            server.kill();
        };
        tokio::join!(replayed(&calls, &key), kill).0
    };
    tokio::select! {
        _ = first => unreachable!(),
        outcome = duplicate => assert!(outcome.unwrap_err().may_have_taken_effect()),
    }
}
