//! How a record falls in doubt, and how it gets out.

use std::{
    io,
    sync::{Arc, Mutex},
};

use futures_util::future::join_all;
use staunch_core::{Class, events::What};
use staunch_idempotency::{Error, Idempotency, MemoryStore, Recovery, Status};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_panic_leaves_doubt_for_thirty_days_and_the_error_names_the_ways_out() {
    let (calls, runs) = (in_memory().window(secs(60)), Runs::default());
    let call = calls.all_or_nothing();
    tokio::spawn(async { call.run(&key(), forbidden::<u32>).await }).await.unwrap_err();
    sleep(secs(30 * 86_400 - 1)).await;
    let message = replayed(&calls, &key()).await.unwrap_err().to_string();
    assert!(["recover", "resolve", "safe_to_rerun"].iter().all(|way| message.contains(way)));
    sleep(secs(1)).await;
    calls.run(&key(), || runs.run()).await.unwrap();
}

#[tokio::test]
async fn work_that_says_nothing_happened_frees_its_key() {
    let (calls, key) = (in_memory(), key());
    let result = calls.run_with(&key, |claim| {
        assert_eq!(claim.downstream_key(), calls.downstream_key(&key).unwrap());
        claim.nothing_happened();
        refused::<u32>()
    });
    assert!(matches!(result.await, Err(Error::Failed { in_doubt: false, .. })));
    assert_eq!(status(&calls, &key).await, None);
}

#[tokio::test]
async fn a_class_frees_the_key_only_under_all_or_nothing() {
    let (calls, work) = (in_memory(), || async { Err::<u32, _>("declined") });
    let classed = || calls.call().classify_err(|_: &&str| Class::Permanent);
    classed().all_or_nothing().run(&key(), work).await.unwrap_err();
    assert_eq!(status(&calls, &key()).await, None);
    classed().run(&key(), work).await.unwrap_err();
    assert!(is_in_doubt(&calls, &key()).await);
}

#[tokio::test(start_paused = true)]
async fn a_crowd_in_many_processes_asks_once_after_the_settling_delay() {
    for (answer, expected, reruns) in [
        (Recovery::Found(7), Some(7), 0),
        (Recovery::NeverHappened, Some(1), 1),
        (Recovery::Unknown, None, 0),
    ] {
        let (store, asked, runs, key) =
            (MemoryStore::new(), Runs::default(), Runs::default(), key());
        let process = || Idempotency::new("charge", store.clone());
        put_in_doubt(&process(), &key).await;
        let hook = |doubt: staunch_idempotency::Doubt| {
            assert!(doubt.age() >= secs(10) && *doubt.key() == key);
            async {
                asked.run_for(secs(2)).await.unwrap();
                answer.clone()
            }
        };
        for result in
            join_all((0..50).map(|_| process().recover(hook).run(&key, || runs.run()))).await
        {
            assert!(matches!(result, Ok(_) | Err(Error::InDoubt)));
            assert_eq!(result.ok().map(|outcome| outcome.value), expected);
        }
        assert_eq!((asked.count(), runs.count()), (1, reruns));
        assert_eq!(is_in_doubt(&process(), &key).await, expected.is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_cannot_wait_for_the_settling_delay_is_told_at_once() {
    let (calls, started) = (in_memory().settle_after(secs(31)), Instant::now());
    put_in_doubt(&calls, &key()).await;
    let result = calls.recover(|_| async { Recovery::Found(7) }).run(&key(), forbidden).await;
    assert!(matches!(result, Err(Error::InDoubt)) && started.elapsed().is_zero());
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_hangs_or_is_dropped_lets_the_next_caller_recover() {
    let (calls, key) = (in_memory().settle_after(ms(0)), key());
    put_in_doubt(&calls, &key).await;
    let hanging = || calls.recover(|_| std::future::pending()).run(&key, forbidden::<u32>);
    assert!(matches!(hanging().await, Err(Error::InDoubt)));
    tokio::time::timeout(secs(1), hanging()).await.unwrap_err();
    sleep(ms(1)).await;
    assert_eq!(calls.in_doubt(None, 10).await.unwrap().items.len(), 1);
    let found = calls.recover(|_| async { Recovery::Found(7) }).run(&key, forbidden).await.unwrap();
    assert_eq!((found.value, found.replayed), (7, true));
}

#[tokio::test(start_paused = true)]
async fn an_answer_is_void_if_the_owner_comes_back_meanwhile() {
    let ((link, calls), runs, key) = (Link::with_calls(MemoryStore::new()), Runs::default(), key());
    link.set("renew", Fault::Down);
    let recovery = async {
        sleep(secs(41)).await;
        let hook = |_| async {
            link.heal();
            sleep(secs(10)).await;
            Recovery::NeverHappened
        };
        link.bypass(&calls).recover(hook).run(&key, forbidden::<u32>).await.unwrap().value
    };
    let (owner, recovered) = tokio::join!(calls.run(&key, || runs.run_for(secs(60))), recovery);
    assert_eq!((owner.unwrap().value, recovered), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn work_learns_that_its_lease_is_lost_before_its_record_is_in_doubt() {
    let ((link, calls), key) = (Link::with_calls(MemoryStore::new()), key());
    let (link, calls, key) = (&link, &calls, &key);
    let outcome = calls.run_with(key, |claim| async move {
        sleep(secs(100)).await;
        assert!(!claim.is_lost());
        link.set("renew", Fault::Hang);
        claim.lost().await;
        assert_eq!(status(calls, key).await, Some(Status::Running));
        io::Result::Ok(1)
    });
    assert!(outcome.await.unwrap().recorded);
}

#[tokio::test(start_paused = true)]
async fn listeners_hear_of_doubt_its_settling_and_replays() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = heard.clone();
    let calls = in_memory().listener(move |event| log.lock().unwrap().push(event.what.clone()));
    put_in_doubt(&calls, &key()).await;
    calls.recover(|_| async { Recovery::Found(7) }).run(&key(), forbidden).await.unwrap();
    replayed(&calls, &key()).await.unwrap();
    // One call leaves the record in doubt, and the next meets it so.
    assert_eq!(
        *heard.lock().unwrap(),
        [What::InDoubt, What::InDoubt, What::Settled { how: "found" }, What::Replayed]
    );
}

#[tokio::test(start_paused = true)]
async fn work_does_not_start_on_a_claim_that_was_taken_over_before_its_reply_came() {
    let (link, calls) = Link::with_calls(MemoryStore::new());
    let (calls, runs, key) = (calls.lease(secs(1)), Runs::default(), key());
    link.set("claim", Fault::Slow(secs(3)));
    let heir = link.bypass(&calls).safe_to_rerun().run(&key, || runs.run());
    let (slow, heir) = tokio::join!(biased; replayed(&calls, &key), heir);
    assert!(matches!(slow, Err(Error::InProgress)) && heir.is_ok());
    assert_eq!(calls.run(&key_of("no heir"), || runs.run()).await.unwrap().value, 2);
}
