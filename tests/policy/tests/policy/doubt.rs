//! Ways in which doubt could be lost between a policy and the key that it runs under.

use staunch::{
    Class::{self, Transient, Uncertain},
    Policy,
    idempotency::{Error, Idempotency, Key, MemoryStore},
};

use crate::support::*;

fn records() -> (Idempotency, Key) {
    (Idempotency::new("charge", MemoryStore::new()), Key::once_per_id("order", &()).unwrap())
}

fn left_in_doubt<T, E>(outcome: Result<T, Error<E>>) -> bool {
    matches!(outcome, Err(Error::Failed { in_doubt: true, .. }))
}

#[tokio::test(start_paused = true)]
async fn a_fallback_that_fails_keeps_the_first_calls_doubt() {
    let policy = Policy::standard("test");
    let backup = |_| policy.call(|| async { Reply::Err(Transient) });
    let error = policy.call(|| async { Err(Uncertain) }).fallback(backup).await.unwrap_err();
    assert_eq!((error.class(), error.may_have_taken_effect()), (Transient, true));
}

#[tokio::test(start_paused = true)]
async fn doubt_outlives_an_error_that_is_converted() {
    let ((charges, key), policy) = (records(), Policy::standard("test"));
    // The last error is a refusal, but the attempt after it hung.
    let charge = || async {
        let backend = Backend::new([(ms(0), Err(Transient)), (NEVER, Ok(1))]);
        policy.call(|| backend.call()).await.map_err(|error| error.into_last().unwrap())
    };
    assert!(left_in_doubt(charges.all_or_nothing().run(&key, charge).await));
    assert!(retrying(every(ms(1))).call(charge).await.unwrap_err().may_have_taken_effect());
}

#[tokio::test(start_paused = true)]
async fn saying_that_nothing_happened_does_not_cover_what_the_work_does_next() {
    let (charges, key) = records();
    let outcome = charges.run_with(&key, |claim| async move {
        claim.nothing_happened();
        Backend::new([(ms(1), Err(Uncertain))]).call().await
    });
    assert!(left_in_doubt(outcome.await));
}

#[tokio::test(start_paused = true)]
async fn the_work_can_say_that_a_read_which_timed_out_did_nothing() {
    let ((charges, key), policy, stock) = (records(), Policy::standard("test"), Backend::hanging());
    let outcome = charges.run_with(&key, async |claim| {
        policy.idempotent().call(|| stock.call()).await.inspect_err(|_| claim.nothing_happened())
    });
    assert!(matches!(outcome.await, Err(Error::Failed { in_doubt: false, .. })));
}

#[tokio::test(start_paused = true)]
async fn a_rerun_that_is_refused_leaves_the_first_runs_doubt() {
    let (charges, key) = records();
    let failing = |class: Class| move || async move { Reply::Err(class) };
    assert!(left_in_doubt(charges.run(&key, failing(Uncertain)).await));
    assert!(left_in_doubt(
        charges.safe_to_rerun().all_or_nothing().run(&key, failing(Transient)).await
    ));
    let other = Key::once_per_id("order", &1).unwrap();
    assert!(matches!(charges.run(&other, failing(Transient)).await, Err(Error::Mismatch)));
}
