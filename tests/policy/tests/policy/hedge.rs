use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch::{Budget, Bulkhead, Class, Hedge, Policy, PolicyBuilder, PolicyLayer, Retry};
use tokio::time::Instant;
use tower::{Layer, ServiceExt};

use crate::support::*;

fn hedging() -> PolicyBuilder {
    Policy::builder("test").hedge(Hedge::after(ms(50)))
}

/// The outcome, when each attempt started, and when the call ended.
async fn run(settings: PolicyBuilder, script: &[(u64, Reply)]) -> (Reply, Vec<u128>, u128) {
    let script: Vec<_> = script.iter().map(|(millis, reply)| (ms(*millis), *reply)).collect();
    let (policy, backend) = (settings.build().unwrap(), Backend::new(script));
    let outcome = policy.idempotent().call(|| backend.call()).await;
    assert_eq!(policy.limiter().in_flight(), 0);
    (outcome.map_err(|error| error.class()), backend.calls(), backend.age())
}

#[tokio::test(start_paused = true)]
async fn the_first_success_wins_and_the_loser_is_dropped() {
    let settings = || hedging().bulkhead(Bulkhead::new(5));
    assert_eq!(run(settings(), &[(40, Ok(1))]).await, (Ok(1), vec![0], 40));
    assert_eq!(run(settings(), &[(200, Ok(1)), (10, Ok(2))]).await, (Ok(2), vec![0, 50], 60));
    assert_eq!(run(settings(), &[(200, Ok(1)), (900, Ok(2))]).await, (Ok(1), vec![0, 50], 200));
}

#[tokio::test(start_paused = true)]
async fn a_failure_leaves_the_call_to_the_other_attempt_and_then_to_retry() {
    let down = Err(Class::Transient);
    assert_eq!(run(hedging(), &[(200, Ok(1)), (10, down)]).await, (Ok(1), vec![0, 50], 200));
    assert_eq!(run(hedging(), &[(60, down), (100, Ok(2))]).await, (Ok(2), vec![0, 50], 150));
    assert_eq!(run(hedging(), &[(60, down), (100, down)]).await, (down, vec![0, 50], 150));
    let script = [(60, down), (100, down), (100, Ok(3))];
    assert_eq!(run(hedging().retry(every(ms(5))), &script).await, (Ok(3), vec![0, 50, 155], 255));
}

#[tokio::test(start_paused = true)]
async fn with_no_budget_or_no_room_the_first_attempt_goes_on_alone() {
    let broke = Retry::new().budget(Budget::new().reserve(0));
    let full = || Bulkhead::new(1);
    for settings in
        [hedging().retry(broke), hedging().bulkhead(full()), hedging().bulkhead(full().queue(0))]
    {
        assert_eq!(run(settings, &[(200, Ok(1))]).await, (Ok(1), vec![0], 200));
    }
}

#[tokio::test(start_paused = true)]
async fn only_idempotent_calls_are_hedged_as_closures_or_in_a_layer() {
    let (policy, backend) = (hedging().build().unwrap(), Backend::new([(ms(200), Ok(1))]));
    policy.call(|| backend.call()).await.unwrap();
    assert_eq!(backend.count(), 1);

    let layer = PolicyLayer::new(policy).idempotent_when(|method: &&str| *method == "GET");
    for (method, calls) in [("POST", 2), ("GET", 4)] {
        layer.layer(tower::service_fn(|_| backend.call())).oneshot(method).await.unwrap();
        assert_eq!(backend.count(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn a_final_answer_beside_a_running_hedge_is_in_doubt() {
    let backend = Backend::new([(ms(60), Err(Class::Permanent)), (NEVER, Ok(2))]);
    let error = hedging().build().unwrap().idempotent().call(|| backend.call()).await.unwrap_err();
    assert_eq!((backend.age(), error.may_have_taken_effect()), (60, true));
}

/// The p99.9 latency and the attempts of 20,000 calls, of whose attempts 1% are 100 times slower.
async fn tail(settings: PolicyBuilder) -> (Duration, usize) {
    let (policy, mut rng) = (settings.build().unwrap(), StdRng::seed_from_u64(1));
    let mut latency = || ms(rng.random_range(20..60) * if rng.random_bool(0.01) { 100 } else { 1 });
    let calls = traffic(1000, secs(20), || {
        let (policy, backend) =
            (policy.clone(), Backend::new([(latency(), Ok(1)), (latency(), Ok(2))]));
        async move {
            let started = Instant::now();
            policy.idempotent().call(|| backend.call()).await.unwrap();
            (started.elapsed(), backend.count())
        }
    });
    let mut calls = calls.await;
    calls.sort();
    (calls[19_980].0, calls.iter().map(|call| call.1).sum())
}

#[tokio::test(start_paused = true)]
async fn hedging_cuts_the_tail_tenfold_for_little_more_load() {
    let (unhedged, _) = tail(Policy::builder("test")).await;
    for hedge in [Hedge::at_p95(), Hedge::after(ms(80))] {
        let (hedged, attempts) = tail(Policy::builder("test").hedge(hedge)).await;
        println!("{hedge}: p99.9 from {unhedged:?} to {hedged:?}, {attempts} attempts");
        assert!(hedged * 10 <= unhedged && attempts <= 21_200);
    }
}
