use std::{
    future::poll_fn,
    pin::pin,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    task::Poll,
    time::Duration,
};

use staunch_lock::Error;
use testkit::{Proxy, RedisConfig, RedisServer, Sentinel, wait_for, wait_until};

use crate::{LONG, connect};

const LEASE: Duration = Duration::from_secs(2);

#[tokio::test]
async fn the_lease_is_renewed_while_the_guard_lives_even_with_memory_full() {
    let server = RedisServer::start().await;
    let locks = connect(server.url()).await.lease(LEASE);
    let guard = locks.try_acquire("a").await.unwrap();
    server.execute(&["CONFIG", "SET", "maxmemory", "1"]).await;
    wait_until("more than a lease of renewals", || async { server.calls("pexpire").await >= 4 })
        .await;
    assert!(guard.is_held());
    guard.release().await.unwrap();
}

#[tokio::test]
async fn an_acquire_dropped_at_any_await_leaves_the_lock_free_and_nothing_renewing() {
    let server = RedisServer::start().await;
    let locks = connect(server.url()).await.lease(LEASE);
    for polls in 1.. {
        // Without its script, an acquisition has more awaits.
        server.execute(&["SCRIPT", "FLUSH"]).await;
        let finished = {
            let (mut acquire, mut left) = (pin!(locks.acquire("a", LONG)), polls);
            poll_fn(|cx| {
                if left == 0 {
                    return Poll::Ready(false);
                }
                left -= 1;
                acquire.as_mut().poll(cx).map(|guard| guard.is_ok())
            })
            .await
        };
        locks.acquire("a", LONG).await.unwrap().release().await.unwrap();
        if finished {
            assert!(polls > 2);
            break;
        }
    }
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    // The handle's connection and its two queues.
    wait_until("every other task to end", || async { tasks() == 3 }).await;
}

#[tokio::test]
async fn a_holder_whose_renewals_are_blocked_is_told_first_and_cannot_release_its_successor() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 0).await;
    let cut_off = connect(server.url_via(proxy.port())).await.lease(LEASE);
    let locks = connect(server.url()).await;
    let old = cut_off.try_acquire("a").await.unwrap();
    proxy.stall();
    let told = AtomicBool::new(false);
    let ((), new) = tokio::join!(
        biased;
        async {
            old.lost().await;
            told.store(true, SeqCst);
        },
        async {
            let new = locks.acquire("a", LONG).await.unwrap();
            assert!(told.load(SeqCst) && !old.is_held());
            new
        },
    );
    assert!(new.fence() > old.fence());
    proxy.restore();
    assert!(matches!(old.release().await, Err(Error::Lost)));
    assert!(matches!(locks.try_acquire("a").await, Err(Error::Busy)));
    new.release().await.unwrap();
}

#[tokio::test]
async fn work_is_cancelled_when_redis_forgets_its_lock() {
    let server = RedisServer::start().await;
    let locks = connect(server.url()).await.lease(LEASE);
    let work = |_| async {
        server.execute(&["FLUSHALL"]).await;
        std::future::pending::<()>().await
    };
    assert!(matches!(locks.run("a", LONG, work).await, Err(Error::Lost)));

    let guard = locks.try_acquire("b").await.unwrap();
    server.execute(&["FLUSHALL"]).await;
    assert!(matches!(guard.release().await, Err(Error::Lost)));
}

#[tokio::test]
async fn releases_that_share_a_call_each_free_only_their_own_lock() {
    let server = RedisServer::start().await;
    let locks = connect(server.url()).await;
    let mut guards = Vec::new();
    for name in ["a", "b", "c", "d", "e"] {
        guards.push(locks.try_acquire(name).await.unwrap());
    }
    server.execute(&["DEL", "staunch:lock:{0}:b", "staunch:lock:{0}:d"]).await;
    let successor = locks.try_acquire("d").await.unwrap();
    let released =
        futures_util::future::join_all(guards.into_iter().map(|guard| guard.release())).await;
    assert_eq!(
        Vec::from_iter(released.iter().map(Result::is_ok)),
        [true, false, true, false, true]
    );
    assert_eq!(server.query::<Vec<String>>(&["KEYS", "*lock*"]).await, ["staunch:lock:{0}:d"]);
    successor.release().await.unwrap();
}

#[tokio::test]
async fn work_that_wakes_from_a_pause_longer_than_its_lease_takes_no_step() {
    let server = RedisServer::start().await;
    let locks = connect(server.url()).await.lease(LEASE);
    let work = |_| async {
        std::thread::sleep(LEASE);
        tokio::task::yield_now().await;
        panic!("the work went on");
    };
    assert!(matches!(locks.run("a", LONG, work).await, Err(Error::Lost)));
}

#[tokio::test]
async fn fences_rise_after_redis_restarts_empty_and_when_its_clock_is_behind() {
    let mut server = RedisServer::start().await;
    let locks = connect(server.url()).await;
    let before = locks.run("a", LONG, |fence| async move { fence }).await.unwrap();
    server.restart().await;
    assert!(locks.run("a", LONG, |fence| async move { fence }).await.unwrap() > before);

    let ahead = before + 3_600_000_000;
    server.execute(&["SET", "staunch:fence:{0}", &ahead.to_string()]).await;
    assert_eq!(locks.try_acquire("a").await.unwrap().fence(), ahead + 1);
}

#[tokio::test]
async fn lost_replies_change_nothing_and_an_outage_is_not_busy() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 0).await;
    let locks = connect(server.url_via(proxy.port())).await;
    locks.run("load the scripts", LONG, |_| async {}).await.unwrap();
    proxy.drop_next_reply();
    let guard = locks.try_acquire("a").await.unwrap();
    proxy.drop_next_reply();
    guard.release().await.unwrap();
    assert_eq!(proxy.dropped_replies(), 2);

    let guard = locks.try_acquire("a").await.unwrap();
    proxy.cut();
    assert!(matches!(locks.acquire("b", LEASE / 10).await, Err(Error::Store(_))));
    assert!(matches!(guard.release().await, Err(Error::Store(_))));
    proxy.restore();
    connect(server.url())
        .await
        .acquire("a", Duration::from_secs(20))
        .await
        .unwrap()
        .release()
        .await
        .unwrap();
}

#[tokio::test]
async fn a_lock_that_replicas_acknowledged_survives_a_failover() {
    let mut servers = Sentinel::start(RedisConfig::new()).await;
    let locks = connect(servers.url()).await.wait_for_replicas(1).lease(Duration::from_secs(300));
    let guard = locks.try_acquire("a").await.unwrap();
    servers.fail_over().await;
    let other = wait_for("the new primary", || async {
        Some(locks.try_acquire("a").await).filter(|got| !matches!(got, Err(Error::Store(_))))
    });
    assert!(matches!(other.await, Err(Error::Busy)));
    guard.release().await.unwrap();
}

#[tokio::test]
async fn work_that_finishes_after_its_lock_has_gone_is_told_so() {
    let server = testkit::RedisServer::start().await;
    let locks =
        staunch_lock::Locks::new(staunch_redis::Redis::connect(server.url()).await.unwrap());
    let outcome = locks.run("store", Duration::ZERO, |_| server.execute(&["FLUSHALL"])).await;
    assert!(matches!(outcome, Err(Error::Lost)), "{outcome:?}");
}

#[tokio::test]
async fn run_says_lost_when_another_held_the_lock_across_a_restart() {
    let mut server = RedisServer::start().await;
    let (here, there) = (connect(server.url()).await, connect(server.url()).await);
    let work = async |_| {
        server.restart().await;
        there.run("a", LONG, async |_| ()).await.unwrap();
    };
    assert!(matches!(here.run("a", LONG, work).await, Err(Error::Lost)));
}

#[tokio::test]
async fn a_wait_and_a_run_outlast_a_short_outage() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 0).await;
    let locks = connect(server.url_via(proxy.port())).await;
    let restore = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        proxy.restore();
    };
    let held = locks.run("a", LONG, async |_| proxy.cut());
    let (held, waited, ()) = tokio::join!(held, locks.run("a", LONG, async |_| ()), restore);
    assert!(held.is_ok() && waited.is_ok(), "{held:?} {waited:?}");
}

#[tokio::test]
async fn waiters_outlast_a_server_that_freezes() {
    let mut server = RedisServer::start().await;
    let (holder, other) = (connect(server.url()).await, connect(server.url()).await);
    let guard = holder.try_acquire("a").await.unwrap();
    let freeze = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        server.pause();
        tokio::time::sleep(Duration::from_secs(3)).await;
        server.resume();
        drop(guard);
    };
    tokio::join!(other.run("a", LONG, async |_| ()), freeze).0.unwrap();
}
