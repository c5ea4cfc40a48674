//! A server's word on when to come back, or not to.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use staunch::{Bulkhead, Class, Classify, Failure, Hedge, Policy, RateLimit, Retry, Stop};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn workers_that_are_told_to_wait_do_so_and_lose_no_job() {
    let retry_after = Some(secs(10));
    for class in [Class::Throttled { retry_after }, Class::Overloaded { retry_after }] {
        let (policy, began) = (Policy::standard("test"), Instant::now());
        let (jobs, refused) = (AtomicU32::new(20_000), AtomicU32::new(0));
        let attempt = || async {
            if (secs(1)..secs(11)).contains(&began.elapsed()) {
                refused.fetch_add(1, Relaxed);
                sleep(ms(20)).await;
                return Err(class);
            }
            sleep(ms(100)).await;
            Ok(())
        };
        let worker = async |number: u64| {
            sleep(ms(number % 100)).await;
            while jobs.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
                policy.call(attempt).await.unwrap();
            }
        };
        join_all((0..500).map(worker)).await;
        assert_eq!(refused.into_inner(), 500);
    }
}

/// Sends 20 s of calls, of which `is_told` picks those that are told to wait. Gives the attempts of
/// those in that time, and how long each of the others took to succeed.
async fn throttled(rate: u64, hint: Duration, is_told: fn(u64) -> bool) -> (u32, Vec<Duration>) {
    let (policy, sent, mut number) = (Policy::standard("test"), Arc::new(AtomicU32::new(0)), 0);
    let end = Instant::now() + secs(20);
    let calls = traffic(rate, secs(20), || {
        let (policy, sent, is_told) = (policy.clone(), sent.clone(), is_told(number));
        number += 1;
        async move {
            let started = Instant::now();
            let attempt = || async {
                sent.fetch_add(u32::from(is_told && Instant::now() < end), Relaxed);
                sleep(ms(20)).await;
                if is_told { Err(hinted(hint)) } else { Ok(()) }
            };
            let outcome = policy.call(attempt).await;
            assert!(outcome.is_ok() || is_told, "{outcome:?}");
            assert!(
                outcome
                    .as_ref()
                    .err()
                    .is_none_or(|it| it.retry_after().is_some() && !it.may_have_taken_effect())
            );
            outcome.ok().map(|()| started.elapsed())
        }
    });
    let others = calls.await.into_iter().flatten().collect();
    (sent.load(Relaxed), others)
}

#[tokio::test(start_paused = true)]
async fn when_every_call_is_told_to_wait_few_new_ones_are_sent() {
    for (rate, hint) in [(10, 20), (200, 20), (2000, 20), (200, 3600), (200, 5)] {
        let (sent, _) = throttled(rate, secs(hint), |_| true).await;
        println!("{rate} calls a second, all told to wait {hint} s: {sent} of {} sent", 20 * rate);
        assert!(u64::from(sent) < 2 * rate);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fast_pool_that_cannot_wait_as_long_as_it_is_told_sends_few_of_its_jobs() {
    for (workers, latency) in [(1, 1), (16, 1), (16, 5), (64, 20)] {
        let (policy, jobs, sent) =
            (Policy::standard("test"), AtomicU32::new(5000), AtomicU32::new(0));
        let attempt = || async {
            sent.fetch_add(1, Relaxed);
            sleep(ms(latency)).await;
            Err::<(), _>(hinted(secs(60)))
        };
        let worker = async |_| {
            while jobs.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
                let error = policy.call(attempt).await.unwrap_err();
                assert!(error.retry_after() > Some(secs(55)) && !error.may_have_taken_effect());
            }
        };
        join_all((0..workers).map(worker)).await;
        assert!(sent.load(Relaxed) < 500, "{workers} workers sent {sent:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn when_one_tenant_is_told_to_wait_the_others_are_not_delayed() {
    let tenants: [fn(u64) -> bool; 4] =
        [|call| call % 10 == 0, |call| call % 10 < 9, |call| call % 200 < 199, |call| call < 200];
    for is_told in tenants {
        let (_, others) = throttled(200, secs(20), is_told).await;
        assert!(others.len() >= 20 && others.iter().all(|took| *took == ms(20)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_call_goes_when_the_hint_runs_out_or_is_refused_if_it_cannot_wait() {
    let (policy, end) = (Policy::standard("test"), Instant::now() + secs(8));
    let attempt = move || async move {
        if Instant::now() < end { Err(hinted(end - Instant::now())) } else { Ok(Instant::now()) }
    };
    for _ in 0..20 {
        let policy = policy.clone();
        tokio::spawn(async move { policy.call(attempt).await });
        sleep(ms(100)).await;
    }
    let error = staunch::Deadline::after(secs(1)).scope(policy.call(attempt)).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.may_have_taken_effect()),
        (Some(Stop::paused(secs(6))), false)
    );

    let sent_at = policy.call_with(|it| {
        assert_eq!(it.number(), 1);
        attempt()
    });
    assert_eq!(sent_at.await.unwrap(), end);
}

fn hedged(retry: Option<Retry>) -> Policy {
    let settings = Policy::builder("test").hedge(Hedge::after(ms(50)));
    retry.into_iter().fold(settings, |it, retry| it.retry(retry)).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_hint_binds_the_call_whichever_attempt_heard_it() {
    let (told, down) = (Err(hinted(secs(5))), Err(Class::Transient));
    // The hint is heard at 60 ms, and the other attempt fails at 200 ms.
    for first_two in [[(ms(60), told), (ms(150), down)], [(ms(200), down), (ms(10), told)]] {
        let script = || Backend::new([first_two[0], first_two[1], (ms(0), Ok(1))]);
        let backend = script();
        hedged(Some(every(ms(1)))).idempotent().call(|| backend.call()).await.unwrap();
        assert!((5060..6100).contains(&backend.calls()[2]), "{:?}", backend.calls());

        let backend = script();
        let error = hedged(None).idempotent().call(|| backend.call()).await.unwrap_err();
        assert_eq!(error.retry_after(), Some(ms(4860)));
    }
}

#[tokio::test(start_paused = true)]
async fn so_does_a_servers_word_not_to_retry() {
    let (down, forbidden) =
        (Class::Transient.failure(), Class::Transient.failure().retry_forbidden());
    for retry in [Retry::new(), Retry::forever()] {
        for script in [[(60, forbidden), (150, down)], [(200, down), (10, forbidden)]] {
            let attempt = async |attempt: staunch::Attempt| {
                let (millis, failure): (u64, Failure) = script[attempt.number() as usize - 1];
                sleep(ms(millis)).await;
                Err::<(), _>(failure)
            };
            let error =
                hedged(Some(retry.clone())).idempotent().call_with(attempt).await.unwrap_err();
            assert_eq!(error.reason(), Some(Stop::RetryForbidden));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_reaches_calls_that_were_queued_at_a_limit() {
    let standard = || Policy::builder("test").standard();
    let paced = standard().rate_limit(RateLimit::per_second(50).burst(1).max_wait(secs(20)));
    for settings in [paced, standard().bulkhead(Bulkhead::new(5).queue(1000))] {
        let (policy, back) = (settings.build().unwrap(), Instant::now() + secs(10));
        let told_to_wait = AtomicU32::new(0);
        let attempt = || async {
            let wait = back - Instant::now();
            sleep(ms(100)).await;
            told_to_wait.fetch_add(u32::from(!wait.is_zero()), Relaxed);
            if wait.is_zero() { Ok(()) } else { Err(hinted(wait)) }
        };
        let calls = (0..400).map(|_| policy.call(attempt));
        assert!(join_all(calls).await.iter().all(Result::is_ok));
        assert!(told_to_wait.load(Relaxed) < 100, "{told_to_wait:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_whose_answers_are_slow_is_not_paused_with_the_others() {
    for latency in [secs(2), secs(5), secs(9)] {
        let (policy, mut numbers) = (Policy::standard("test"), 0..);
        let calls = traffic(100, secs(30), || {
            let (policy, is_told) = (policy.clone(), numbers.next().unwrap() % 10 != 9);
            async move {
                let attempt = || async {
                    sleep(if is_told { ms(5) } else { latency }).await;
                    if is_told { Err(hinted(secs(45))) } else { Ok(()) }
                };
                policy.call(attempt).await.is_ok() != is_told
            }
        });
        assert!(calls.await.iter().all(|as_expected| *as_expected), "{latency:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_gets_through_a_quota_that_its_attempts_are_enough_for() {
    let (policy, began) = (Policy::standard("test"), Instant::now());
    let used_each_second = [const { AtomicU32::new(0) }; 30];
    let attempt = || async {
        let used = used_each_second[began.elapsed().as_secs() as usize].fetch_add(1, Relaxed);
        sleep(ms(if used < 100 { 20 } else { 2 })).await;
        if used < 100 { Ok(()) } else { Err(hinted(secs(1))) }
    };
    let outcomes = join_all((0..250).map(|_| policy.call(attempt))).await;
    assert_eq!(outcomes.iter().filter(|it| it.is_ok()).count(), 250);
}
