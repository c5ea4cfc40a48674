//! Repeating transactions on PostgreSQL.

use sqlx::{query, query_scalar, raw_sql};
use staunch_core::{Class, Error, Stop};
use staunch_policy::Policy;
use staunch_sql::{Errors, Fault, Isolation, failure};
use testkit::wait_until;
use tokio::sync::Barrier;

use crate::support::*;

/// Inserts a new row on every run, so that a second run shows.
async fn insert(
    rig: &Rig,
    policy: &Policy,
    runs: &Counter,
    hooks: &[Counter; 2],
) -> Result<(), Error<sqlx::Error>> {
    let work = rig.db.run(policy, |mut tx| async move {
        tx.after_commit(hooks[0].hook());
        tx.after_commit_or_doubt(hooks[1].hook());
        query(INSERT).bind(i64::from(runs.add())).execute(&mut tx).await.map(drop)
    });
    work.await
}

#[tokio::test]
async fn a_lost_reply_to_commit_gives_one_row_and_no_second_run() {
    let (rig, policy, (runs, hooks)) = (Rig::start(1).await, patient(), Default::default());
    let holder = rig.hold_commits().await;
    let (result, ()) = tokio::join!(insert(&rig, &policy, &runs, &hooks), async {
        rig.wait_for_running("COMMIT", 1).await;
        rig.proxy.drop_next_reply();
        holder.commit().await.unwrap();
    });
    result.unwrap();
    assert_eq!(rig.proxy.dropped_replies(), 1);
    assert_eq!((rig.ids().await, runs.get(), hooks[0].get()), (vec![1], 1, 1));
}

#[tokio::test]
async fn a_commit_that_is_known_to_have_failed_is_run_again() {
    let (rig, policy, (runs, hooks)) = (Rig::start(1).await, patient(), Default::default());
    let holder = rig.hold_commits().await;
    let (result, ()) = tokio::join!(insert(&rig, &policy, &runs, &hooks), async {
        rig.wait_for_running("COMMIT", 1).await;
        let end = "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity \
            WHERE query = 'COMMIT' AND state = 'active'";
        raw_sql(end).execute(&rig.direct).await.unwrap();
        holder.commit().await.unwrap();
    });
    result.unwrap();
    assert_eq!((rig.ids().await, hooks.map(|hook| hook.get())), (vec![2], [1, 1]));
}

#[tokio::test]
async fn a_commit_that_cannot_be_looked_up_is_uncertain_and_is_not_run_again() {
    let (mut rig, policy, (runs, hooks)) = (Rig::start(1).await, patient(), Default::default());
    rig.db = rig.db.commit_timeout(ms(1000));
    let holder = rig.hold_commits().await;
    let (result, ()) = tokio::join!(insert(&rig, &policy, &runs, &hooks), async {
        rig.wait_for_running("COMMIT", 1).await;
        rig.proxy.cut();
        holder.commit().await.unwrap();
    });
    let error = result.unwrap_err();
    assert_eq!((error.class(), error.may_have_taken_effect()), (Class::Uncertain, true));
    assert_eq!(error.last().and_then(Fault::of), Some(Fault::Uncertain));
    wait_until("the hook for doubt", || async { hooks[1].get() == 1 }).await;
    assert_eq!((rig.ids().await, runs.get(), hooks[0].get()), (vec![1], 1, 0));
}

#[tokio::test]
async fn an_id_from_before_a_crash_is_not_trusted() {
    let mut rig = Rig::start(1).await;
    let _holder = rig.hold_commits().await;
    let mut tx = rig.db.clone().commit_timeout(ms(60_000)).begin();
    query(INSERT).bind(1_i64).execute(&mut tx).await.unwrap();
    let commit = tokio::spawn(tx.commit());
    rig.wait_for_running("COMMIT", 1).await;
    rig.proxy.cut();
    rig.server.restart().await;
    // One of these is given the ID that the crash lost.
    for _ in 0..20 {
        query("SELECT pg_current_xact_id()::text").execute(&rig.direct).await.unwrap();
    }
    rig.proxy.restore();
    assert_eq!(Fault::of(&commit.await.unwrap().unwrap_err()), Some(Fault::Uncertain));
    assert!(rig.ids().await.is_empty());
}

#[tokio::test]
async fn a_connection_lost_before_commit_is_run_again() {
    let (rig, policy, runs) = (&Rig::start(1).await, patient(), &Counter::default());
    let work = rig.db.run(&policy, |mut tx| async move {
        let run = runs.add();
        // Since it begins with a read, it asks for its ID just before COMMIT.
        query(IDS).execute(&mut tx).await?;
        query(INSERT).bind(i64::from(run)).execute(&mut tx).await?;
        if run < 3 {
            rig.proxy.drop_next_reply();
        }
        // The first run meets the loss in a statement, and the second on its way to COMMIT.
        if run == 1 {
            query(IDS).execute(&mut tx).await?;
        }
        anyhow::Ok(())
    });
    work.await.unwrap();
    assert_eq!(rig.ids().await, [3]);
}

#[tokio::test]
async fn a_timeout_leaves_doubt_only_once_commit_is_sent() {
    let (rig, (runs, hooks)) = (Rig::start(1).await, Default::default());
    let policy = Policy::builder("test").standard().timeout(ms(2000)).build().unwrap();
    let hung = rig.db.run(&policy, |mut tx| async move {
        query(INSERT).bind(9_i64).execute(&mut tx).await?;
        std::future::pending::<sqlx::Result<()>>().await
    });
    let error = hung.await.unwrap_err();
    assert_eq!(error.reason(), Some(Stop::DeadlineExceeded));
    assert!(!error.may_have_taken_effect());

    let holder = rig.hold_commits().await;
    assert!(insert(&rig, &policy, &runs, &hooks).await.unwrap_err().may_have_taken_effect());
    holder.commit().await.unwrap();
    wait_until("the hook", || async { hooks[0].get() == 1 }).await;
    assert_eq!(rig.ids().await, [1]);
}

#[tokio::test]
async fn a_serialisation_failure_is_run_again_from_a_fresh_read() {
    let (rig, policy) = (Rig::start(2).await, patient());
    let (db, runs) = (rig.db.isolation(Isolation::Serializable), &Counter::default());
    let both_wrote = &Barrier::new(2);
    let only_if_empty = |id: i64| {
        db.run(&policy, move |mut tx| async move {
            let run = runs.add();
            if query(IDS).fetch_all(&mut tx).await?.is_empty() {
                query(INSERT).bind(id).execute(&mut tx).await?;
            }
            if run <= 2 {
                both_wrote.wait().await;
            }
            Ok::<_, sqlx::Error>(())
        })
    };
    tokio::try_join!(only_if_empty(1), only_if_empty(2)).unwrap();
    assert_eq!(rig.ids().await.len(), 1);
    assert!(runs.get() >= 3);
}

#[tokio::test]
async fn a_deadlock_is_run_again_even_if_its_error_was_swallowed() {
    let (rig, policy, runs) = (Rig::start(2).await, patient(), &Counter::default());
    raw_sql("INSERT INTO items VALUES (1), (2)").execute(&rig.direct).await.unwrap();
    let (both_locked, bump) = (&Barrier::new(2), "UPDATE items SET n = n + 1 WHERE id = $1");
    let cross = |first: i64| {
        rig.db.run(&policy, move |mut tx| async move {
            let run = runs.add();
            query(bump).bind(first).execute(&mut tx).await?;
            if run <= 2 {
                both_locked.wait().await;
            }
            let _ = query(bump).bind(3 - first).execute(&mut tx).await;
            Ok::<_, sqlx::Error>(())
        })
    };
    tokio::try_join!(cross(1), cross(2)).unwrap();
    let counts = query_scalar::<_, i64>("SELECT n FROM items").fetch_all(&rig.direct);
    assert_eq!(counts.await.unwrap(), [2, 2]);
    assert!(runs.get() >= 3);
}

#[tokio::test]
async fn the_classifier_reads_real_errors_and_leaves_a_lone_statement_in_doubt() {
    let rig = Rig::start(1).await;
    for (code, class) in [
        ("40001", Class::Conflict),
        ("40P01", Class::Conflict),
        ("23505", Class::Permanent),
        ("53300", Class::Transient),
        ("57P01", Class::Uncertain),
        ("XX000", Class::Broken),
    ] {
        let raise = sqlx::AssertSqlSafe(format!("DO $$ BEGIN RAISE SQLSTATE '{code}'; END $$"));
        let error = raw_sql(raise).execute(&rig.direct).await.unwrap_err();
        assert_eq!(failure(&error).class, class, "{code}");
    }
    wait_until("a connection", || async { rig.db.pool().acquire().await.is_ok() }).await;
    wait_until("its return", || async { rig.db.pool().num_idle() == 1 }).await;
    rig.proxy.drop_next_reply();
    let (policy, add) = (patient(), "INSERT INTO items SELECT count(*) FROM items");
    let lone = policy.classify(Errors).call(|| raw_sql(add).execute(rig.db.pool())).await;
    assert_eq!(lone.unwrap_err().reason(), Some(Stop::NotIdempotent));
    assert_eq!(rig.ids().await, [0]);
}

#[tokio::test]
async fn a_run_with_no_statement_is_no_sign_that_the_server_is_back() {
    use staunch_breaker::{Breaker, State};
    let rig = Rig::start(1).await;
    let breaker = Breaker::new().consecutive_failures(1).min_span(ms(0)).open_for(ms(1));
    let policy = Policy::builder("db").breaker(breaker).build().unwrap();
    policy.circuit().permit().unwrap().failure(&Class::Transient);
    wait_until("half-open", || async { policy.circuit().state() == State::HalfOpen }).await;

    rig.db.run(&policy, |_| async { Ok::<_, sqlx::Error>(()) }).await.unwrap();
    rig.db.run(&policy, |_| async { Err::<(), _>(sqlx::Error::RowNotFound) }).await.unwrap_err();
    assert_eq!(policy.circuit().state(), State::HalfOpen);
    insert(&rig, &policy, &Counter::default(), &Default::default()).await.unwrap();
    assert_eq!(policy.circuit().state(), State::Closed);
}

#[tokio::test]
async fn a_run_that_timed_out_before_commit_leaves_no_doubt_in_the_call_around_it() {
    let rig = Rig::start(1).await;
    let (inner, outer) = (Policy::builder("db").timeout(ms(20)).build().unwrap(), patient());
    let hung = || rig.db.run(&inner, |_| std::future::pending::<sqlx::Result<()>>());
    let error = outer.classify_err(|_: &Error<sqlx::Error>| Class::Permanent).call(hung).await;
    assert!(!error.unwrap_err().may_have_taken_effect());
}

#[tokio::test]
async fn nothing_is_written_after_sqlite_ends_the_transaction_unseen() {
    let options = sqlx::sqlite::SqlitePoolOptions::new().max_connections(1);
    let pool = options.connect("sqlite::memory:").await.unwrap();
    raw_sql(TABLE).execute(&pool).await.unwrap();
    let mut tx = staunch_sql::Database::new(pool.clone()).begin();
    query(INSERT).bind(1).execute(&mut tx).await.unwrap();
    let clash = query("INSERT OR ROLLBACK INTO items (id) VALUES (1)");
    clash.execute(tx.connection().await.unwrap()).await.unwrap_err();
    let error = query(INSERT).bind(2).execute(&mut tx).await.unwrap_err();
    assert_eq!(Fault::of(&error), Some(Fault::Ended));
    tx.commit().await.unwrap_err();
    assert_eq!(query_scalar::<_, i64>(IDS).fetch_all(&pool).await.unwrap(), [0; 0]);
}
