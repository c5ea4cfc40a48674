//! Shared limits when Redis, or a process, goes away.

use std::sync::{Arc, Mutex};

use staunch::{Bulkhead, Limiter, RateLimit, Stop, events::What, redis::Redis};
use testkit::{Proxy, RedisConfig, RedisServer, wait_for, wait_until};
use tokio::time::{Instant, sleep};

use crate::{HOUR, SECOND, connect, passed};

/// Processes that have had the heartbeats by which they count each other.
async fn fleet<const N: usize>(server: &RedisServer, limit: &RateLimit) -> [Limiter; N] {
    let mut fleet = Vec::new();
    for _ in 0..N {
        fleet.push(limit.clone().shared(&connect(server.url()).await).build("api").unwrap());
    }
    let enough = server.calls("zcard").await + 4 * N as u64;
    wait_until("they have counted each other", async || server.calls("zcard").await >= enough)
        .await;
    fleet.try_into().unwrap()
}

/// Waits until `limiter` may go beyond its share again, which it tries on keys of its own.
async fn wait_for_return(limiter: &Limiter, whole: u32) {
    let fresh_key = || limiter.for_key(&format!("{:?}", Instant::now())).costing(whole);
    let passes_twice = async || {
        // On a share, one call of this cost can pass, but a second never does.
        let (first, again) = (fresh_key(), |it: &Limiter| it.costing(whole));
        let second = again(&first);
        let passed = first.acquire().await.is_ok();
        first.settle(0);
        staunch::shutdown().await;
        passed && second.acquire().await.is_ok()
    };
    wait_until("the limit is whole again", passes_twice).await;
}

#[tokio::test]
async fn without_redis_each_keeps_to_its_share_and_redis_is_told_afterwards() {
    for config in [RedisConfig::new(), RedisConfig::new().durable()] {
        let mut server = config.start().await;
        let heard = Arc::new(Mutex::new(Vec::new()));
        let log = heard.clone();
        let limit =
            RateLimit::new(90, HOUR).listener(move |event| log.lock().unwrap().push(event.clone()));
        let [a, b, c] = fleet(&server, &limit).await;
        server.kill();
        assert_eq!((passed(&a, 100).await, passed(&b.for_key("acme"), 10).await), (30, 10));
        assert_eq!(passed(&c.for_key("other"), 100).await, 30);
        let failure = heard.lock().unwrap()[0].clone();
        assert_eq!(failure.what, What::StoreFailed { operation: "share" });
        assert!(failure.cause.is_some());

        server.restart().await;
        wait_for_return(&c, 90).await;
        assert_eq!((passed(&c, 100).await, passed(&c.for_key("acme"), 100).await), (60, 80));
    }
}

#[tokio::test]
async fn counts_that_redis_loses_are_given_to_it_again() {
    let server = RedisServer::start().await;
    let [a, b] = fleet(&server, &RateLimit::new(100, HOUR).strict()).await;
    assert_eq!((passed(&a, 70).await, passed(&b, 10).await), (70, 10));
    server.execute(&["FLUSHALL"]).await;
    assert_eq!(passed(&b, 100).await, 0);
    wait_for_return(&b, 100).await;
    assert_eq!(passed(&b, 100).await, 20);
}

#[tokio::test]
async fn an_outage_that_loses_nothing_counts_nothing_twice() {
    let mut server = RedisConfig::new().durable().start().await;
    let [a] = fleet(&server, &RateLimit::new(100, HOUR).strict()).await;
    assert_eq!(passed(&a, 40).await, 40);
    server.kill();
    assert_eq!(passed(&a, 10).await, 0);
    server.restart().await;
    wait_for_return(&a, 100).await;
    assert_eq!(passed(&a, 100).await, 60);
}

#[tokio::test]
async fn a_cost_that_is_settled_in_an_outage_reaches_redis_afterwards() {
    let server = RedisServer::start().await;
    let [a] = fleet(&server, &RateLimit::new(100, HOUR).strict()).await;
    let questions = [("less", 90, 10), ("more", 10, 90)]
        .map(|(key, estimate, cost)| (a.for_key(key).costing(estimate), cost));
    for (question, _) in &questions {
        question.acquire().await.unwrap().success();
    }
    server.execute(&["CONFIG", "SET", "min-replicas-to-write", "1"]).await;
    assert_eq!(a.acquire().await.unwrap_err(), Stop::LimitStoreAway);
    questions.into_iter().for_each(|(question, cost)| question.settle(cost));
    server.execute(&["CONFIG", "SET", "min-replicas-to-write", "0"]).await;
    wait_for_return(&a, 100).await;
    assert_eq!(
        (passed(&a.for_key("less"), 100).await, passed(&a.for_key("more"), 100).await),
        (90, 10)
    );
}

#[tokio::test]
async fn calls_that_are_refused_in_a_stall_are_not_charged_when_it_ends() {
    let mut server = RedisServer::start().await;
    let [a] = fleet(&server, &RateLimit::new(100, HOUR).strict()).await;
    assert_eq!(passed(&a, 1).await, 1);
    server.pause();
    assert!(
        futures_util::future::join_all((0..60).map(|_| a.acquire()))
            .await
            .iter()
            .all(Result::is_err)
    );
    sleep(SECOND / 2).await;
    server.resume();
    wait_for_return(&a, 100).await;
    assert_eq!(passed(&a, 100).await, 99);
}

#[tokio::test]
async fn a_share_of_less_than_one_call_is_a_call_less_often() {
    let mut server = RedisServer::start().await;
    let [a] = fleet(&server, &RateLimit::new(5, HOUR).processes(20)).await;
    server.kill();
    assert_eq!(passed(&a, 10).await, 1);
}

#[tokio::test]
async fn a_process_that_never_reached_redis_has_a_share_only_if_it_is_told_the_fleets_size() {
    let mut server = RedisServer::start().await;
    server.kill();
    let limit = RateLimit::new(100, HOUR).shared(&Redis::connect_lazy(server.url()).unwrap());
    assert_eq!(passed(&limit.clone().build("api").unwrap(), 100).await, 0);
    assert_eq!(passed(&limit.processes(4).build("api").unwrap(), 100).await, 25);
}

#[tokio::test]
async fn a_redis_that_hangs_or_refuses_writes_is_away_too() {
    for hangs in [true, false] {
        let mut server = RedisServer::start().await;
        let [a, _b] = fleet(&server, &RateLimit::new(100, HOUR)).await;
        match hangs {
            true => server.pause(),
            false => server.execute(&["CONFIG", "SET", "min-replicas-to-write", "1"]).await,
        }
        assert_eq!(passed(&a, 1000).await, 50);
    }
}

#[tokio::test]
async fn a_live_holder_keeps_its_slot_and_a_dead_ones_comes_back() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 1).await;
    let start =
        async |url| Bulkhead::new(2).queue(0).shared(&connect(url).await).build("api").unwrap();
    let (dead, live) = (start(server.url_via(proxy.port())).await, start(server.url()).await);
    let other = start(server.url()).await;
    let _held = (live.acquire().await.unwrap(), dead.acquire().await.unwrap());
    proxy.cut();
    assert_eq!(other.acquire().await.unwrap_err(), Stop::at_capacity(None));
    let _freed = wait_for("the lease has run out", async || other.acquire().await.ok()).await;
    // Had the live holder not renewed its lease, that would have run out first.
    sleep(SECOND).await;
    assert_eq!(other.acquire().await.unwrap_err(), Stop::at_capacity(None));
}

#[test]
fn a_limiter_outlives_the_runtime_that_made_it() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (keeper, first) = (runtime(), runtime());
    let server = keeper.block_on(RedisServer::start());
    let redis = first.block_on(connect(server.url()));
    let limiter = RateLimit::new(10, HOUR).shared(&redis).build("api").unwrap();
    assert_eq!(first.block_on(passed(&limiter, 4)), 4);
    drop(first);
    assert_eq!(runtime().block_on(passed(&limiter, 10)), 6);
}
