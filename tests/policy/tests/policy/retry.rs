use std::{
    collections::HashSet,
    io,
    ops::ControlFlow,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use staunch::{
    Backoff, Breaker, CancellationToken, Class, Class::*, Classify, Deadline, Error, Jitter,
    Policy, Retry, Rule, Stop, events::What, testing::Recorder,
};
use tokio::time::sleep;

use crate::support::*;

fn within(total: Duration, retry: Retry) -> Policy {
    Policy::builder("test").timeout(total).retry(retry).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_class_decides_what_is_retried() {
    let unhinted = Overloaded { retry_after: None };
    let table = [
        (Transient, 3, 3, false),
        (Uncertain, 1, 3, true),
        (unhinted, 1, 3, true),
        (Overloaded { retry_after: Some(ms(5)) }, 3, 3, false),
        (Throttled { retry_after: None }, 3, 3, false),
        (Conflict, 3, 3, false),
        (Permanent, 1, 1, false),
        (Broken, 1, 1, true),
    ];
    for (class, plain, idempotent, in_doubt) in table {
        let (policy, backend) = (Policy::standard("test"), Backend::failing(class));
        let error = policy.call(|| backend.call()).await.unwrap_err();
        assert_eq!(
            (backend.count(), error.may_have_taken_effect()),
            (plain, in_doubt),
            "{class:?}"
        );
        assert_eq!((error.last(), error.class()), (Some(&class), class));
        let reason = match class {
            Permanent | Broken => None,
            _ if plain == 1 => Some(Stop::NotIdempotent),
            _ => Some(Stop::AttemptsExhausted),
        };
        assert_eq!(error.reason(), reason);

        Policy::standard("test").idempotent().call(|| backend.call()).await.unwrap_err();
        assert_eq!(backend.count(), plain + idempotent, "{class:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn doubt_from_an_earlier_attempt_is_kept() {
    for last in [Transient, Permanent] {
        let backend = Backend::instant([Err(Uncertain), Err(last)]);
        let error =
            Policy::standard("test").idempotent().call(|| backend.call()).await.unwrap_err();
        assert_eq!((error.class(), error.may_have_taken_effect()), (last, true));
    }
}

#[tokio::test(start_paused = true)]
async fn no_sleep_starts_that_the_deadline_would_cut_short() {
    let backend = Backend::failing(Transient);
    let policy = within(secs(15), every(secs(4)).max_attempts(100));
    let error = policy.call(|| backend.call()).await.unwrap_err();
    assert_eq!((backend.calls(), backend.age()), (vec![0, 4000, 8000, 12_000], 12_000));
    assert_eq!((error.reason(), error.last()), (Some(Stop::DeadlineExceeded), Some(&Transient)));
    assert!(!error.may_have_taken_effect());

    let backend = Backend::new([(ms(700), Err(Transient))]);
    within(secs(1), every(ms(500))).call(|| backend.call()).await.unwrap_err();
    assert_eq!(backend.age(), 700);
}

#[tokio::test(start_paused = true)]
async fn a_hang_ends_at_the_total_timeout_and_keeps_the_last_error() {
    let backend = Backend::new([(ms(0), Err(Transient)), (NEVER, Ok(0))]);
    let error = within(secs(1), every(ms(10))).call(|| backend.call()).await.unwrap_err();
    assert_eq!((backend.age(), error.reason()), (1000, Some(Stop::DeadlineExceeded)));
    assert_eq!((error.last(), error.may_have_taken_effect()), (Some(&Transient), true));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_timed_out_is_retried_only_if_idempotent() {
    let policy = retrying(every(ms(10)).attempt_timeout(ms(100)));
    let backend = Backend::hanging();
    let error = policy.call(|| backend.call()).await.unwrap_err();
    assert_eq!((error.reason(), backend.count()), (Some(Stop::AttemptTimedOut), 1));

    let backend = Backend::hanging();
    let error = policy.idempotent().call(|| backend.call()).await.unwrap_err();
    assert_eq!((error.reason(), backend.calls()), (Some(Stop::AttemptTimedOut), vec![0, 110, 220]));
}

#[tokio::test(start_paused = true)]
async fn a_hint_is_never_undercut_and_is_spread_upward() {
    let mut waits = HashSet::new();
    for _ in 0..50 {
        let backend = Backend::instant([Err(hinted(secs(2))), Ok(1)]);
        Policy::standard("test").call(|| backend.call()).await.unwrap();
        assert!((2000..=2401).contains(&backend.age()));
        waits.insert(backend.age());
    }
    assert!(waits.len() > 25);
}

#[tokio::test(start_paused = true)]
async fn a_hint_too_long_ends_the_call_at_once_and_is_in_the_error() {
    for (policy, hint) in
        [(retrying(Retry::new()), secs(3600)), (within(secs(1), Retry::new()), secs(2))]
    {
        let backend = Backend::failing(hinted(hint));
        let error = policy.call(|| backend.call()).await.unwrap_err();
        assert!(matches!(error.reason(), Some(Stop::RetryAfterTooLong { .. })));
        assert_eq!((backend.age(), backend.count(), error.retry_after()), (0, 1, Some(hint)));
    }
}

#[tokio::test(start_paused = true)]
async fn hints_do_not_lift_the_attempt_limit() {
    let backend = Backend::failing(hinted(ms(1)));
    let error = retrying(Retry::new()).call(|| backend.call()).await.unwrap_err();
    assert_eq!((backend.count(), error.reason()), (3, Some(Stop::AttemptsExhausted)));
}

#[tokio::test(start_paused = true)]
async fn each_class_has_its_own_delays_and_limit() {
    let backend = Backend::failing(Throttled { retry_after: None });
    retrying(Retry::new()).call(|| backend.call()).await.unwrap_err();
    let calls = backend.calls();
    assert!((1000..=1251).contains(&calls[1]) && (2000..=2501).contains(&(calls[2] - calls[1])));

    let backend = Backend::failing(Conflict);
    retrying(Retry::new()).call(|| backend.call()).await.unwrap_err();
    assert!(backend.age() <= 16);

    let conflicts = Backoff::linear(ms(1)).jitter(Jitter::None);
    let retry = every(ms(100)).on_conflict(Rule::new().max_attempts(5).backoff(conflicts));
    let backend = Backend::instant([Err(Transient), Err(Conflict)]);
    retrying(retry).call(|| backend.call()).await.unwrap_err();
    assert_eq!(backend.calls(), [0, 100, 101, 103, 106]);
}

#[tokio::test(start_paused = true)]
async fn clones_that_fail_together_do_not_return_together() {
    let events = Recorder::new();
    let policy =
        retrying(Retry::new().without_budget().max_attempts(2).listener(events.listener()));
    let calls = (0..1000).map(|_| {
        let policy = policy.clone();
        async move { policy.call(|| async { Err::<(), _>(Transient) }).await }
    });
    futures_util::future::join_all(calls).await;
    let delay = |event: staunch::events::Event| match event.what {
        What::Retry { delay, .. } => Some(delay),
        _ => None,
    };
    assert!(events.events().into_iter().filter_map(delay).collect::<HashSet<_>>().len() > 990);
}

#[tokio::test(start_paused = true)]
async fn cancellation_at_any_point_starts_no_further_attempt() {
    // Before the call, in the attempt, and in the sleep after it.
    for (cancel_at, attempts, in_doubt) in [(0, 0, false), (50, 1, true), (150, 1, false)] {
        let (backend, token) =
            (Backend::new([(ms(100), Err(Transient))]), CancellationToken::new());
        let (policy, deadline) =
            (retrying(every(secs(1))), Deadline::never().with_token(token.clone()));
        let cancel = async {
            if cancel_at > 0 {
                sleep(ms(cancel_at)).await;
            }
            token.cancel();
        };
        let (_, outcome) =
            tokio::join!(biased; cancel, deadline.scope(policy.call(|| backend.call())));
        let error = outcome.unwrap_err();
        assert_eq!(
            (error.reason(), error.may_have_taken_effect()),
            (Some(Stop::Cancelled), in_doubt)
        );
        assert_eq!((backend.count(), backend.age()), (attempts, cancel_at.into()));
    }
}

#[tokio::test(start_paused = true)]
async fn nested_policies_do_not_multiply_attempts() {
    let fresh = || ["a", "b", "c"].map(Policy::standard);
    let [a, b, c] = fresh();
    let backend = Backend::failing(Transient);
    let error = a.call(|| b.call(|| c.call(|| backend.call()))).await.unwrap_err();
    let error = error.flatten().flatten();
    assert_eq!((backend.count(), error.reason()), (3, Some(Stop::AttemptsExhausted)));

    // The failure is an `Ok`, which can carry no mark.
    fn is_503<E>(result: &Result<u32, E>) -> Option<Class> {
        matches!(result, Ok(503)).then_some(Transient)
    }
    let ([a, b, c], backend) = (fresh(), Backend::instant([Ok(503)]));
    let inner = || c.classify(is_503).call(|| backend.call());
    let response = a.classify(is_503).call(|| b.classify(is_503).call(inner)).await;
    assert_eq!((response.unwrap(), backend.count()), (503, 3));

    // The error is converted on its way out.
    let ([a, _, c], backend) = (fresh(), Backend::failing(Transient));
    let hidden = || async { c.call(|| backend.call()).await.map_err(|_| Transient) };
    let error = a.call(hidden).await.unwrap_err();
    assert_eq!((backend.count(), error.reason()), (3, Some(Stop::InnerGaveUp)));

    // The inner policy runs in another task.
    let ([a, b, _], backend) = (fresh(), Backend::failing(Transient));
    let spawned = || {
        let (b, backend) = (b.clone(), backend.clone());
        async { tokio::spawn(async move { b.call(|| backend.call()).await }).await.unwrap() }
    };
    a.call(spawned).await.unwrap_err();
    assert_eq!(backend.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn an_outer_policy_retries_what_an_inner_one_never_tried_to() {
    let timeout_only = Policy::builder("inner").timeout(ms(100)).build().unwrap();
    let backend = Backend::new([(NEVER, Ok(0)), (ms(0), Err(Transient)), (ms(0), Ok(7))]);
    let outcome =
        retrying(Retry::new()).idempotent().call(|| timeout_only.call(|| backend.call())).await;
    assert_eq!(outcome.unwrap(), 7);

    let (outer, inner) =
        (retrying(Retry::new().attempt_timeout(ms(100))), Policy::standard("inner"));
    let backend = Backend::new([(NEVER, Ok(0)), (ms(0), Ok(7))]);
    assert_eq!(outer.idempotent().call(|| inner.call(|| backend.call())).await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn an_old_response_does_not_stand_for_an_attempt_that_was_cut_off() {
    let backend = Backend::new([(ms(0), Ok(429)), (NEVER, Ok(200))]);
    let policy = retrying(Retry::new().attempt_timeout(secs(1)));
    let classify = |result: &Reply| (*result == Ok(429)).then_some(hinted(ms(1)));
    let error = policy.classify(classify).call(|| backend.call()).await.unwrap_err();
    assert!(error.may_have_taken_effect());
}

#[tokio::test(start_paused = true)]
async fn a_failed_response_is_dropped_before_the_next_attempt_needs_what_it_holds() {
    let connections = tokio::sync::Semaphore::new(1);
    let unavailable = |_: &Result<_, Class>| Some(Transient);
    let policy = Policy::standard("test");
    let response = policy.classify(unavailable).call(|| async { Ok(connections.acquire().await) });
    assert!(response.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn the_closure_sees_its_attempt() {
    let policy = retrying(every(ms(30)).attempt_timeout(ms(500)));
    let mut seen = Vec::new();
    for _ in 0..2 {
        let outcome = policy.call_with(|attempt| {
            assert_eq!(attempt.deadline().remaining(), Some(ms(500)));
            assert_eq!(Deadline::current().remaining(), Some(ms(500)));
            seen.push(attempt);
            async { Err::<(), _>(Transient) }
        });
        outcome.await.unwrap_err();
    }
    let facts =
        |index: usize| (seen[index].number(), seen[index].last_delay(), seen[index].last_class());
    assert_eq!([facts(0), facts(2)], [(1, None, None), (3, Some(ms(30)), Some(Transient))]);
    assert_eq!(seen[0].call_id(), seen[2].call_id());
    assert_ne!(seen[0].call_id(), seen[3].call_id());
}

#[tokio::test(start_paused = true)]
async fn the_callers_own_loop_can_borrow_mutably_inside_spawn() {
    async fn bump(count: &mut u32) -> Reply {
        *count += 1;
        if *count < 3 {
            sleep(NEVER).await
        }
        Ok(*count)
    }
    let task = tokio::spawn(async {
        let (policy, mut count) = (retrying(every(ms(5)).attempt_timeout(ms(10))), 0);
        let (started, mut attempts) = (tokio::time::Instant::now(), policy.idempotent().attempts());
        loop {
            assert_eq!(attempts.number(), count + 1);
            match attempts.run(bump(&mut count)).await {
                ControlFlow::Break(outcome) => break (outcome.unwrap(), started.elapsed()),
                ControlFlow::Continue(rest) => attempts = rest,
            }
        }
    });
    assert_eq!(task.await.unwrap(), (3, ms(30)));
}

#[test]
fn a_blocking_call_needs_no_runtime() {
    let retrier = every(ms(2)).timeout(secs(600)).build("test").unwrap();
    let (started, mut count) = (std::time::Instant::now(), 0);
    let outcome = retrier.call_blocking(|| {
        count += 1;
        assert!(Deadline::current().remaining().is_some());
        if count < 3 { Err(Transient) } else { Ok(count) }
    });
    assert_eq!(outcome.unwrap(), 3);
    assert!(started.elapsed() >= ms(4));

    let error = retrier.call_blocking(|| Err::<(), _>(Uncertain)).unwrap_err();
    assert_eq!(error.reason(), Some(Stop::NotIdempotent));
}

#[tokio::test(start_paused = true)]
async fn forever_outlasts_budgets_long_hints_and_an_open_breaker() {
    let policy =
        Policy::builder("test").retry(Retry::forever()).breaker(Breaker::new()).build().unwrap();
    let failures = std::iter::repeat_n(Err(Transient), 500);
    let backend = Backend::instant(failures.chain([Err(hinted(secs(86_400))), Ok(1)]));
    assert_eq!(policy.call(|| backend.call()).await.unwrap(), 1);
}

#[tokio::test]
async fn instant_failures_with_no_delay_let_other_tasks_run() {
    let policy = retrying(Retry::forever().backoff(Backoff::constant(Duration::ZERO)));
    static READY: AtomicU32 = AtomicU32::new(0);
    tokio::time::pause();
    tokio::spawn(async { READY.store(1, Relaxed) });
    let poll = || async { if READY.load(Relaxed) == 1 { Ok(()) } else { Err(Transient) } };
    policy.call(poll).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn settings_at_their_largest_do_not_panic() {
    let retry =
        Retry::new().backoff(Backoff::constant(Duration::MAX)).max_retry_after(Duration::MAX);
    let breaker =
        Breaker::new().open_for(Duration::MAX).window(Duration::MAX).consecutive_failures(1);
    let policy = Policy::builder("test").timeout(Duration::MAX).attempt_timeout(Duration::MAX);
    let policy = policy.retry(retry).breaker(breaker.min_span(ms(0))).build().unwrap();
    assert!(policy.to_string().contains("worst case"));
    for class in [hinted(Duration::MAX), hinted(Duration::MAX - secs(1)), Transient, Transient] {
        let call =
            Deadline::after(Duration::MAX).scope(policy.call(|| async { Err::<(), _>(class) }));
        assert!(!matches!(tokio::time::timeout(secs(1), call).await, Ok(Ok(()))));
    }
}

#[test]
fn a_setting_that_makes_no_sense_is_named() {
    let builder = || Policy::builder("payments");
    let error = builder().retry(Retry::new().max_attempts(0)).build().unwrap_err();
    let expected = r#"in "payments", `retry.max_attempts` is 0, but it must be at least 1"#;
    assert_eq!(error.to_string(), expected);

    let shrinking = Rule::new().backoff(Backoff::default().factor(f64::NAN));
    for (settings, setting) in [
        (builder().timeout(ms(0)), "timeout"),
        (builder().timeout(ms(1)).attempt_timeout(ms(2)), "attempt_timeout"),
        (builder().retry(Retry::new().on_conflict(shrinking)), "retry.on_conflict.backoff.factor"),
        (builder().breaker(Breaker::new().failure_rate(50.0)), "breaker.failure_rate"),
        (builder().breaker(Breaker::new().window(ms(500)).min_span(ms(500))), "breaker.window"),
        (builder().bulkhead(staunch::Bulkhead::new(0)), "bulkhead.limit"),
    ] {
        assert_eq!(settings.build().unwrap_err().setting(), setting);
    }
}

#[test]
fn only_io_errors_that_precede_sending_say_that_nothing_happened() {
    use io::ErrorKind::*;
    assert_eq!(io::Error::from(ConnectionRefused).class(), Transient);
    for kind in [TimedOut, ConnectionReset, BrokenPipe, HostUnreachable, InvalidData, Other] {
        assert!(io::Error::from(kind).class().may_have_taken_effect(), "{kind:?}");
    }
}

#[test]
fn the_error_is_small() {
    assert!(size_of::<Error<io::Error>>() <= 80, "{}", size_of::<Error<io::Error>>());
}

#[tokio::test(start_paused = true)]
async fn a_fallback_sees_why_and_skips_final_answers() {
    let policy = Policy::standard("test");
    let down = policy.call(|| async { Err(Transient) });
    let answer = down.fallback(|error| async move { Ok(error.reason()) }).await;
    assert_eq!(answer.unwrap(), Some(Stop::AttemptsExhausted));
    let refused = policy.call(|| async { Err(Permanent) }).fallback_value(1).await;
    assert_eq!(refused.unwrap_err().class(), Permanent);

    // A give-up that a fallback has dealt with does not stop the outer policy's retries.
    let backend = Backend::instant([Err(Transient), Ok(2)]);
    let page = || async {
        let extra = policy.call(|| async { Err(Transient) }).fallback_value(1).await.unwrap();
        Ok::<_, Class>(extra + backend.call().await?)
    };
    assert_eq!(Policy::standard("outer").call(page).await.unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_call_keeps_the_settings_that_it_began_with() {
    let settings = |attempts, delay, limit| {
        Policy::builder("test")
            .attempt_timeout(ms(limit))
            .retry(every(ms(delay)).max_attempts(attempts))
    };
    let (policy, backend) = (settings(3, 10, 100).build().unwrap(), Backend::hanging());
    let change = async {
        sleep(ms(50)).await;
        policy.reconfigure(settings(2, 1, 5)).unwrap();
    };
    let (outcome, ()) = tokio::join!(policy.idempotent().call(|| backend.call()), change);
    assert_eq!(
        (outcome.unwrap_err().reason(), backend.calls()),
        (Some(Stop::AttemptTimedOut), vec![0, 110, 220])
    );

    let backend = Backend::hanging();
    policy.idempotent().call(|| backend.call()).await.unwrap_err();
    assert_eq!(backend.calls(), [0, 6]);
}

#[tokio::test(start_paused = true)]
async fn work_that_drops_an_unfinished_call_is_repeated_only_if_that_call_is_idempotent() {
    use futures_util::{FutureExt, future::try_join};
    use staunch::idempotency::{Idempotency, Key, MemoryStore};

    for (way, is_idempotent) in (0..3).flat_map(|way| [(way, false), (way, true)]) {
        let (inner, charges) = (&Policy::standard("inner"), &AtomicU32::new(0));
        let charge = move || {
            inner.classify(staunch::ByClass).idempotent_if(is_idempotent).call(move || async move {
                charges.fetch_add(1, Relaxed);
                sleep(ms(50)).await;
                Ok::<_, Class>(())
            })
        };
        let refusal = || async { Err::<(), _>(Error::<Class>::from(Stop::at_capacity(None))) };
        let work = || match way {
            0 => async { tokio::try_join!(charge(), refusal()) }.boxed_local(),
            // This one drops the charge only when it is dropped itself.
            1 => try_join(charge(), refusal()).boxed_local(),
            _ => async {
                let _ = tokio::time::timeout(ms(10), charge()).await;
                refusal().await.map(|()| ((), ()))
            }
            .boxed_local(),
        };
        let outer = every(ms(10)).without_budget().build("outer").unwrap();
        let error = outer.classify_err(|_: &Error<Class>| Transient).call(work).await.unwrap_err();
        let expected = if is_idempotent { (3, false) } else { (1, true) };
        assert_eq!((charges.swap(0, Relaxed), error.may_have_taken_effect()), expected, "{way}");

        let (orders, key) =
            (Idempotency::new("order", MemoryStore::new()), Key::once_per_id("1", &()).unwrap());
        for _ in 0..3 {
            orders.all_or_nothing().run(&key, work).await.unwrap_err();
        }
        assert_eq!(charges.load(Relaxed), expected.0, "{way}");
    }
}
