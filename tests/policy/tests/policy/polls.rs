//! Looking for a value until it is ready.

use staunch::{CancellationToken, Class, Deadline, Error, Policy, Stop, breaker::State};
use tokio::time::{Instant, sleep};

use crate::support::*;

/// Polls for a minute. `answer` is given the time since the start.
async fn poll(
    policy: &Policy,
    idempotent: bool,
    answer: impl Fn(std::time::Duration) -> Result<Option<u32>, Class>,
) -> (Result<u32, Error<Class>>, Vec<std::time::Duration>) {
    let (began, mut looks) = (Instant::now(), Vec::new());
    let polling = policy.idempotent().idempotent_if(idempotent).poll(secs(60));
    let outcome = polling.call(|| {
        looks.push(began.elapsed());
        std::future::ready(answer(began.elapsed()))
    });
    (outcome.await, looks)
}

#[tokio::test(start_paused = true)]
async fn a_value_is_found_whenever_it_becomes_ready() {
    for ready_at in [0, 1, 400, 9_000, 45_000, 59_700].map(ms) {
        let policy = Policy::standard("test");
        let (value, looks) = poll(&policy, false, |now| Ok((now >= ready_at).then_some(7))).await;
        assert_eq!((value.unwrap(), policy.circuit().state()), (7, State::Closed));
        assert!(looks.len() < 30 && looks[looks.len() - 1] <= ready_at + secs(5), "{looks:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn it_ends_in_time_with_no_doubt() {
    let began = Instant::now();
    let error = poll(&Policy::standard("test"), false, |_| Ok(None)).await.0.unwrap_err();
    assert_eq!((error.reason(), error.may_have_taken_effect()), (Some(Stop::NotReady), false));
    assert!((secs(59)..=secs(60)).contains(&began.elapsed()));
}

#[tokio::test(start_paused = true)]
async fn it_outlasts_an_outage_and_obeys_a_hint() {
    for class in [Class::Transient, Class::Uncertain, hinted(secs(35))] {
        let answer = |now| if now < secs(20) { Err(class) } else { Ok(Some(7)) };
        let (value, looks) = poll(&Policy::standard("test"), true, answer).await;
        assert_eq!(value.unwrap(), 7);
        assert!(
            looks.len() < 25 && looks[1] >= class.retry_after().unwrap_or_default(),
            "{looks:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn it_stops_at_what_must_not_be_repeated() {
    for (class, idempotent) in
        [(Class::Permanent, true), (Class::Uncertain, false), (hinted(secs(61)), true)]
    {
        let (outcome, looks) = poll(&Policy::standard("test"), idempotent, |_| Err(class)).await;
        assert_eq!((outcome.unwrap_err().into_last(), looks.len()), (Some(class), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn the_callers_deadline_and_token_end_it() {
    let (policy, token, began) =
        (Policy::standard("test"), CancellationToken::new(), Instant::now());
    let never = || {
        policy
            .poll(std::time::Duration::MAX)
            .every(secs(1))
            .call(|| async { Ok::<Option<()>, Class>(None) })
    };
    assert_eq!(
        Deadline::after(secs(5)).scope(never()).await.unwrap_err().reason(),
        Some(Stop::NotReady)
    );
    assert!(began.elapsed() <= secs(5));
    let cancel = async {
        sleep(ms(1500)).await;
        token.cancel();
    };
    let (outcome, ()) =
        tokio::join!(Deadline::never().with_token(token.clone()).scope(never()), cancel);
    assert_eq!(outcome.unwrap_err().reason(), Some(Stop::Cancelled));
}

#[tokio::test(start_paused = true)]
async fn with_no_time_it_looks_once() {
    let (policy, backend) =
        (Policy::standard("test"), Backend::new([(ms(20), Ok(0)), (ms(20), Ok(7))]));
    let look = || async { Ok::<_, Class>(Some(backend.call().await?).filter(|it| *it > 0)) };
    assert_eq!(policy.poll(ms(0)).call(look).await.unwrap_err().reason(), Some(Stop::NotReady));
    assert_eq!(policy.poll(ms(0)).call(look).await.unwrap(), 7);
}
