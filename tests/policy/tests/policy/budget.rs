use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch::{
    Backoff, Budget, CancellationToken, Class, Deadline, Error, Retrier, Retry, Stop,
    testing::Faults,
};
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
    let (outcomes, attempts) = load(&retrier(), 10_000, secs(14), is_up).await;
    let reasons = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()?.reason());
    assert_eq!(reasons.filter(|reason| *reason == Stop::BudgetExhausted).count(), 0);
    assert!(attempts >= 141_000);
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
async fn a_rare_call_that_always_needs_its_retries_gets_them() {
    let retrier = retrier();
    for pause in [ms(0), secs(60)] {
        for _ in 0..200 {
            let backend = Backend::instant([Err(Class::Transient), Err(Class::Transient), Ok(1)]);
            retrier.call(|| backend.call()).await.unwrap();
            sleep(pause).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_past_buys_no_retries_in_an_outage() {
    let retrier = retrier();
    load(&retrier, 50_000, secs(2), || true).await;
    let (_, attempts) = load(&retrier, 10_000, ms(100), || false).await;
    assert_eq!(attempts, 1023);
}

#[tokio::test(start_paused = true)]
async fn conflicts_are_retried_outside_the_budget() {
    let retrier = retrier();
    load(&retrier, 1000, ms(100), || false).await;
    let backend = Backend::failing(Class::Conflict);
    join_all((0..100).map(|_| retrier.call(|| backend.call()))).await;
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

/// Waits for a database that is up after `boot`.
async fn connect(
    retrier: &Retrier,
    boot: Instant,
    attempts: &AtomicU32,
) -> Result<(), Error<Class>> {
    let attempt = || async {
        attempts.fetch_add(1, Relaxed);
        if Instant::now() < boot { Err(Class::Transient) } else { Ok(()) }
    };
    retrier.call(attempt).await
}

#[tokio::test(start_paused = true)]
async fn a_lone_call_gets_every_attempt_that_its_settings_spell_out() {
    let retrier = every(ms(200)).max_attempts(51).build("test").unwrap();
    for _ in 0..3 {
        let (started, attempts) = (Instant::now(), AtomicU32::new(0));
        let error = connect(&retrier, started + NEVER, &attempts).await.unwrap_err();
        assert_eq!((error.reason(), attempts.into_inner()), (Some(Stop::AttemptsExhausted), 51));
        assert_eq!(started.elapsed(), secs(10));
    }
}

#[tokio::test(start_paused = true)]
async fn many_such_calls_last_as_long_while_one_of_them_tries() {
    let retrier = every(ms(200)).max_attempts(51).build("test").unwrap();
    let (boot, attempts) = (Instant::now() + secs(8), AtomicU32::new(0));
    try_join_all((0..100).map(|_| connect(&retrier, boot, &attempts))).await.unwrap();
    assert!(boot.elapsed() <= ms(200) && attempts.into_inner() <= 200 + 45);
}

#[tokio::test(start_paused = true)]
async fn calls_wait_out_a_blip_but_fail_promptly_in_a_long_outage() {
    let (retrier, began) = (retrier(), Instant::now());
    let calls = traffic(100, secs(10), || {
        let retrier = retrier.clone();
        async move {
            let started = Instant::now();
            connect(&retrier, began + NEVER, &AtomicU32::new(0)).await.unwrap_err();
            (started, Instant::now())
        }
    });
    for (started, ended) in calls.await {
        assert!(
            ended <= started.max(began + ms(3250)) + ms(302),
            "{:?}",
            (started - began, ended - began)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_the_budget_ends_in_time_for_the_deadline_or_on_cancellation() {
    let retrier =
        every(ms(100)).max_attempts(2).budget(Budget::new().reserve(0)).build("test").unwrap();
    let backend = Backend::failing(Class::Transient);
    let error = Deadline::after(ms(500)).scope(retrier.call(|| backend.call())).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.last()),
        (Some(Stop::BudgetExhausted), Some(&Class::Transient))
    );
    assert_eq!((backend.age(), error.may_have_taken_effect()), (300, false));

    let token = CancellationToken::new();
    let call = Deadline::never().with_token(token.clone()).scope(retrier.call(|| backend.call()));
    let (outcome, ()) = tokio::join!(call, async {
        sleep(ms(200)).await;
        token.cancel();
    });
    assert_eq!((outcome.unwrap_err().reason(), backend.age()), (Some(Stop::Cancelled), 500));
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_dropped_at_any_point_leave_the_others_their_turns() {
    for seed in 0..50 {
        let mut rng = StdRng::seed_from_u64(seed);
        let retrier = every(ms(50)).max_attempts(rng.random_range(3..=4)).build("test").unwrap();
        let boot = Instant::now() + ms(rng.random_range(1..400));
        let calls = (0..200).map(|call| {
            let (retrier, patience) =
                (&retrier, if call < 150 { ms(rng.random_range(0..500)) } else { NEVER });
            let attempt = move || async move {
                let is_up = Instant::now() >= boot;
                sleep(ms(20)).await;
                if is_up { Ok(()) } else { Err(Class::Transient) }
            };
            tokio::time::timeout(patience, retrier.call(attempt))
        });
        let patient = join_all(calls).await.split_off(150);
        // A scout uses its own attempts, so a few calls can run out of them.
        assert!(patient.iter().filter(|it| !matches!(it, Ok(Ok(())))).count() <= 4, "seed {seed}");
        sleep(secs(100)).await;
        assert!(retrier.is_quiet());
    }
}

#[test]
fn blocking_calls_wait_for_their_turn_too() {
    let retrier = every(ms(1)).max_attempts(2).budget(Budget::new().reserve(0).max_wait(secs(600)));
    let (retrier, failed) = (retrier.build("test").unwrap(), AtomicU32::new(0));
    let once = || if failed.fetch_add(1, Relaxed) == 0 { Err(Class::Transient) } else { Ok(()) };
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| retrier.call_blocking(once));
        while !waiter.is_finished() {
            retrier.call_blocking(|| Ok::<_, Class>(())).unwrap();
        }
        waiter.join().unwrap().unwrap();
    });
    assert_eq!(failed.into_inner(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_scout_that_is_dropped_before_it_is_sent_costs_nothing() {
    let policy = retrying(every(secs(1)));
    for _ in 0..10 {
        let call = policy.call(|| async { Err::<(), _>(Class::Transient) });
        tokio::time::timeout(ms(10), call).await.unwrap_err();
    }
    let backend = Backend::instant([Err(Class::Transient), Ok(1)]);
    assert_eq!(policy.call(|| backend.call()).await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_lone_worker_does_not_wait_long_for_proof_that_nobody_can_bring() {
    let policy = staunch::Policy::standard("test");
    for job in 0..200 {
        let (began, is_bad) = (tokio::time::Instant::now(), job % 10 == 0);
        let outcome = policy.call(|| async { if is_bad { Err(Class::Transient) } else { Ok(()) } });
        assert_eq!(outcome.await.err().map(|it| it.class()), is_bad.then_some(Class::Transient));
        assert!(began.elapsed() < ms(1100), "job {job}: {:?}", began.elapsed());
    }
}
