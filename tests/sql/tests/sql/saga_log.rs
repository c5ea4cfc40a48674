//! The saga log: its contract, its stored format, and its faults on PostgreSQL.

use futures_util::future::join_all;
use sqlx::{query, query_as};
use staunch_saga::{
    Error, MemoryStore, ParkReason, PostgresStore, Status, StepKey, testing::check_store,
};
use testkit::{wait_for, wait_until};

use crate::{sagas::World, support::*};

#[tokio::test]
async fn both_stores_fence_order_list_and_purge() {
    let rig = Rig::start(1).await;
    check_store(&MemoryStore::new()).await.unwrap();
    let stores = join_all((0..4).map(|_| PostgresStore::new(rig.direct.clone()))).await;
    check_store(&stores.into_iter().map(Result::unwrap).last().unwrap()).await.unwrap();
}

/// Format 1, of the test's saga with input 1 after its first step. These must never change.
const INPUT: &[u8] = &[1, 17];
const HEAD: &str = r#"{"format":1,"version":1,"steps":["a","b","c"],"fingerprint":"2c182da2f25988f4244fa5ec2f3abbb33913dada054564f4decbe7b54c38a594","run":"000102030405060708090a0b0c0d0e0f""#;
const AFTER_A: &str = r#","outputs":["0112"],"undo":null}"#;

async fn abandon(rig: &Rig, id: &str, input: &[u8], progress: &str) {
    let insert =
        "INSERT INTO staunch_sagas (saga, id, status, input, progress, owner, entries, due)
        VALUES ('trip', $1, 'active', $2, $3, '', 1, now() - interval '2 hours')";
    query(insert).bind(id).bind(input).bind(progress).execute(&rig.direct).await.unwrap();
}

async fn stored(rig: &Rig, id: &str) -> (String, Vec<u8>, String) {
    let read = query_as("SELECT status, input, progress FROM staunch_sagas WHERE id = $1");
    read.bind(id).fetch_one(&rig.direct).await.unwrap()
}

#[tokio::test]
async fn formats_1_and_2_are_written_and_read() {
    let (rig, world) = (Rig::start(1).await, World::default());
    let saga = world.saga(1).build(PostgresStore::new(rig.direct.clone()).await.unwrap()).unwrap();
    saga.run("x", &1).await.unwrap();
    let done = format!(r#"{HEAD},"outputs":["0112","0124","01090178"],"undo":null}}"#);
    let mut written = stored(&rig, "x").await;
    let run = HEAD.len() - 33..HEAD.len() - 1;
    written.2.replace_range(run.clone(), &HEAD[run]);
    assert_eq!(written, ("done".into(), INPUT.into(), done));

    abandon(&rig, "y", INPUT, &format!(r#"{HEAD},"outputs":["0112"],"undo":{{"left":2}}}}"#)).await;
    assert_eq!(saga.recover().await.unwrap(), 1);
    assert_eq!(world.calls(), "a, b, c, -b None, -a 1 Some(2)");
    let undone = format!(r#"{HEAD},"outputs":["0112"],"undo":{{"left":0}}}}"#);
    let retry =
        r#"},"retry":{"idle":false,"failures":0,"in_doubt":false,"cause":null,"settle":true}}"#;
    let format_2 = undone.replace(r#""format":1"#, r#""format":2"#).replace("}}", retry);
    assert_eq!(stored(&rig, "y").await, ("active".into(), INPUT.into(), format_2));
    query("UPDATE staunch_sagas SET due = now() WHERE id = 'y'")
        .execute(&rig.direct)
        .await
        .unwrap();
    wait_until("the second undo", || async {
        saga.recover().await.unwrap();
        stored(&rig, "y").await.0 == "undone"
    })
    .await;
    assert_eq!(stored(&rig, "y").await, ("undone".into(), INPUT.into(), undone));
    assert_eq!(StepKey::new("trip", "x", "a").to_string(), "a17e8c1d1abd0f04b08bae7f3f156b12-do");
}

#[tokio::test]
async fn of_three_stored_sagas_the_unreadable_one_is_parked_untouched_and_two_finish() {
    let (rig, world) = (Rig::start(1).await, World::default());
    let saga = world.saga(1).build(PostgresStore::new(rig.direct.clone()).await.unwrap()).unwrap();
    let sound = format!("{HEAD}{AFTER_A}");
    let damaged = [
        (INPUT, "{".into()),
        (INPUT, sound.replace(r#""format":1"#, r#""format":3"#)),
        (INPUT, sound.replace("null", r#"{"left":9}"#)),
        (INPUT, format!(r#"{HEAD},"outputs":["ff"],"undo":null}}"#)),
        (&[255], sound.clone()),
    ];
    for (input, progress) in damaged {
        query("TRUNCATE staunch_sagas").execute(&rig.direct).await.unwrap();
        abandon(&rig, "first", INPUT, &sound).await;
        abandon(&rig, "damaged", input, &progress).await;
        abandon(&rig, "last", INPUT, &sound).await;
        assert_eq!(saga.recover().await.unwrap(), 3);
        for id in ["first", "last"] {
            assert_eq!(saga.status(id).await.unwrap(), Some(Status::Done));
        }
        assert_eq!(stored(&rig, "damaged").await, ("parked".into(), input.into(), progress));
        assert_eq!(saga.parked(None, 9).await.unwrap()[0].reason, ParkReason::Unreadable);
    }
    assert_eq!(world.calls().matches('b').count(), 10);
}

#[tokio::test]
async fn each_version_takes_its_own_sagas_and_one_that_none_takes_is_parked() {
    let (rig, world) = (Rig::start(1).await, World::default());
    let store = PostgresStore::new(rig.direct.clone()).await.unwrap();
    let [first, second] = [1, 2].map(|version| world.saga(version).build(store.clone()).unwrap());
    abandon(&rig, "x", INPUT, &format!("{HEAD}{AFTER_A}")).await;
    abandon(&rig, "y", INPUT, &format!("{HEAD}{AFTER_A}").replace(r#""c""#, r#""d""#)).await;
    abandon(&rig, "lately", INPUT, &format!("{HEAD}{AFTER_A}")).await;
    let lately = query("UPDATE staunch_sagas SET due = now() WHERE id = 'lately'");
    lately.execute(&rig.direct).await.unwrap();
    assert_eq!(second.recover().await.unwrap(), 2);
    for outcome in [second.run("x", &1).await, first.resume("y").await] {
        assert!(matches!(outcome, Err(Error::Parked { reason: ParkReason::OtherVersion, .. })));
    }
    assert_eq!(world.calls(), "");
    tokio::spawn(first.work());
    for id in ["x", "lately"] {
        wait_until(id, || async { stored(&rig, id).await.0 == "done" }).await;
        assert_eq!(second.run(id, &1).await.unwrap(), (2, 20, id.into()));
    }
    let longer = world.saga(3).step("d", &patient(), async |_| Ok(()), async |_, _| Ok(()));
    assert!(matches!(longer.build(store).unwrap().run("x", &1).await, Err(Error::Unreplayable(_))));
}

#[tokio::test]
async fn a_result_is_written_when_the_log_returns_after_its_lease() {
    let (rig, undos) = (Rig::start(4).await, Counter::default());
    let (proxy, undone) = (std::sync::Arc::new(rig.proxy), undos.clone());
    let cut = proxy.clone();
    let charge = move |_| {
        cut.cut();
        async { Ok(7) }
    };
    let undo = move |_, _| {
        undone.add();
        async { Ok(()) }
    };
    let saga = staunch_saga::Saga::builder("trip", 1).step("charge", &patient(), charge, undo);
    let store = PostgresStore::new(rig.db.pool().clone()).await.unwrap();
    let saga = saga.lease(ms(6000)).build(store).unwrap();
    tokio::spawn(saga.work());
    assert!(matches!(saga.run("x", &1).await, Err(Error::Unfinished)));
    tokio::time::sleep(ms(2000)).await;
    proxy.restore();
    let outcome = wait_for("the log", || async { saga.run("x", &1).await.ok() }).await;
    assert_eq!((outcome, undos.get()), ((7,), 0));
}

#[tokio::test]
async fn a_saga_started_in_a_transaction_runs_only_if_that_commits() {
    let (rig, world) = (Rig::start(1).await, World::default());
    let saga = world.saga(1).build(PostgresStore::new(rig.direct.clone()).await.unwrap()).unwrap();
    assert!(saga.start_in(&mut rig.direct.begin().await.unwrap(), "never", &1).await.unwrap());
    let mut tx = rig.db.begin();
    assert!(saga.start_in(&mut tx, "x", &1).await.unwrap());
    assert!(!saga.start_in(&mut tx, "x", &1).await.unwrap());
    assert!(matches!(saga.start_in(&mut tx, "x", &2).await, Err(Error::Mismatch)));
    tx.commit().await.unwrap();
    wait_until("the saga", || async { stored(&rig, "x").await.0 == "done" }).await;
    assert_eq!((saga.status("never").await.unwrap(), &*world.calls()), (None, "a, b, c"));
}

#[tokio::test]
async fn racing_starts_run_once_at_any_default_isolation() {
    let (rig, world) = (Rig::start(8).await, World::default());
    let strict = "ALTER ROLE postgres SET default_transaction_isolation = 'serializable'";
    query(strict).execute(&rig.direct).await.unwrap();
    let saga = world.saga(1).build(PostgresStore::new(rig.db.pool().clone()).await.unwrap());
    let saga = saga.unwrap();
    for outputs in join_all((0..30).map(|_| saga.run("x", &1))).await {
        assert_eq!(outputs.unwrap(), (2, 20, "x".into()));
    }
    assert_eq!(world.calls(), "a, b, c");
}

#[tokio::test]
async fn lost_replies_from_the_log_never_repeat_a_step() {
    let rig = Rig::start(8).await;
    let store = PostgresStore::new(rig.db.pool().clone()).await.unwrap();
    rig.proxy.drop_replies(0.05);
    let one = async |number: u32| {
        let world = World::default();
        let saga = world.saga(1).lease(ms(4000)).build(store.clone()).unwrap();
        let ended = || async {
            match saga.run(&number.to_string(), &1).await {
                Err(Error::Store(_) | Error::Unfinished) => None,
                outcome => Some(outcome),
            }
        };
        let (outcome, calls) = (wait_for("the saga's end", ended).await, world.calls());
        let count = |start| calls.split(", ").filter(|call| call.starts_with(start)).count();
        assert!(count("a") <= 1 && count("c") <= 1, "{calls}");
        match outcome {
            Ok(_) => assert!(count("c") == 1 && count("-") == 0, "{calls}"),
            Err(Error::Undone { .. }) => assert!(count("-a") > 0, "{calls}"),
            Err(error) => panic!("{error}"),
        }
    };
    join_all((0..40).map(one)).await;
    assert!(rig.proxy.dropped_replies() > 0);
}

#[tokio::test]
async fn a_lost_reply_to_the_start_does_not_undo_the_saga() {
    let (rig, world) = (Rig::start(1).await, World::default());
    let saga =
        world.saga(1).build(PostgresStore::new(rig.db.pool().clone()).await.unwrap()).unwrap();
    // An uncommitted row with the same ID holds the insert up until its reply can be dropped.
    let mut holder = rig.direct.begin().await.unwrap();
    let same_id = "INSERT INTO staunch_sagas (saga, id, status, input, progress, owner, entries, due) \
        VALUES ('trip', 'x', 'active', '', '', '', 0, now())";
    query(same_id).execute(&mut *holder).await.unwrap();
    let (outcome, ()) = tokio::join!(saga.run("x", &1), async {
        let blocked = "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)";
        let is_blocked =
            || async { sqlx::query_scalar(blocked).fetch_one(&rig.direct).await.unwrap() };
        testkit::wait_until("the insert", is_blocked).await;
        rig.proxy.drop_next_reply();
        holder.rollback().await.unwrap();
    });
    outcome.unwrap();
    assert_eq!((world.calls(), rig.proxy.dropped_replies()), ("a, b, c".into(), 1));
}

#[tokio::test]
async fn a_step_has_one_key_for_one_saga_and_another_when_its_id_is_used_again() {
    let (rig, policy) = (Rig::start(1).await, patient());
    let store = PostgresStore::new(rig.direct.clone()).await.unwrap();
    let key = |step: staunch_saga::Context<u32>| async move { Ok(step.key().to_string()) };
    let saga =
        staunch_saga::Saga::builder("trip", 1)
            .idempotent_step("a", &policy, key, |_, _| async { Ok(()) });
    let saga = saga.build(store).unwrap();
    let first = saga.run("x", &1).await.unwrap();
    query("TRUNCATE staunch_sagas").execute(&rig.direct).await.unwrap();
    assert_ne!(saga.run("x", &1).await.unwrap(), first);

    let head = HEAD.replace(r#","b","c""#, "");
    abandon(&rig, "y", INPUT, &format!(r#"{head},"outputs":[],"undo":null}}"#)).await;
    let expected = StepKey::new("trip", "y/000102030405060708090a0b0c0d0e0f", "a").to_string();
    assert_eq!(saga.run("y", &1).await.unwrap().0, expected);
}
