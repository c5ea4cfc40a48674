//! A handler's failure is no result.

use axum::response::IntoResponse;
use http::StatusCode;
use staunch::{
    Class, Error, Policy, Stop,
    http::{NothingHappened, Problem, StoredResponse},
    idempotency::{Claim, Doubt, DoubtCause, Idempotency, MemoryStore, Recovery},
};

use crate::support::*;

fn records() -> Idempotency {
    Idempotency::new("test", MemoryStore::new()).settle_after(ms(50))
}

async fn doubts(records: &Idempotency) -> Vec<Doubt> {
    records.in_doubt(None, 100).await.unwrap().items
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Record {
    Free,
    InDoubt,
    Done,
}

#[tokio::test]
async fn a_failure_leaves_doubt_unless_nothing_happened() {
    use Record::*;
    let handler = async |runs: Runs, uri: http::Uri| {
        runs.bump();
        let open = Stop::circuit_open(ms(1));
        match uri.path() {
            "/breaker" => open.into_response(),
            "/inner" => Stop::Idempotency(staunch::KeyRefusal::InProgress).into_response(),
            "/marked" => (NothingHappened, open).into_response(),
            "/problem" => Problem::from(open).nothing_happened().into_response(),
            "/refused" => Problem::from(Error::failed((), Class::Permanent)).into_response(),
            "/doubt" => Problem::from(Error::<()>::stopped(open, None, Class::Uncertain.into()))
                .into_response(),
            status => StatusCode::from_bytes(&status.as_bytes()[1..]).unwrap().into_response(),
        }
    };
    for (path, by_default, all_or_nothing) in [
        ("/breaker", InDoubt, Free),
        ("/inner", InDoubt, InDoubt),
        ("/marked", Free, Free),
        ("/problem", Free, Free),
        ("/refused", InDoubt, Free),
        ("/doubt", InDoubt, InDoubt),
        ("/429", InDoubt, Free),
        ("/503", InDoubt, InDoubt),
        ("/408", InDoubt, InDoubt),
        ("/402", Done, Done),
    ] {
        for (is_atomic, expected) in [(false, by_default), (true, all_or_nothing)] {
            let records = records();
            let layer = keyed_by(records.clone());
            let (url, runs) =
                behind(if is_atomic { layer.all_or_nothing() } else { layer }, handler).await;
            let ask = || pay(&format!("{url}{path}"), "k").send();
            let (first, again) = (ask().await.unwrap(), ask().await.unwrap());
            let record = match (runs.get(), doubts(&records).await.len()) {
                (2, 0) => Free,
                (1, 1) => InDoubt,
                (1, 0) => Done,
                other => panic!("{path}: {other:?}"),
            };
            assert_eq!((record, again.status()), (expected, first.status()), "{path}");
            for headers in
                [first.headers(), again.headers()].into_iter().filter(|_| record == InDoubt)
            {
                assert!(headers["x-effect"] == "in-doubt" && !headers.contains_key("retry-after"));
            }
        }
    }
}

#[tokio::test]
async fn doubts_in_which_no_call_can_have_taken_effect_are_freed_in_bulk() {
    let handler = async |body: String| {
        let policy = Policy::builder("gateway").build().unwrap();
        for class in body.split(' ') {
            let result = match class {
                "paid" => Ok(()),
                "refused" => Err(Class::Transient),
                _ => Err(Class::Uncertain),
            };
            policy.call(|| async move { result }).await?;
        }
        Ok::<_, Problem>(())
    };
    let atomic = records();
    let (url, _) = behind(keyed_by(atomic.clone()).all_or_nothing(), handler).await;
    for calls in ["refused", "paid refused"] {
        send(pay(&url, calls).body(calls)).await;
    }
    assert_eq!(
        Vec::from_iter(doubts(&atomic).await.iter().map(|it| it.key().id())),
        ["paid refused"]
    );

    let records = records();
    let (url, _) = behind(keyed_by(records.clone()), handler).await;
    for calls in ["refused", "paid refused", "timed_out"] {
        send(pay(&url, calls).body(calls)).await;
    }
    assert_eq!(records.free_doubts_without_effects().await.unwrap(), 1);
    let left = doubts(&records).await;
    assert_eq!(Vec::from_iter(left.iter().map(|it| it.key().id())), ["paid refused", "timed_out"]);
}

#[tokio::test]
async fn the_layers_hook_settles_a_doubt_with_no_duplicate() {
    let handler = async |runs: Runs| {
        Claim::current().unwrap().note(format!("charge {}", runs.bump())).await.unwrap();
        StatusCode::GATEWAY_TIMEOUT
    };
    let hook = async |doubt: Doubt| {
        assert_eq!((doubt.cause(), doubt.failure()), (DoubtCause::Failed, Some("status 504")));
        Recovery::Found(StoredResponse::from(http::Response::new(doubt.note().unwrap().to_owned())))
    };
    let records = records();
    let (url, _) = behind(keyed_by(records.clone()).recover(hook), handler).await;
    assert_eq!(send(pay(&url, "k")).await.0, 504);
    testkit::wait_until("the hook", || async { doubts(&records).await.is_empty() }).await;
    let answer = async || Some(send(pay(&url, "k")).await).filter(|it| it.0 != 409);
    assert_eq!(testkit::wait_for("the replay", answer).await, (200, true, "charge 1".into()));
}

#[tokio::test]
async fn layers_that_share_records_but_not_a_hook_are_refused() {
    let records = records();
    let hooked = keyed_by(records.clone()).recover(async |_| Recovery::NeverHappened);
    let ((charges, runs), (refunds, _)) =
        (behind(hooked, counting).await, behind(keyed_by(records), counting).await);
    // axum applies a layer when its router first serves.
    send(pay(&refunds, "other")).await;
    let (status, _, body) = send(pay(&charges, "k")).await;
    assert!((status, runs.get()) == (500, 0) && body.contains("a name of its own"), "{body}");
}

#[tokio::test]
async fn a_refusal_that_is_passed_on_after_an_effect_says_so() {
    let handler = async || {
        Policy::standard("gateway").call(|| async { Ok::<_, Class>(()) }).await.unwrap();
        StatusCode::TOO_MANY_REQUESTS
    };
    let (url, _) = behind(keyed(), handler).await;
    assert_eq!(plain().post(url).send().await.unwrap().headers()["x-effect"], "unknown");
}
