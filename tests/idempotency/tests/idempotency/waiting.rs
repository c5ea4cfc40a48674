//! Duplicates that wait, and callers that leave.

use futures_util::future::join_all;
use staunch_core::{Deadline, Stop};
use staunch_idempotency::{Error, MemoryStore, Status, StoreError};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_thousand_duplicates_poll_as_one() {
    let ((link, calls), runs, key) = (Link::with_calls(MemoryStore::new()), Runs::default(), key());
    let started = Instant::now();
    let elsewhere = link.bypass(&calls).call().run(&key, || runs.run_for(secs(20)));
    let duplicates = join_all((0..1000).map(|_| async {
        sleep(ms(1)).await;
        replayed(&calls, &key).await.unwrap()
    }));
    assert_eq!(tokio::join!(elsewhere, duplicates).1, [1; 1000]);
    assert!(started.elapsed() <= ms(20_510), "{:?}", started.elapsed());
    assert!(link.steps() < 2100, "two looks each, and the polls: {}", link.steps());
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_in_the_owners_process_is_answered_at_once() {
    let (calls, runs, key, started) = (in_memory(), Runs::default(), key(), Instant::now());
    join_all((0..2).map(|_| calls.run(&key, || runs.run_for(secs(7))))).await;
    assert_eq!(started.elapsed(), secs(7));
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_waits_30_seconds_or_until_its_deadline() {
    let (calls, runs, key, started) = (in_memory(), Runs::default(), key(), Instant::now());
    let duplicates = async {
        let hurried = Deadline::after(secs(2)).scope(replayed(&calls, &key)).await;
        assert!(matches!(hurried, Err(Error::Stopped(Stop::DeadlineExceeded))));
        assert!(matches!(replayed(&calls, &key).await, Err(Error::InProgress)));
        assert_eq!(started.elapsed(), secs(32));
    };
    tokio::join!(biased; calls.run(&key, || runs.run_for(secs(100))), duplicates).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn when_the_owner_frees_the_key_one_of_its_duplicates_runs() {
    let (calls, runs, key) = (in_memory(), Runs::default(), key());
    let owner = calls.all_or_nothing().run(&key, || async {
        sleep(secs(1)).await;
        refused::<u32>().await
    });
    let duplicates = join_all((0..20).map(|_| calls.run(&key, || runs.run_for(secs(1)))));
    let (_, outcomes) = tokio::join!(biased; owner, duplicates);
    assert!(outcomes.into_iter().all(|outcome| outcome.unwrap().value == 1));
}

#[tokio::test(start_paused = true)]
async fn a_call_dropped_at_any_point_leaves_a_true_record() {
    // The claim takes until 10 ms, the work until 20, and the store is down for the completion.
    for (dropped_at, expected) in [(5, "free"), (15, "in doubt"), (25, "done")] {
        let ((link, calls), runs, key) =
            (Link::with_calls(MemoryStore::new()), Runs::default(), key());
        link.set("claim", Fault::Slow(ms(10)));
        let work = || {
            link.set("complete", Fault::Hang);
            runs.run_for(ms(10))
        };
        timeout(ms(dropped_at), calls.run(&key, work)).await.unwrap_err();
        link.heal();
        sleep(ms(1)).await;
        let found = match status(&calls, &key).await {
            None => "free",
            Some(Status::InDoubt { .. }) => "in doubt",
            Some(Status::Done { .. }) => "done",
            other => panic!("{other:?}"),
        };
        assert_eq!(found, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_arrives_after_its_release_is_released_too() {
    let (link, calls) = Link::with_calls(MemoryStore::new());
    link.set("claim", Fault::ArriveLate(ms(500)));
    replayed(&calls, &key()).await.unwrap_err();
    sleep(secs(2)).await;
    assert_eq!(status(&calls, &key()).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_hangs_fails_the_call_in_five_seconds() {
    let ((link, calls), started) = (Link::with_calls(MemoryStore::new()), Instant::now());
    link.set("", Fault::Hang);
    assert!(matches!(replayed(&calls, &key()).await, Err(Error::Store(StoreError::TimedOut))));
    assert_eq!(started.elapsed(), secs(5));
}

#[tokio::test(start_paused = true)]
async fn a_deadline_keeps_work_from_starting_but_not_a_result_from_being_recorded() {
    let ((link, calls), runs, key) = (Link::with_calls(MemoryStore::new()), Runs::default(), key());
    let late = Deadline::after(ms(0)).scope(replayed(&calls, &key)).await;
    assert!(matches!(late, Err(Error::Stopped(_))) && link.steps() == 0);
    link.set("complete", Fault::Slow(secs(1)));
    let outcome = Deadline::after(secs(1)).scope(calls.run(&key, || runs.run_for(secs(100)))).await;
    assert!(outcome.unwrap().recorded);
}
