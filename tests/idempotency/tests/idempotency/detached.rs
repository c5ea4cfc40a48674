//! The tower layer, and the detached work under it.

use std::{cell::Cell, io};

use staunch_core::{Class, Deadline, Error, KeyRefusal, LiftLayer, Stop};
use staunch_idempotency::{
    Claim, Idempotency, IdempotencyLayer, Key, KeyError, MemoryStore, Recovery,
};
use tokio::time::{Instant, sleep, timeout};
use tower::{Service, ServiceBuilder, ServiceExt};

use crate::support::*;

/// Neither `Clone` nor `Sync`.
struct Order {
    id: &'static str,
    seconds: Cell<u64>,
}

fn order(id: &'static str, seconds: u64) -> Order {
    Order { id, seconds: seconds.into() }
}

fn key_for(order: &Order) -> Result<Key, KeyError> {
    Key::once_per_id(order.id, &order.seconds)
}

fn service(
    calls: &Idempotency,
    runs: &Runs,
) -> impl Service<Order, Response = u32, Error = Error<io::Error>, Future: Send> + Clone + Send + use<>
{
    let runs = runs.clone();
    ServiceBuilder::new()
        .layer(IdempotencyLayer::new(calls.clone(), key_for))
        .concurrency_limit(10)
        .layer(LiftLayer::new())
        .service_fn(move |order: Order| {
            assert!(
                Deadline::current().remaining() > Some(secs(299)) && Claim::current().is_some()
            );
            let (runs, time) = (runs.clone(), secs(order.seconds.get()));
            async move { runs.run_for(time).await }
        })
}

fn refusal<T>(result: Result<T, Error<io::Error>>) -> Option<KeyRefusal> {
    if let Stop::Idempotency(refusal) = result.err()?.reason()? { Some(refusal) } else { None }
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_a_timeout_gets_the_first_response() {
    let runs = Runs::default();
    let service = service(&in_memory(), &runs);
    timeout(secs(1), service.clone().oneshot(order("17", 5))).await.unwrap_err();
    let hurried = Deadline::after(secs(1)).scope(service.clone().oneshot(order("18", 5))).await;
    assert!(hurried.is_err_and(|e| e.reason() == Some(Stop::DeadlineExceeded) && e.may_have_taken_effect()));
    assert_eq!(tokio::spawn(service.clone().oneshot(order("17", 5))).await.unwrap().unwrap(), 1);
    assert_eq!(service.oneshot(order("18", 5)).await.unwrap(), 2);
    assert_eq!(runs.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn work_is_cut_off_after_five_minutes_and_refusals_are_flat() {
    let (service, started) = (service(&in_memory(), &Runs::default()), Instant::now());
    let call = |order| service.clone().oneshot(order);
    assert_eq!(call(order("17", 999)).await.unwrap_err().reason(), Some(Stop::DeadlineExceeded));
    assert_eq!(started.elapsed(), secs(300));
    assert_eq!(refusal(call(order("17", 999)).await), Some(KeyRefusal::InDoubt));
    assert_eq!(refusal(call(order("17", 1)).await), Some(KeyRefusal::Mismatch));
    assert!(call(order("", 1)).await.unwrap_err().to_string().contains("the ID is empty"));
}

#[tokio::test(start_paused = true)]
async fn detached_work_is_capped_and_shutdown_waits_for_it() {
    let (calls, runs, started) = (in_memory().max_detached(1), Runs::default(), Instant::now());
    let call = |order| service(&calls, &runs).oneshot(order);
    let is_refused = |error: Error<_>| {
        matches!(error.reason(), Some(Stop::AtCapacity { .. })) && !error.may_have_taken_effect()
    };
    timeout(secs(1), call(order("17", 5))).await.unwrap_err();
    assert!(call(order("18", 1)).await.is_err_and(is_refused));
    assert_eq!(status(&calls, &key_of("18")).await, None);
    calls.shutdown().await;
    assert_eq!(started.elapsed(), secs(5));
    assert_eq!(call(order("17", 5)).await.unwrap(), 1);
    assert!(call(order("18", 1)).await.is_err_and(is_refused));
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_a_result_that_is_still_to_be_recorded() {
    let ((link, calls), runs) = (Link::with_calls(MemoryStore::new()), Runs::default());
    link.set("complete", Fault::Down);
    assert_eq!(service(&calls, &runs).oneshot(order("17", 1)).await.unwrap(), 1);
    timeout(secs(60), calls.shutdown()).await.unwrap_err();
    link.heal();
    calls.shutdown().await;
    assert_eq!(service(&calls, &runs).oneshot(order("17", 1)).await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_failure_inside_an_ok_is_not_stored() {
    let calls = in_memory();
    let by_status = |result: &Result<u32, Error<io::Error>>| match result {
        Ok(429) => Some(Class::Throttled { retry_after: None }),
        Ok(502) => Some(Class::Uncertain),
        _ => None,
    };
    let layer = IdempotencyLayer::new(calls.clone(), |_: &u32| Ok(key()))
        .classify(by_status)
        .all_or_nothing();
    let call = |status| {
        ServiceBuilder::new()
            .layer(layer.clone())
            .service_fn(|status| async move { Ok(status) })
            .oneshot(status)
    };
    assert_eq!(call(429).await.unwrap(), 429);
    assert_eq!(call(502).await.unwrap(), 502);
    assert_eq!(refusal(call(200).await), Some(KeyRefusal::InDoubt));
}

#[tokio::test(start_paused = true)]
async fn an_error_leaves_doubt_that_the_layers_hook_settles() {
    let layer = IdempotencyLayer::new(in_memory(), key_for)
        .recover(|order: &Order, _| std::future::ready(Recovery::Found(order.seconds.get())));
    let service =
        ServiceBuilder::new().layer(layer).layer(LiftLayer::new()).service_fn(|_| refused::<u64>());
    let first = service.clone().oneshot(order("17", 7)).await.unwrap_err();
    assert!(matches!(first, Error::Failed { .. }) && first.may_have_taken_effect());
    assert_eq!(service.oneshot(order("17", 7)).await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_detached_work_reaches_the_caller_and_leaves_doubt() {
    let calls = in_memory();
    let call = calls.call();
    let caller = tokio::spawn(async { call.run_detached(&key(), |_| forbidden::<u32>()).await });
    assert!(caller.await.unwrap_err().is_panic());
    sleep(ms(1)).await;
    assert!(is_in_doubt(&calls, &key()).await);
}

#[tokio::test(start_paused = true)]
async fn waiting_duplicates_leave_room_in_a_limit_below() {
    let (service, started) = (service(&in_memory(), &Runs::default()), Instant::now());
    for _ in 0..50 {
        tokio::spawn(service.clone().oneshot(order("slow", 20)));
    }
    sleep(secs(1)).await;
    service.oneshot(order("quick", 1)).await.unwrap();
    assert_eq!(started.elapsed(), secs(2));
}
