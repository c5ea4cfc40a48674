use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use staunch::{Backoff, Class, Error, Retrier, Retry, Stop, testing::Faults};
use tokio::time::{Instant, sleep};

use crate::support::*;

fn retrier() -> Retrier {
    Retry::new().backoff(Backoff::default().seed(1)).build("test").unwrap()
}

/// Sends traffic whose attempts succeed when `is_up` says so. Gives the outcomes and the attempts.
async fn load(
    retrier: &Retrier,
    rate: u64,
    length: Duration,
    is_up: impl Fn() -> bool + Clone + Send + Sync + 'static,
) -> (Vec<Result<(), Error<Class>>>, u32) {
    let attempts = Arc::new(AtomicU32::new(0));
    let outcomes = traffic(rate, length, || {
        let (retrier, is_up, attempts) = (retrier.clone(), is_up.clone(), attempts.clone());
        let attempt = move || {
            attempts.fetch_add(1, Relaxed);
            std::future::ready(if is_up() { Ok(()) } else { Err(Class::Transient) })
        };
        async move { retrier.call(attempt).await }
    });
    (outcomes.await, attempts.load(Relaxed))
}

#[tokio::test(start_paused = true)]
async fn a_total_outage_gets_at_most_three_percent_more_load() {
    for warm_up in [0, 30] {
        let retrier = retrier();
        load(&retrier, 1000, secs(warm_up), || true).await;
        let (_, attempts) = load(&retrier, 1000, secs(10), || false).await;
        println!("outage after {warm_up} healthy seconds: {attempts} attempts");
        assert!((10_010..=10_300).contains(&attempts), "{attempts}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_failure_in_five_is_hidden() {
    let (retrier, faults) = (retrier(), Faults::new(2).errors(0.2));
    let outcomes = traffic(1000, secs(30), || {
        let (retrier, faults) = (retrier.clone(), faults.clone());
        async move { retrier.call(|| faults.call(|| async { std::io::Result::Ok(()) })).await }
    });
    let succeeded = outcomes.await.iter().filter(|outcome| outcome.is_ok()).count();
    println!("20% failures: {succeeded} of 30,000 succeeded");
    assert!(succeeded >= 29_700, "{succeeded}");
}

#[tokio::test(start_paused = true)]
async fn no_retry_is_refused_in_a_blip() {
    let blip = Instant::now() + secs(10);
    let is_up = move || !(blip..blip + ms(100)).contains(&Instant::now());
    let (outcomes, attempts) = load(&retrier(), 10_000, secs(11), is_up).await;
    let reasons = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()?.reason());
    assert_eq!(reasons.filter(|reason| *reason == Stop::BudgetExhausted).count(), 0);
    assert!(attempts > 111_000);
}

/// The calls that succeed in the fifth second after a 10 s outage of a server that serves nothing
/// while it is offered over 300 attempts a second.
async fn goodput_after_overload(retrier: Retrier) -> usize {
    let outage = Instant::now() + secs(5)..Instant::now() + secs(15);
    let last_second = Arc::new(Mutex::new(VecDeque::new()));
    let is_up = move || {
        let (mut offered, now) = (last_second.lock().unwrap(), Instant::now());
        offered.push_back(now);
        while now - offered[0] >= secs(1) {
            offered.pop_front();
        }
        offered.len() <= 300 && !outage.contains(&now)
    };
    let (outcomes, _) = load(&retrier, 280, secs(20), is_up).await;
    outcomes[19 * 280..].iter().filter(|outcome| outcome.is_ok()).count()
}

#[tokio::test(start_paused = true)]
async fn retries_do_not_keep_an_overloaded_server_down() {
    assert_eq!(goodput_after_overload(retrier()).await, 280);
    assert_eq!(goodput_after_overload(Retry::new().without_budget().build("x").unwrap()).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_rare_call_that_always_needs_its_retry_gets_it() {
    let retrier = retrier();
    for pause in [ms(0), secs(60)] {
        for _ in 0..200 {
            let backend = Backend::instant([Err(Class::Transient), Ok(1)]);
            retrier.call(|| backend.call()).await.unwrap();
            sleep(pause).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn credit_from_a_busy_past_does_not_outlive_a_lull() {
    let retrier = retrier();
    load(&retrier, 50_000, secs(2), || true).await;
    sleep(secs(60)).await;
    let (_, attempts) = load(&retrier, 10_000, ms(100), || false).await;
    assert_eq!(attempts, 1010);
}

#[tokio::test(start_paused = true)]
async fn conflicts_are_retried_outside_the_budget() {
    let retrier = retrier();
    load(&retrier, 1000, ms(100), || false).await;
    let backend = Backend::failing(Class::Conflict);
    futures_util::future::join_all((0..100).map(|_| retrier.call(|| backend.call()))).await;
    assert_eq!(backend.count(), 300);
}

#[tokio::test(start_paused = true)]
async fn each_key_has_its_own_budget() {
    let hosts = Retry::new().build_by_key::<String>("hosts", 10).unwrap();
    let (outcomes, _) = load(&hosts.get("dead"), 1000, ms(100), || false).await;
    assert_eq!(outcomes[99].as_ref().unwrap_err().reason(), Some(Stop::BudgetExhausted));
    let backend = Backend::instant([Err(Class::Transient), Ok(1)]);
    assert!(hosts.get("alive").call(|| backend.call()).await.is_ok());
}
