use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch::{
    Adaptive, Breaker, Bulkhead, Class, Deadline, Policy, RateLimit, Stop, breaker::State,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, error::Elapsed, sleep, timeout},
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_bulkhead_serves_its_queue_in_order_and_refuses_the_rest() {
    let (limiter, started) = (Bulkhead::new(2).queue(3).build("test").unwrap(), Instant::now());
    let calls = (0..7).map(|number| {
        let limiter = &limiter;
        async move {
            sleep(ms(number)).await;
            let work = || async {
                let began = started.elapsed().as_millis();
                sleep(ms(100)).await;
                Ok::<_, Class>(began)
            };
            limiter.call(work).await.map_err(|error| error.reason().unwrap())
        }
    });
    let full = Err(Stop::at_capacity(None));
    assert_eq!(join_all(calls).await, [Ok(0), Ok(1), Ok(100), Ok(101), Ok(200), full, full]);
    assert_eq!((limiter.in_flight(), limiter.waiting()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_leaves_at_its_deadline_its_longest_wait_or_when_dropped() {
    let limiter = Bulkhead::new(1).max_wait(secs(2)).build("test").unwrap();
    let (held, started) = (limiter.acquire().await.unwrap(), Instant::now());
    let left = Deadline::after(secs(1)).scope(limiter.acquire()).await;
    assert_eq!((left.unwrap_err(), started.elapsed()), (Stop::DeadlineExceeded, secs(1)));
    assert_eq!(
        (limiter.acquire().await.unwrap_err(), started.elapsed()),
        (Stop::at_capacity(None), secs(3))
    );
    assert!(matches!(timeout(ms(1), limiter.acquire()).await, Err(Elapsed { .. })));
    drop(held);
    assert_eq!((limiter.in_flight(), limiter.waiting()), (0, 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_slot_is_lost_or_doubled_under_threads_cancellation_and_resizing() {
    let settings = |limit| Policy::builder("test").bulkhead(Bulkhead::new(limit).queue(100));
    let (policy, inside) = (settings(4).build().unwrap(), Arc::new(Semaphore::new(4)));
    let workers = (0..16).map(|seed| {
        let (policy, inside) = (policy.clone(), inside.clone());
        tokio::spawn(async move {
            let mut rng = StdRng::seed_from_u64(seed);
            for _ in 0..1000 {
                let call = policy.call(|| async {
                    let _inside = inside.try_acquire().expect("never more than 4 at once");
                    tokio::task::yield_now().await;
                    Reply::Ok(1)
                });
                let yields = rng.random_range(0..6);
                let impatience = async {
                    for _ in 0..yields {
                        tokio::task::yield_now().await;
                    }
                };
                tokio::select! { _ = call => {}, () = impatience => {} }
                if seed == 0 {
                    policy.reconfigure(settings(rng.random_range(1..=4))).unwrap();
                }
            }
        })
    });
    futures_util::future::try_join_all(workers).await.unwrap();
    policy.reconfigure(settings(3).bulkhead(Bulkhead::new(3).queue(0))).unwrap();
    let permits = join_all((0..5).map(|_| policy.limiter().acquire())).await;
    assert_eq!(permits.iter().flatten().count(), 3);
}

#[tokio::test(start_paused = true)]
async fn time_in_the_queue_is_not_the_attempts_and_refusals_spare_the_breaker() {
    let settings =
        Policy::builder("test").timeout(secs(1)).attempt_timeout(ms(150)).breaker(Breaker::new());
    let policy = settings.bulkhead(Bulkhead::new(1).queue(20)).build().unwrap();
    let backend = Backend::new([(ms(100), Ok(1))]);
    let reasons = traffic(200, secs(10), || {
        let (policy, backend) = (policy.clone(), backend.clone());
        async move { policy.call(|| backend.call()).await.err()?.reason() }
    });
    let reasons = reasons.await;
    assert_eq!(reasons[..9], [None; 9]);
    let expected = [Stop::at_capacity(None), Stop::DeadlineExceeded];
    assert!(reasons.iter().flatten().all(|reason| expected.contains(reason)));
    assert_eq!(policy.circuit().state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_queued_while_the_breaker_opened_is_refused() {
    let policy =
        Policy::builder("test").breaker(Breaker::new()).bulkhead(Bulkhead::new(1)).build().unwrap();
    let backend = Backend::new([(ms(100), Ok(1))]);
    let open = async {
        sleep(ms(50)).await;
        policy.circuit().force_open();
    };
    let (_, second, ()) =
        tokio::join!(policy.call(|| backend.call()), policy.call(|| backend.call()), open);
    assert!(matches!(second.unwrap_err().reason(), Some(Stop::CircuitOpen { .. })));
    assert_eq!((backend.count(), policy.limiter().in_flight()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_allows_its_burst_and_says_when_to_come_back() {
    let limiter = RateLimit::per_second(10).burst(3).build("test").unwrap();
    for _ in 0..3 {
        let outcomes = join_all((0..6).map(|_| limiter.acquire())).await;
        assert_eq!(outcomes.iter().flatten().count(), 3);
        assert_eq!(outcomes[5].as_ref().unwrap_err().retry_after(), Some(ms(100)));
        sleep(ms(100)).await;
        assert!(limiter.acquire().await.is_ok());
        sleep(secs(60)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_can_queue_calls_whose_turn_will_come_in_time() {
    let rate = RateLimit::per_second(10).burst(1).max_wait(ms(300));
    let (policy, backend) =
        (Policy::builder("test").rate_limit(rate).build().unwrap(), Backend::instant([Ok(1)]));
    let outcomes = join_all((0..6).map(|_| policy.call(|| backend.call()))).await;
    assert_eq!(backend.calls(), [0, 100, 200, 300]);
    assert_eq!(outcomes[4].as_ref().unwrap_err().reason(), Some(Stop::rate_limited(ms(400))));

    let hurried = Deadline::after(ms(50)).scope(policy.call(|| backend.call())).await;
    assert_eq!((hurried.unwrap_err().retry_after(), backend.age()), (Some(ms(100)), 300));
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_passes_its_rate_and_no_more_however_small_its_burst() {
    let mut rng = StdRng::seed_from_u64(1);
    for rate in [7, 50, 300, 800, 5000, 20_000] {
        for (callers, max_wait) in [(1, secs(5)), (8, secs(5)), (1, ms(0))] {
            let settings = RateLimit::per_second(rate).burst(rng.random_range(1..=2));
            let limiter = settings.max_wait(max_wait).build("test").unwrap();
            let (end, passed) = (Instant::now() + secs(6), std::cell::Cell::new(0u32));
            let press = async |_| {
                while Instant::now() < end {
                    match limiter.acquire().await {
                        Ok(_) => passed.set(passed.get() + u32::from(Instant::now() < end)),
                        Err(refusal) => sleep(refusal.retry_after().unwrap()).await,
                    }
                }
            };
            join_all((0..callers).map(press)).await;
            let (passed, due) = (passed.get(), 6 * rate);
            assert!((due * 98 / 100..=due + 2).contains(&passed), "{passed} of {due}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_keys_does_not_free_one_that_is_over_its_rate() {
    let tenants = RateLimit::new(1, secs(60)).build_by_key::<u32>("test", 100).unwrap();
    drop(tenants.get(&0).acquire().await.unwrap());
    for key in 0..10_000 {
        assert_eq!(tenants.get(&key).acquire().await.is_ok(), key > 0);
    }
    assert!(matches!(
        tenants.get(&0).acquire().await,
        Err(Stop::AtCapacity { .. } | Stop::RateLimited { .. })
    ));
    assert!(tenants.entries().len() <= 100);
}

/// Offers `rate` calls a second to `workers` behind an endless queue. Each call takes 10 to 30 ms.
/// Gives the goodput and the p99 latency, leaving out the first 5 s.
async fn offer(policy: &Policy, rate: u64, workers: &Arc<Semaphore>) -> (usize, Duration) {
    let (measured_from, rng) =
        (Instant::now() + secs(5), Arc::new(Mutex::new(StdRng::seed_from_u64(rate))));
    let calls = traffic(rate, secs(15), || {
        let (policy, workers, rng) = (policy.clone(), workers.clone(), rng.clone());
        async move {
            let (started, work) = (Instant::now(), ms(rng.lock().unwrap().random_range(10..=30)));
            let serve = || async {
                let _worker = workers.acquire().await;
                sleep(work).await;
                Reply::Ok(1)
            };
            policy.call(serve).await.ok()?;
            (started >= measured_from).then(|| started.elapsed())
        }
    });
    let mut latencies: Vec<_> = calls.await.into_iter().flatten().collect();
    latencies.sort();
    (latencies.len() / 10, latencies[latencies.len() * 99 / 100])
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_limit_keeps_goodput_high_and_latency_low_as_capacity_changes() {
    for sizes in [[40, 20, 40, 80], [4, 8, 4, 2]] {
        let policy = Policy::builder("test").adaptive(Adaptive::new()).build().unwrap();
        for size in sizes {
            let capacity = size * 50;
            let (goodput, p99) =
                offer(&policy, 3 * capacity as u64, &Arc::new(Semaphore::new(size))).await;
            println!("capacity {capacity}: goodput {goodput}, p99 {p99:?}");
            assert!(goodput * 10 > capacity * 9 && p99 < 3 * ms(20), "{goodput} {p99:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_limit_refuses_nothing_below_capacity() {
    let policy = Policy::builder("test").adaptive(Adaptive::new()).build().unwrap();
    assert_eq!(offer(&policy, 3000, &Arc::new(Semaphore::new(100))).await.0, 3000);
}

#[tokio::test(start_paused = true)]
async fn a_keyed_bulkhead_holds_when_more_keys_are_busy_than_there_is_room_for() {
    let tenants = Bulkhead::new(1).queue(0).build_by_key::<u32>("test", 2).unwrap();
    let acquire = async |key| tenants.get(&key).acquire().await.ok();
    let permits = join_all((0..500).chain(0..500).map(acquire)).await;
    assert_eq!(permits.iter().flatten().count(), 500);
    drop(permits);
    (500..520).for_each(|key| drop(tenants.get(&key)));
    assert!(tenants.entries().len() <= 2);
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_queued_go_at_a_rate_limits_new_rate() {
    for (before, after) in [(100, 80), (10, 5), (1, 50)] {
        let limit = |rate| RateLimit::per_second(rate).burst(1).max_wait(secs(100));
        let settings = |rate| Policy::builder("test").rate_limit(limit(rate));
        let (policy, sent) = (settings(before).build().unwrap(), std::cell::Cell::new(0u32));
        let caller = async |_| loop {
            match policy.call(|| async { Ok::<_, Class>(()) }).await {
                Ok(()) => sent.set(sent.get() + 1),
                Err(_) => sleep(ms(100)).await,
            }
        };
        let operator = async {
            sleep(ms(2001)).await;
            policy.reconfigure(settings(after)).unwrap();
            sent.set(0);
            sleep(secs(4)).await;
        };
        tokio::select! {
            _ = join_all((0..500).map(caller)) => {}
            () = operator => assert!(sent.get().abs_diff(4 * after) <= 1, "{sent:?} at {after}"),
        }
    }
}
