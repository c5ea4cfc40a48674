//! Strict limits, costs and keys in one process, on a paused clock.

use std::{future::ready, time::Duration};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch::{Breaker, Bulkhead, Class, Classify, Failure, Policy, RateLimit, Retry, Stop};
use tokio::time::{Instant, sleep};

use crate::{HOUR, SECOND, busiest, passed};

#[tokio::test(start_paused = true)]
async fn a_strict_limit_is_never_exceeded_and_is_nearly_used_up() {
    for seed in 0..40 {
        let mut dice = StdRng::seed_from_u64(seed);
        let (limit, per) = (dice.random_range(1..300), SECOND * dice.random_range(1..5));
        let highest_cost = if seed % 2 == 0 { 1 } else { limit / 20 + 1 };
        let limiter = RateLimit::new(limit, per).strict().max_wait(per * (seed as u32 % 3));
        let (limiter, began) = (&limiter.build("quota").unwrap(), Instant::now());
        let calls = (0..limit * 30).map(|_| {
            let (at, cost) =
                (per.mul_f64(dice.random::<f64>() * 10.0), dice.random_range(1..=highest_cost));
            async move {
                sleep(at).await;
                limiter.costing(cost).acquire().await.ok().map(|_| (began.elapsed(), cost))
            }
        });
        let mut calls: Vec<_> = join_all(calls).await.into_iter().flatten().collect();
        calls.sort();
        assert!(busiest(&calls, per) <= limit, "seed {seed}");
        let total: u32 = calls.iter().map(|(_, cost)| cost).sum();
        assert!(limit < 30 || total >= limit * 9, "seed {seed}: {total} of 10 times {limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_strict_limit_says_when_there_is_room_and_keeps_its_count_through_new_settings() {
    let settings =
        |calls| Policy::builder("quota").rate_limit(RateLimit::per_second(calls).strict());
    let policy = settings(2).build().unwrap();
    assert_eq!(passed(policy.limiter(), 1).await, 1);
    sleep(SECOND / 4).await;
    assert_eq!(passed(policy.limiter(), 5).await, 1);
    assert_eq!(policy.limiter().acquire().await.unwrap_err(), Stop::rate_limited(SECOND * 3 / 4));
    policy.reconfigure(settings(3)).unwrap();
    assert_eq!(passed(policy.limiter(), 5).await, 1);
    assert!(policy.to_string().contains("at most 3 in any 1s"), "{policy}");
}

#[tokio::test(start_paused = true)]
async fn a_new_window_applies_to_what_has_been_spent() {
    let settings = |per| Policy::builder("quota").rate_limit(RateLimit::new(20, per).strict());
    for (old, new, left) in [(HOUR, SECOND, 20), (SECOND, HOUR, 0)] {
        let policy = settings(old).build().unwrap();
        assert_eq!(passed(policy.limiter(), 30).await, 20);
        policy.reconfigure(settings(new)).unwrap();
        sleep(SECOND * 2).await;
        assert_eq!(passed(policy.limiter(), 30).await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_strict_limit_holds_and_loses_no_turn_over_a_service_that_is_not_ready() {
    use tower::{ServiceBuilder, ServiceExt};

    let limit = RateLimit::per_second(5).strict().max_wait(HOUR);
    let (policy, began) =
        (Policy::builder("quota").rate_limit(limit).build().unwrap(), Instant::now());
    let layers =
        ServiceBuilder::new().layer(staunch::PolicyLayer::new(policy)).concurrency_limit(2);
    let service = layers.service_fn(move |()| async move {
        let started = began.elapsed();
        tokio::time::sleep_until(began + SECOND * 4).await;
        std::io::Result::Ok((started, 1))
    });
    let calls = join_all((0..32).map(|_| service.clone().oneshot(()))).await;
    let mut calls: Vec<_> = calls.into_iter().map(Result::unwrap).collect();
    calls.sort();
    assert_eq!((busiest(&calls, SECOND), calls[31].0.as_secs()), (5, 9));
}

fn both_forms() -> [RateLimit; 2] {
    [RateLimit::new(100, HOUR), RateLimit::new(100, HOUR).strict()]
}

#[tokio::test(start_paused = true)]
async fn the_true_cost_replaces_the_estimate() {
    for limit in both_forms() {
        for (true_cost, left) in [(0, 100), (10, 90), (40, 60), (99, 1), (u32::MAX, 0)] {
            let policy = Policy::builder("llm").rate_limit(limit.clone()).build().unwrap();
            let question = policy.costing(40);
            question.call(|| ready(std::io::Result::Ok(()))).await.unwrap();
            question.settle(true_cost);
            assert_eq!(
                passed(policy.limiter(), 200).await,
                left,
                "{limit}, settled at {true_cost}"
            );
        }
    }
}

#[derive(Debug)]
struct Fails(Failure);

impl Classify for Fails {
    fn class(&self) -> Class {
        self.0.class
    }

    fn failure(&self) -> Failure {
        self.0
    }
}

#[tokio::test(start_paused = true)]
async fn only_an_attempt_with_no_effect_is_refunded() {
    let refused = Failure::from(Class::Transient);
    let cases = [
        (refused, 99),
        (Class::Permanent.into(), 99),
        (Class::Throttled { retry_after: None }.into(), 99),
        (refused.local(), 100),
        (Class::Uncertain.into(), 60),
        (refused.local().in_doubt(true), 60),
    ];
    for limit in both_forms() {
        for (failure, left) in cases {
            let fail = || ready(Err::<(), _>(Fails(failure)));
            let policy = Policy::builder("llm").rate_limit(limit.clone()).build().unwrap();
            let limiter = limit.clone().build("llm").unwrap();
            policy.costing(40).call(fail).await.unwrap_err();
            limiter.costing(40).call(fail).await.unwrap_err();
            let passed = (passed(policy.limiter(), 200).await, passed(&limiter, 200).await);
            assert_eq!(passed, (left, left), "{limit}, {failure:?}");
        }

        let policy = Policy::builder("llm").rate_limit(limit).timeout(SECOND).build().unwrap();
        policy.costing(40).call(std::future::pending::<std::io::Result<()>>).await.unwrap_err();
        assert_eq!(passed(policy.limiter(), 200).await, 60);
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_pays_and_the_last_is_settled() {
    let limit = RateLimit::new(100, HOUR).strict();
    let policy = Policy::builder("llm").retry(Retry::new()).rate_limit(limit).build().unwrap();
    let mut results = [Err(Class::Uncertain), Err(Class::Transient), Ok(())].into_iter();
    let question = policy.costing(30);
    let attempt = || ready(results.next().unwrap().map_err(|class| Fails(class.into())));
    question.idempotent().call(attempt).await.unwrap();
    question.settle(5);
    assert_eq!(passed(policy.limiter(), 200).await, 100 - 30 - 1 - 5);
}

#[tokio::test(start_paused = true)]
async fn a_cost_that_can_never_pass_is_refused_at_once() {
    for limit in both_forms() {
        let limiter = limit.max_wait(Duration::MAX).build("llm").unwrap();
        let refusal = limiter.costing(101).acquire().await.unwrap_err();
        assert_eq!((refusal, refusal.class()), (Stop::cost_too_high(101, 100), Class::Permanent));
    }
}

#[tokio::test(start_paused = true)]
async fn keys_have_their_own_limits_and_the_policys_breaker_and_settings() {
    let settings = |slots| {
        Policy::builder("api").breaker(Breaker::new()).bulkhead(Bulkhead::new(slots).queue(0))
    };
    let policy = settings(1).build().unwrap();
    let acme = policy.limits_for("acme");
    let call = async |policy: &Policy| {
        policy.call(|| ready(std::io::Result::Ok(()))).await.err().and_then(|error| error.reason())
    };
    let _held = acme.limiter().acquire().await.unwrap();
    assert_eq!(call(&policy.limits_for("acme")).await, Some(Stop::at_capacity(None)));
    assert_eq!((call(&policy.limits_for("other")).await, call(&policy).await), (None, None));

    acme.reconfigure(settings(2)).unwrap();
    assert_eq!((call(&acme).await, policy.limiter().limit()), (None, Some(2)));
    policy.circuit().force_open();
    assert!(matches!(call(&acme).await, Some(Stop::CircuitOpen { .. })));
}

#[test]
fn settings_that_contradict_each_other_are_named() {
    let setting = |limit: RateLimit| limit.build("api").unwrap_err().setting().to_owned();
    assert_eq!(setting(RateLimit::per_second(5).strict().burst(1)), "rate_limit.burst");
    assert_eq!(setting(RateLimit::per_second(5).processes(3)), "rate_limit.processes");
}
