//! Lazy transactions on PostgreSQL.

use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use sqlx::{Connection, PgPool, query, query_as, query_scalar, raw_sql};
use staunch_breaker::Breaker;
use staunch_core::{Class, Deadline, events::State};
use staunch_sql::{Database, Fault, Isolation, failure};
use testkit::wait_until;

use crate::support::*;

const LIMIT: &str = "SELECT setting::int8 FROM pg_settings WHERE name = 'statement_timeout'";

#[tokio::test]
async fn begin_sends_isolation_mode_and_limit_in_one_round_trip() {
    let rig = Rig::start(1).await;
    let mut warm = rig.db.begin();
    warm.connection().await.unwrap();
    warm.rollback().await.unwrap();
    wait_until("the connection's return", || async { rig.db.pool().num_idle() == 1 }).await;

    let before = rig.proxy.round_trips();
    let db = rig.db.isolation(Isolation::Serializable).read_only().timeout(ms(600_000));
    db.begin().commit().await.unwrap();
    let mut tx = db.begin();
    assert_eq!(rig.proxy.round_trips(), before);
    tx.connection().await.unwrap();
    assert_eq!(rig.proxy.round_trips(), before + 1);

    let modes = "SELECT current_setting('transaction_isolation'), \
        current_setting('transaction_read_only')";
    let modes: (String, String) = query_as(modes).fetch_one(&mut tx).await.unwrap();
    assert_eq!(modes, ("serializable".into(), "on".into()));
    let limit: i64 = query_scalar(LIMIT).fetch_one(&mut tx).await.unwrap();
    assert!((500_000..=600_001).contains(&limit), "{limit}");
}

#[tokio::test]
async fn the_deadline_stops_a_later_statement_on_the_server() {
    let rig = Rig::start(1).await;
    let (mut tx, sleep) = (rig.db.begin(), "SELECT pg_sleep(600)");
    Deadline::after(ms(600_000)).scope(query(IDS).execute(&mut tx)).await.unwrap();
    let slow = Deadline::after(ms(3000)).scope(raw_sql(sleep).execute(&mut tx));
    let (slow, ()) = tokio::join!(slow, rig.wait_for_running(sleep, 1));
    let failure = failure(&slow.unwrap_err());
    assert_eq!((failure.class, failure.may_have_taken_effect), (Class::Uncertain, false));
    rig.wait_for_running(sleep, 0).await;
    drop(tx);
    assert_eq!(query_scalar::<_, i64>(LIMIT).fetch_one(rig.db.pool()).await.unwrap(), 0);
    assert_eq!(rig.proxy.connections(), 1);
}

#[tokio::test]
async fn a_deadline_neither_outlives_its_scope_nor_lengthens_the_servers_own_limit() {
    let rig = Rig::start(1).await;
    raw_sql("ALTER ROLE postgres SET statement_timeout = 90000")
        .execute(&rig.direct)
        .await
        .unwrap();
    let mut tx = rig.db.begin();
    for (seconds, expected) in [(600, 90..=90), (30, 20..=30), (600, 90..=90)] {
        let limit = query_scalar::<_, i64>(LIMIT).fetch_one(&mut tx);
        let limit = Deadline::after(ms(seconds * 1000)).scope(limit).await.unwrap();
        assert!(expected.contains(&(limit / 1000)), "{limit}");
    }
}

#[tokio::test]
async fn commit_fails_after_what_went_wrong_on_the_real_connection() {
    let rig = Rig::start(1).await;
    for swallowed in [true, false] {
        let mut tx = rig.db.begin();
        query(INSERT).bind(1_i64).execute(&mut tx).await.unwrap();
        let connection = tx.connection().await.unwrap();
        if swallowed {
            query("SELECT 1 / 0").execute(connection).await.unwrap_err();
        } else {
            rig.proxy.stall();
            assert!(connection.begin().now_or_never().is_none());
            rig.proxy.restore();
        }
        // sqlx may or may not take the outer transaction down with a dropped nested one.
        match tx.commit().await {
            Ok(()) => assert_eq!((swallowed, rig.ids().await), (false, vec![1])),
            Err(error) => {
                assert_eq!((Fault::of(&error), rig.ids().await), (Some(Fault::Aborted), vec![]));
            }
        }
    }
}

#[tokio::test]
async fn hooks_run_when_the_caller_leaves_during_commit() {
    let (rig, hooks, heard) =
        (Rig::start(1).await, Counter::default(), Arc::new(Mutex::new(vec![])));
    let (holder, hear) = (rig.hold_commits().await, heard.clone());
    let db = rig.db.clone().listener(move |event| hear.lock().unwrap().push(event.to_string()));
    let mut tx = db.begin();
    tx.after_commit(hooks.hook());
    query(INSERT).bind(1_i64).execute(&mut tx).await.unwrap();
    tokio::select! {
        _ = tx.commit() => panic!("the commit is held"),
        () = rig.wait_for_running("COMMIT", 1) => assert_eq!(hooks.get(), 0),
    }
    drop(holder);
    wait_until("the hook", || async { hooks.get() == 1 }).await;
    assert_eq!(rig.ids().await, [1]);
    assert_eq!(*heard.lock().unwrap(), ["sql: transaction: committed"]);
}

#[tokio::test]
async fn a_connection_that_cannot_roll_back_gives_up_its_place_in_the_pool() {
    let rig = Rig::start(1).await;
    let mut tx = rig.db.begin();
    query(INSERT).bind(1_i64).execute(&mut tx).await.unwrap();
    rig.proxy.silence_open_connections();
    drop(tx);
    assert!(query(IDS).fetch_all(rig.db.pool()).await.unwrap().is_empty());
}

#[tokio::test]
async fn reads_go_to_the_replica_and_to_the_primary_while_its_breaker_is_open() {
    let replica = Rig::start(1).await;
    let primary = testkit::Postgres::start().await;
    let breaker = Breaker::new().consecutive_failures(2).min_span(ms(0)).open_for(ms(60_000));
    let circuit = breaker.build("replica").unwrap();
    let db = Database::new(PgPool::connect(&primary.url()).await.unwrap())
        .replica_behind(replica.db.pool().clone(), circuit.clone());
    let port = async |db: Database<sqlx::Postgres>| {
        let mut tx = db.begin();
        query_scalar::<_, i32>("SELECT inet_server_port()").fetch_one(&mut tx).await.unwrap() as u16
    };
    let reaches_replica = || async {
        circuit.reset();
        port(db.read_only()).await == replica.server.port()
    };
    wait_until("a read on the replica", reaches_replica).await;
    assert_eq!(port(db.clone()).await, primary.port());
    assert_eq!(port(db.read_only().isolation(Isolation::Serializable)).await, primary.port());

    replica.proxy.cut();
    for _ in 0..3 {
        assert_eq!(port(db.read_only()).await, primary.port());
    }
    assert_eq!(circuit.state(), State::Open);
    replica.proxy.restore();
    assert_eq!(port(db.read_only()).await, primary.port());
    wait_until("a read on the replica", reaches_replica).await;
}

#[tokio::test]
async fn the_users_own_shorter_limit_is_kept() {
    let rig = Rig::start(1).await;
    let mut tx = rig.db.timeout(ms(3000)).begin();
    sqlx::query("SET LOCAL statement_timeout = 200").execute(&mut tx).await.unwrap();
    tokio::time::sleep(ms(500)).await;
    let shown = sqlx::query_scalar::<_, String>("SHOW statement_timeout").fetch_one(&mut tx);
    assert_eq!(shown.await.unwrap(), "200ms");
}

#[tokio::test]
async fn a_silent_statement_fails_when_its_connection_is_wanted_and_a_slow_one_does_not() {
    let rig = Rig::start(1).await;
    let run = async |sql: &'static str| sqlx::query(sql).execute(&mut rig.db.begin()).await.is_ok();
    for (sql, is_silenced) in [("SELECT pg_sleep(6)", false), ("SELECT pg_sleep(1)", true)] {
        let wanting = async {
            rig.wait_for_running(sql, 1).await;
            if is_silenced {
                rig.proxy.silence_open_connections();
            }
            run("SELECT 1").await
        };
        assert_eq!(tokio::join!(run(sql), wanting), (!is_silenced, true));
    }
}
