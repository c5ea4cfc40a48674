//! Cases that hold on every store. Each store's module runs them all.

use std::{
    io,
    io::ErrorKind::{ConnectionRefused, TimedOut},
    sync::Arc,
};

use futures_util::future::join_all;
use staunch_idempotency::{
    Error, Fingerprint, Idempotency, Key, Recovery, Store,
    store::{Action, Reply, Step, Token},
    testing,
};
use staunch_policy::Policy;
use staunch_retry::Retry;
use testkit::{Worker, worker};
use tokio::{sync::oneshot, task::JoinHandle};

use crate::support::*;

type Shared = Arc<dyn Store>;

pub async fn all(store: impl Store) {
    let store: Shared = Arc::new(store);
    macro_rules! run {
        ($($case:path),* $(,)?) => {
            [$((stringify!($case), tokio::spawn($case(store.clone())))),*]
        };
    }
    let cases = run![
        testing::check_store,
        equal_requests_at_once_run_once,
        another_amount_is_a_mismatch_while_running_and_when_done,
        once_per_request_runs_each_request_once,
        json_in_another_order_and_spacing_runs_once,
        a_refused_shipment_after_a_charge_leaves_doubt,
        all_or_nothing_work_that_was_refused_frees_the_key,
        work_that_outlasts_three_leases_runs_once,
        an_owner_that_was_taken_over_can_neither_overwrite_nor_delete,
        an_owner_in_doubt_that_finishes_is_replayed,
        a_refused_duplicate_leaves_the_owners_record,
        steps_sent_twice_count_once,
        a_claim_whose_reply_is_lost_is_released,
        a_result_is_recorded_once_the_store_is_back,
        a_result_that_is_too_large_or_unreadable_never_runs_again,
        an_operator_lists_inspects_and_resolves,
    ];
    for (name, case) in cases {
        assert!(case.await.is_ok(), "{name}");
    }
}

type Held = (oneshot::Sender<io::Result<u32>>, JoinHandle<Result<(u32, bool), Error<io::Error>>>);

/// Starts work that ends with what it is sent, and gives its value and whether that was recorded.
async fn hold(calls: &Idempotency) -> Held {
    let ((started, running), (end, ending)) = (oneshot::channel(), oneshot::channel());
    let call = calls.all_or_nothing();
    let task = tokio::spawn(async move {
        let work = || async {
            started.send(()).unwrap();
            ending.await.unwrap()
        };
        call.run(&key(), work).await.map(|outcome| (outcome.value, outcome.recorded))
    });
    running.await.unwrap();
    (end, task)
}

async fn equal_requests_at_once_run_once(store: Shared) {
    let ((_, calls), runs, key) = (Link::with_calls(store), Runs::default(), key());
    let outcomes = join_all((0..200).map(|_| calls.run(&key, || runs.run_for(ms(50))))).await;
    let outcomes: Vec<_> = outcomes.into_iter().map(Result::unwrap).collect();
    assert!(outcomes.iter().all(|outcome| outcome.value == 1));
    assert_eq!((runs.count(), outcomes.iter().filter(|outcome| !outcome.replayed).count()), (1, 1));
}

async fn another_amount_is_a_mismatch_while_running_and_when_done(store: Shared) {
    let (_, calls) = Link::with_calls(store);
    let other = Key::once_per_id("order-17", &251).unwrap();
    let (end, first) = hold(&calls).await;
    assert!(matches!(replayed(&calls, &other).await, Err(Error::Mismatch)));
    end.send(Ok(1)).unwrap();
    first.await.unwrap().unwrap();
    assert!(matches!(replayed(&calls, &other).await, Err(Error::Mismatch)));
    assert_eq!(replayed(&calls, &key()).await.unwrap(), 1);
}

async fn once_per_request_runs_each_request_once(store: Shared) {
    let ((_, calls), runs) = (Link::with_calls(store), Runs::default());
    for (cents, run) in [(250, 1), (251, 2), (250, 1)] {
        let key = Key::once_per_request("order-17", &cents).unwrap();
        assert_eq!(calls.run(&key, || runs.run()).await.unwrap().value, run);
    }
}

async fn json_in_another_order_and_spacing_runs_once(store: Shared) {
    let ((_, calls), runs) = (Link::with_calls(store), Runs::default());
    for text in [r#"{"a":1,"b":[{"c":2,"d":3}]}"#, "{ \"b\": [ {\"d\":3, \"c\":2} ],\n \"a\": 1 }"]
    {
        let key = Key::once_per_request_with("17", Fingerprint::of_json(text).unwrap()).unwrap();
        assert_eq!(calls.run(&key, || runs.run()).await.unwrap().value, 1);
    }
}

async fn a_refused_shipment_after_a_charge_leaves_doubt(store: Shared) {
    let ((_, calls), charges) = (Link::with_calls(store), Runs::default());
    let work = || async {
        charges.run().await?;
        refused::<u32>().await
    };
    assert!(matches!(calls.run(&key(), work).await, Err(Error::Failed { in_doubt: true, .. })));
    assert!(matches!(calls.run(&key(), work).await, Err(Error::InDoubt)));
    assert_eq!(charges.count(), 1);
}

async fn all_or_nothing_work_that_was_refused_frees_the_key(store: Shared) {
    let (_, calls) = Link::with_calls(store);
    // Refusals after a timeout do not undo the doubt that it left.
    for (first, in_doubt) in [(ConnectionRefused, false), (TimedOut, true)] {
        let payments = Policy::builder("payments").retry(Retry::new()).build().unwrap();
        let mut failures = vec![ConnectionRefused, ConnectionRefused, first];
        let attempt = || std::future::ready(io::Result::<u32>::Err(failures.pop().unwrap().into()));
        let work = || payments.idempotent().call(attempt);
        calls.all_or_nothing().run(&key(), work).await.unwrap_err();
        assert!(failures.is_empty());
        assert_eq!(status(&calls, &key()).await.is_some(), in_doubt);
    }
}

async fn work_that_outlasts_three_leases_runs_once(store: Shared) {
    let ((link, calls), runs, key) = (Link::with_calls(store), Runs::default(), key());
    // These duplicates would take over the moment that the lease ran out.
    let eager =
        || link.bypass(&calls).lease(secs(2)).safe_to_rerun().run(&key, || runs.run_for(ms(6500)));
    let (first, second) = tokio::join!(eager(), eager());
    assert_eq!((first.unwrap().value, second.unwrap().value, runs.count()), (1, 1, 1));
}

/// Starts work and ends its lease behind its back, as if its process had been paused that long.
async fn pause_an_owner(store: &Shared) -> (Link, Idempotency, Held) {
    let (link, calls) = Link::with_calls(store.clone());
    link.set("renew", Fault::Down);
    let held = hold(&calls).await;

    let id = format!("{}::{}", calls.name(), key().id()).as_str().into();
    let step = |owner, action| Step::new(owner, key().fingerprint(), secs(600), action);
    let read = store.apply(&id, &step(Token::random(), Action::Read)).await;
    let Ok(Reply::Refused(Some(record))) = read else { panic!("{read:?}") };
    store.apply(&id, &step(record.owner, Action::Renew { lease: ms(0) })).await.unwrap();
    (link.clone(), link.bypass(&calls), held)
}

async fn an_owner_that_was_taken_over_can_neither_overwrite_nor_delete(store: Shared) {
    for heir_is_done in [false, true] {
        for ending in [Ok(1), refused().await, Err(TimedOut.into())] {
            let (link, calls, (end, old_owner)) = pause_an_owner(&store).await;
            calls
                .resolve(&doubt_of(&calls, &key()).await, Recovery::<u32>::NeverHappened)
                .await
                .unwrap();
            let (end_heir, heir) = hold(&calls).await;
            let finish_heir = async {
                end_heir.send(Ok(2)).unwrap();
                assert_eq!(heir.await.unwrap().unwrap(), (2, true));
            };
            let wake_old_owner = async {
                let before = status(&calls, &key()).await;
                link.heal();
                end.send(ending).unwrap();
                assert!(!old_owner.await.unwrap().is_ok_and(|(_, recorded)| recorded));
                assert_eq!(status(&calls, &key()).await, before);
            };
            if heir_is_done {
                (finish_heir.await, wake_old_owner.await)
            } else {
                (wake_old_owner.await, finish_heir.await)
            };
            assert_eq!(replayed(&calls, &key()).await.unwrap(), 2);
        }
    }
}

async fn an_owner_in_doubt_that_finishes_is_replayed(store: Shared) {
    let (_, calls, (end, owner)) = pause_an_owner(&store).await;
    let calls = calls.settle_after(ms(0));
    let unknown =
        calls.recover(|_| async { Recovery::Unknown }).run(&key(), forbidden::<u32>).await;
    assert!(matches!(unknown, Err(Error::InDoubt)));
    end.send(Ok(1)).unwrap();
    assert_eq!(owner.await.unwrap().unwrap(), (1, true));
    assert_eq!(replayed(&calls, &key()).await.unwrap(), 1);
}

async fn a_refused_duplicate_leaves_the_owners_record(store: Shared) {
    let (link, calls) = Link::with_calls(store);
    let (end, owner) = hold(&link.bypass(&calls)).await;
    assert!(matches!(
        calls.call().no_wait().run(&key(), forbidden::<u32>).await,
        Err(Error::InProgress)
    ));
    link.set("claim", Fault::LoseReply);
    assert!(matches!(replayed(&calls, &key()).await, Err(Error::Store(_))));
    calls.shutdown().await;
    assert_eq!(link.steps(), 3, "two claims and the clean-up");
    assert_eq!(status(&calls, &key()).await, Some(staunch_idempotency::Status::Running));
    end.send(Ok(1)).unwrap();
    assert_eq!(owner.await.unwrap().unwrap(), (1, true));
}

async fn steps_sent_twice_count_once(store: Shared) {
    let ((link, calls), runs) = (Link::with_calls(store), Runs::default());
    link.set("", Fault::SendTwice);
    put_in_doubt(&calls, &key_of("doubt")).await;
    for (key, number) in [(key(), 1), (key_of("doubt"), 2)] {
        let first = calls.safe_to_rerun().run(&key, || runs.run()).await.unwrap();
        assert_eq!((first.value, first.replayed, first.recorded), (number, false, true));
        assert_eq!(replayed(&calls, &key).await.unwrap(), number);
    }
}

async fn a_claim_whose_reply_is_lost_is_released(store: Shared) {
    let ((link, calls), runs) = (Link::with_calls(store), Runs::default());
    link.set("claim", Fault::LoseReply);
    assert!(matches!(replayed(&calls, &key()).await, Err(Error::Store(_))));
    assert!(!link.bypass(&calls).run(&key(), || runs.run()).await.unwrap().replayed);
}

async fn a_result_is_recorded_once_the_store_is_back(store: Shared) {
    let (link, calls) = Link::with_calls(store);
    let (end, owner) = hold(&calls).await;
    link.set("", Fault::Down);
    end.send(Ok(1)).unwrap();
    assert_eq!(owner.await.unwrap().unwrap(), (1, false));
    assert!(matches!(replayed(&calls, &key()).await, Err(Error::Store(_))));
    link.heal();
    assert_eq!(replayed(&calls, &key()).await.unwrap(), 1);
}

async fn a_result_that_is_too_large_or_unreadable_never_runs_again(store: Shared) {
    let calls = Link::with_calls(store).1.max_result_size(100);
    for (length, reason) in [(200, "`max_result_size` is 100"), (5, "expects u32")] {
        let key = key_of(length);
        let first = calls.run(&key, || async { io::Result::Ok("x".repeat(length)) }).await.unwrap();
        assert_eq!((first.value.len(), first.recorded), (length, length < 100));
        let error = calls.safe_to_rerun().run(&key, forbidden::<u32>).await.unwrap_err();
        assert!(
            matches!(error, Error::Unreplayable(_)) && error.to_string().contains(reason),
            "{error}"
        );
    }
}

async fn an_operator_lists_inspects_and_resolves(store: Shared) {
    let ((_, calls), runs) = (Link::with_calls(store), Runs::default());
    let found = key_of("{}:*?[\\\0é%").scope("{}");
    let lost = Key::once_per_request("é".repeat(256), &1).unwrap().scope("\0".repeat(256));
    put_in_doubt(&calls, &found).await;
    put_in_doubt(&calls, &lost).await;

    let (mut listed, mut cursor) = (std::collections::HashSet::new(), None);
    while {
        let page = calls.in_doubt(cursor.as_deref(), 1).await.unwrap();
        listed.extend(page.items.iter().map(|doubt| doubt.key().clone()));
        cursor = page.next;
        cursor.is_some()
    } {}
    assert_eq!(listed, [found.clone(), lost.clone()].into());
    let by_id_alone = Key::once_per_id(found.id(), &()).unwrap().scope("{}");
    assert_eq!(calls.inspect(&by_id_alone).await.unwrap().unwrap().key, found);
    let doubt = doubt_of(&calls, &by_id_alone).await;

    calls.resolve(&doubt, Recovery::Found(7)).await.unwrap();
    assert!(matches!(
        calls.resolve(&doubt, Recovery::<u32>::NeverHappened).await,
        Err(Error::NotInDoubt)
    ));
    assert_eq!(replayed(&calls, &found).await.unwrap(), 7);
    let stale = doubt_of(&calls, &lost).await;
    calls.safe_to_rerun().run(&lost, refused::<u32>).await.unwrap_err();
    assert!(matches!(
        calls.resolve(&stale, Recovery::<u32>::NeverHappened).await,
        Err(Error::NotInDoubt)
    ));
    calls.resolve(&doubt_of(&calls, &lost).await, Recovery::<u32>::NeverHappened).await.unwrap();
    assert_eq!(calls.run(&lost, || runs.run()).await.unwrap().value, 1);
}

/// The part of a worker in [`four_processes_run_once`].
pub async fn make_fifty_equal_requests(store: impl Store) {
    let (calls, key) = (Idempotency::new("charge", store), key());
    worker::say("ready");
    worker::listen().await;
    let work = || async {
        worker::say("ran");
        tokio::time::sleep(ms(200)).await;
        io::Result::Ok(rand::random::<u64>())
    };
    for outcome in join_all((0..50).map(|_| calls.run(&key, work))).await {
        worker::say(outcome.unwrap().value);
    }
}

pub async fn four_processes_run_once(test: &str, url: &str) {
    let mut workers = [(); 4].map(|()| Worker::spawn(test, url));
    for worker in &mut workers {
        assert_eq!(worker.hear().await.unwrap(), "ready");
    }
    workers.iter_mut().for_each(|worker| worker.tell("go"));
    let lines = join_all(workers.map(Worker::finish)).await.concat();
    let (runs, results): (Vec<_>, Vec<_>) = lines.iter().partition(|line| *line == "ran");
    assert_eq!((runs.len(), results.len()), (1, 200));
    assert!(results.iter().all(|result| *result == results[0]));
}
