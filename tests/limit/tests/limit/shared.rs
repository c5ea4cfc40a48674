//! Shared limits on a healthy Redis.

use std::{future::ready, time::Duration};

use futures_util::future::join_all;
use staunch::{Bulkhead, Deadline, Limiter, Policies, PolicyFile, RateLimit, Stop};
use testkit::{Cluster, Proxy, RedisConfig, RedisServer, valkey_is_left_out, wait_until};
use tokio::time::{sleep, timeout};

use crate::{HOUR, SECOND, connect, passed};

async fn rate(url: String, limit: RateLimit) -> Limiter {
    limit.shared(&connect(url).await).build("api").unwrap()
}

async fn slots(url: String, bulkhead: Bulkhead) -> Limiter {
    bulkhead.shared(&connect(url).await).build("api").unwrap()
}

async fn processes_share_limits_by_name_and_key(url: String) {
    let limit = || rate(url.clone(), RateLimit::new(50, HOUR).strict());
    let (a, b) = (limit().await, limit().await);
    let both = async |key: &str| {
        let keyed = [a.for_key(key), b.for_key(key)];
        let calls = keyed.iter().cycle().take(200).map(Limiter::acquire);
        join_all(calls).await.iter().flatten().count()
    };
    for key in ["acme", "", "a:{b}", "processes", "used"] {
        assert_eq!(both(key).await, 50, "{key:?}");
    }
    assert_eq!((passed(&a, 30).await, passed(&b, 30).await), (30, 20));
    let wait = a.acquire().await.unwrap_err().retry_after().unwrap();
    assert!(wait > HOUR - SECOND * 60 && wait < HOUR + SECOND * 60, "{wait:?}");

    let bulkhead = || slots(url.clone(), Bulkhead::new(1).queue(0));
    let (a, b) = (bulkhead().await, bulkhead().await);
    let held = a.for_key("acme").acquire().await.unwrap();
    assert_eq!(b.for_key("acme").acquire().await.unwrap_err(), Stop::at_capacity(None));
    assert_eq!((passed(&b.for_key("other"), 3).await, a.for_key("acme").in_flight()), (3, 1));
    drop(held);
    wait_until("the slot is free", async || b.for_key("acme").acquire().await.is_ok()).await;
}

#[tokio::test]
async fn on_redis_valkey_and_a_cluster() {
    let (server, cluster) = tokio::join!(RedisServer::start(), Cluster::start(RedisConfig::new()));
    processes_share_limits_by_name_and_key(server.url()).await;
    processes_share_limits_by_name_and_key(cluster.url()).await;
    if !valkey_is_left_out() {
        let valkey = RedisConfig::new().valkey().start().await;
        processes_share_limits_by_name_and_key(valkey.url()).await;
    }
}

#[tokio::test]
async fn a_settled_cost_reaches_the_other_processes_once_though_its_reply_is_lost() {
    let server = RedisServer::start().await;
    let proxy = Proxy::start(server.port(), 1).await;
    for limit in [RateLimit::new(100, HOUR), RateLimit::new(100, HOUR).strict()] {
        let a = rate(server.url_via(proxy.port()), limit.clone()).await;
        let b = rate(server.url(), limit).await;
        for (key, true_cost, loses_reply) in
            [("less", 10, false), ("more", 55, false), ("lost", 25, true)]
        {
            assert_eq!(passed(&b.for_key(key), 20).await, 20);
            let question = a.for_key(key).costing(40);
            question.acquire().await.unwrap().success();
            if loses_reply {
                proxy.drop_next_reply();
            }
            question.settle(true_cost);
            staunch::shutdown().await;
            assert_eq!(passed(&b.for_key(key), 100).await, 80 - true_cost, "{key}");
        }
    }
    assert_eq!(proxy.dropped_replies(), 2);
}

#[tokio::test]
async fn an_average_comes_back_bit_by_bit_and_a_new_window_applies_at_once() {
    let server = RedisServer::start().await;
    let average = rate(server.url(), RateLimit::new(20, HOUR)).await;
    assert_eq!(passed(&average, 30).await, 20);
    let wait = average.acquire().await.unwrap_err().retry_after().unwrap();
    assert!(wait > SECOND * 120 && wait <= SECOND * 180, "{wait:?}");

    let strict = async |per| rate(server.url(), RateLimit::new(20, per).strict()).await;
    assert_eq!(passed(&strict(HOUR).await, 30).await, 20);
    let corrected = strict(SECOND).await;
    wait_until("the shorter window", async || corrected.acquire().await.is_ok()).await;
}

#[tokio::test]
async fn a_large_call_that_is_refused_does_not_hold_up_small_ones() {
    let server = RedisServer::start().await;
    let limiter = rate(server.url(), RateLimit::new(100, HOUR)).await;
    let costing = async |cost| limiter.costing(cost).acquire().await.is_ok();
    assert_eq!(join_all([60, 60, 30].map(costing)).await[..2], [true, false]);
    staunch::shutdown().await;
    assert!(!costing(60).await && costing(5).await);
    assert_eq!(limiter.costing(101).acquire().await.unwrap_err(), Stop::cost_too_high(101, 100));
}

#[tokio::test]
async fn a_flood_of_refused_calls_does_not_reach_redis() {
    let server = RedisServer::start().await;
    let limiter = rate(server.url(), RateLimit::new(10, HOUR)).await;
    assert_eq!(passed(&limiter, 20_000).await, 10);
    assert!(server.calls("evalsha").await < 200);
}

#[tokio::test]
async fn waiters_pass_in_order_and_those_who_leave_hold_nothing() {
    let server = RedisServer::start().await;
    let limit = RateLimit::new(2, SECOND / 5).max_wait(SECOND * 60);
    let limiters =
        [rate(server.url(), limit).await, slots(server.url(), Bulkhead::new(2).queue(50)).await];
    for limiter in &limiters {
        let order = std::sync::Mutex::new(Vec::new());
        let call = async |number: u64| {
            let work = || async {
                order.lock().unwrap().push(number);
                sleep(Duration::from_millis(20)).await;
                std::io::Result::Ok(())
            };
            // The odd ones leave at every stage, from before Redis answers to while they run.
            let patience = if number % 2 == 1 { Duration::from_micros(number * 700) } else { HOUR };
            timeout(patience, limiter.call(work)).await.map(Result::unwrap).is_ok()
        };
        let finished = join_all((0..20).map(call)).await;
        assert!(finished.iter().step_by(2).all(|finished| *finished));
        assert!(order.lock().unwrap().is_sorted(), "{order:?}");
    }
    let other = slots(server.url(), Bulkhead::new(2)).await;
    let held = [other.acquire().await.unwrap(), other.acquire().await.unwrap()];
    let late = Deadline::after(SECOND / 10).run(limiters[1].acquire()).await;
    assert!(matches!(late.flatten(), Err(Stop::DeadlineExceeded | Stop::AtCapacity { .. })));
    drop(held);
}

#[tokio::test]
async fn a_busy_process_does_not_keep_every_slot_from_another() {
    let server = RedisServer::start().await;
    for limit in [1, 8] {
        let bulkhead = || slots(server.url(), Bulkhead::new(limit).queue(100));
        let (busy, other) = (bulkhead().await.for_key(&limit.to_string()), bulkhead().await);
        let press = async |_| loop {
            let _permit = busy.acquire().await.unwrap();
            sleep(Duration::from_millis(10)).await;
        };
        let arrives_later = async {
            wait_until("the slots are taken", || ready(busy.in_flight() == limit)).await;
            other.for_key(&limit.to_string()).acquire().await.unwrap()
        };
        tokio::select! {
            _ = join_all((0..30).map(press)) => unreachable!(),
            _ = arrives_later => {}
        }
    }
}

const FILE: &str = "
    [sms]
    rate_limit = { calls = 6, per = '1h', strict = true, shared = true, processes = 2 }
    bulkhead = { limit = 4, shared = true }";

fn file(text: &str) -> PolicyFile {
    toml::from_str(text).unwrap()
}

#[tokio::test]
async fn a_file_shares_its_limits_and_keeps_their_counts_through_an_update() {
    let server = RedisServer::start().await;
    let start = async || Policies::new(file(FILE).shared_through(&connect(server.url()).await));
    let (a, b) = (start().await, start().await);
    let sent = async |policies: &Policies, calls| {
        let (policy, mut sent) = (policies.get("sms").unwrap().limits_for("acme"), 0);
        for _ in 0..calls {
            sent += u32::from(policy.call(|| ready(std::io::Result::Ok(()))).await.is_ok());
        }
        sent
    };
    assert_eq!((sent(&a, 4).await, sent(&b, 2).await, sent(&b, 2).await), (4, 2, 0));
    a.update(file(&FILE.replace("calls = 6", "calls = 9"))).unwrap();
    assert_eq!(sent(&a, 5).await, 3);
    a.update(file("sms = { rate_limit = { calls = 2, per = '1h' } }")).unwrap();
    assert_eq!(sent(&a, 5).await, 2);
}

#[tokio::test]
async fn a_shared_limit_with_no_redis_is_an_error_and_lets_nothing_through() {
    let policies = Policies::new(file(FILE));
    let error = policies.get("sms").unwrap_err().to_string();
    assert!(error.contains("call `shared_through`"), "{error}");
    assert_eq!(policies.all()[0].limiter().acquire().await.unwrap_err(), Stop::Misconfigured);

    let local = Policies::new(file(FILE).divided_among(3));
    assert_eq!(passed(local.get("sms").unwrap().limiter(), 6).await, 2);
    assert_eq!(local.update(file(FILE)).unwrap_err().to_string(), error);

    let redis = staunch::redis::Redis::connect_lazy("unix:///nonexistent/redis.sock").unwrap();
    let by_key = Bulkhead::new(1).shared(&redis).build_by_key::<u32>("api", 10).unwrap_err();
    assert!(by_key.to_string().contains("`for_key`"), "{by_key}");
}
