use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use staunch_core::{Deadline, Stop};
use staunch_lock::{Error, Locks};
use testkit::{Cluster, Proxy, RedisConfig, RedisServer};

use crate::{LONG, connect};

async fn contract(locks: Locks) {
    let short = Duration::from_millis(20);
    let first = locks.try_acquire("a").await.unwrap();
    assert!(first.is_held());
    assert!(matches!(locks.try_acquire("a").await, Err(Error::Busy)));
    assert!(matches!(locks.acquire("a", short).await, Err(Error::Busy)));
    let hurried = Deadline::after(short).scope(locks.acquire("a", Duration::MAX)).await;
    assert!(matches!(hurried, Err(Error::Stopped(Stop::DeadlineExceeded))));

    let names = ["A", "a ", "{a}", "}{", "a:b", "a%3Ab", "é\0\n", &"x".repeat(1024)];
    let others = join_all(names.map(|name| locks.try_acquire(name))).await;
    assert!(others.iter().all(Result::is_ok));
    for name in ["", &"x".repeat(1025)] {
        assert!(matches!(locks.try_acquire(name).await, Err(Error::Invalid(_))));
    }

    let fence = first.fence();
    first.release().await.unwrap();
    let second = locks.try_acquire("a").await.unwrap();
    assert!(second.fence() > fence);
    drop(second);
    // Shorter than the lease, so only the drop can have freed it.
    locks.acquire("a", Duration::from_secs(20)).await.unwrap().release().await.unwrap();

    let log = Arc::new(Mutex::new(Vec::new()));
    let turns = (0..20).map(|_| {
        let (locks, log) = (locks.clone(), Arc::clone(&log));
        tokio::spawn(async move {
            let work = |fence| async move {
                log.lock().unwrap().push(fence);
                tokio::task::yield_now().await;
                log.lock().unwrap().push(fence);
            };
            locks.run("a", LONG, work).await.unwrap();
        })
    });
    join_all(turns).await.into_iter().for_each(Result::unwrap);
    let mut log = log.lock().unwrap();
    assert!(log.is_sorted());
    log.dedup();
    assert_eq!(log.len(), 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_contract_holds_in_process() {
    contract(Locks::in_process()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_contract_holds_on_redis() {
    let server = RedisServer::start().await;
    contract(connect(server.url()).await).await;
}

#[tokio::test]
async fn the_contract_holds_on_valkey() {
    if !testkit::valkey_is_left_out() {
        let server = RedisConfig::new().valkey().start().await;
        contract(connect(server.url()).await).await;
    }
}

#[tokio::test]
async fn the_contract_holds_on_a_cluster_and_a_lock_moves_with_its_slot() {
    let cluster = Cluster::start(RedisConfig::new()).await;
    let locks = connect(cluster.url()).await;
    contract(locks.clone()).await;

    let guard = locks.try_acquire("a").await.unwrap();
    // Pinned, because processes of two releases must find each other's locks.
    let slot = cluster.slot_of("staunch:lock:{44}:a").await;
    let owner = &cluster.nodes[cluster.owner_of(slot).await];
    assert!(owner.query::<bool>(&["EXISTS", "staunch:lock:{44}:a"]).await);
    cluster.move_slot(slot).await;
    assert!(matches!(locks.try_acquire("a").await, Err(Error::Busy)));
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_lock_and_its_release_are_two_round_trips() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 0).await;
    let locks = connect(server.url_via(proxy.port())).await;
    locks.run("load the scripts", LONG, |_| async {}).await.unwrap();
    let before = proxy.round_trips();
    locks.run("a", LONG, |_| async {}).await.unwrap();
    assert_eq!(proxy.round_trips() - before, 2);
}

/// The benchmark does the same with a million names.
#[tokio::test]
async fn many_names_locked_once_each_leave_one_key_behind() {
    let server = RedisServer::start().await;
    let locks = &connect(server.url()).await;
    join_all((0..200).map(|caller| async move {
        for n in 0..100 {
            locks.run(&format!("{caller}-{n}"), LONG, |_| async {}).await.unwrap();
        }
    }))
    .await;
    // Beside it is the log of recent releases, which expires.
    assert_eq!(server.query::<u32>(&["DBSIZE"]).await, 2);
    assert!(server.query::<i32>(&["TTL", "staunch:released:{0}"]).await > 0);
}

#[tokio::test]
async fn a_lease_that_makes_no_sense_is_named() {
    let server = RedisServer::start().await;
    for lease in [Duration::ZERO, Duration::MAX] {
        let error = connect(server.url()).await.lease(lease).try_acquire("a").await.unwrap_err();
        assert!(error.to_string().contains("`lease`"), "{error}");
    }
}

#[tokio::test]
async fn waiters_in_several_processes_are_served_in_order_without_polling() {
    let server = RedisServer::start().await;
    let processes = join_all((0..3).map(|_| connect(server.url()))).await;
    let (first, served) = (processes[0].try_acquire("a").await.unwrap(), &Mutex::new(Vec::new()));
    let wait = async |number: usize| {
        tokio::time::sleep(Duration::from_millis(50) * number as u32).await;
        let work = async |_| {
            served.lock().unwrap().push(number);
            tokio::time::sleep(Duration::from_millis(50)).await;
        };
        processes[[0, 1, 1, 2, 0][number % 5]].run("a", LONG, work).await.unwrap();
    };
    let release = async {
        tokio::time::sleep(Duration::from_millis(1100)).await;
        first.release().await.unwrap();
    };
    let began = std::time::Instant::now();
    tokio::join!(join_all((0..20).map(wait)), release);
    assert_eq!(*served.lock().unwrap(), Vec::from_iter(0..20));
    // A few for each waiter, and a heartbeat for each process.
    assert!(server.calls("hset").await < 20 * 5 + 6 * began.elapsed().as_secs());
}

#[tokio::test]
async fn a_waiter_that_has_left_is_passed_over() {
    let server = RedisServer::start().await;
    let (here, there) = (connect(server.url()).await, connect(server.url()).await);
    let held = here.try_acquire("a").await.unwrap();
    assert!(matches!(there.acquire("a", Duration::from_millis(50)).await, Err(Error::Busy)));
    let is_gone = || async { !server.query::<bool>(&["EXISTS", "staunch:waiting:{0}:a"]).await };
    testkit::wait_until("it to leave", is_gone).await;
    held.release().await.unwrap();
    here.try_acquire("a").await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_server_that_evicts_is_refused() {
    let server =
        RedisConfig::new().set("maxmemory", "100mb").set("maxmemory-policy", "allkeys-lru");
    let server = server.start().await;
    let locks = connect(server.url()).await;
    assert!(locks.acquire("a", LONG).await.unwrap_err().to_string().contains("noeviction"));
    locks.allow_eviction().try_acquire("a").await.unwrap().release().await.unwrap();
}
