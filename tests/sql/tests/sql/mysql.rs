//! The ways in which a transaction on MySQL or MariaDB differs, each of which could lose a guarantee.

use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, Executor, MySql, MySqlPool, query_scalar};
use staunch_core::{Class, Classify, Deadline};
use staunch_idempotency::{Move, SqlStates, StateMachine};
use staunch_saga::{StepKey, barrier};
use staunch_sql::{Fault, Lent};
use testkit::{Flavor, wait_until};
use tokio::sync::Barrier;

use crate::support::*;

fn insert(id: impl std::fmt::Display) -> AssertSqlSafe<String> {
    AssertSqlSafe(format!("INSERT INTO items (id) VALUES ({id})"))
}

fn raise(id: i64) -> AssertSqlSafe<String> {
    AssertSqlSafe(format!("UPDATE items SET n = n + 1 WHERE id = {id}"))
}

async fn total(rig: &MySqlRig) -> i64 {
    query_scalar("SELECT CAST(sum(n) AS SIGNED) FROM items").fetch_one(&rig.direct).await.unwrap()
}

#[derive(Clone, Copy, Debug)]
enum Reaction {
    PassesItOn,
    Swallows,
    SwallowsInASavepoint,
    SwallowsOnTheRealConnection,
}

#[tokio::test]
async fn after_a_deadlock_nothing_commits_by_itself_and_the_whole_transaction_is_retried() {
    use Reaction::*;
    for flavor in Flavor::ALL {
        let (rig, policy) = (MySqlRig::start(flavor, 2).await, &patient());
        for reaction in [PassesItOn, Swallows, SwallowsInASavepoint, SwallowsOnTheRealConnection] {
            rig.direct
                .execute("DELETE FROM items; INSERT INTO items (id) VALUES (0), (1)")
                .await
                .unwrap();
            let (runs, both_hold_one) = (&Counter::default(), &Barrier::new(2));
            let work = |first: i64| {
                rig.db.run(policy, move |mut tx: Lent<MySql>| async move {
                    let run = runs.add();
                    tx.execute(raise(first)).await?;
                    if run <= 2 {
                        both_hold_one.wait().await;
                    }
                    let (second, row) = (raise(1 - first), || insert(10 + run));
                    match reaction {
                        PassesItOn => _ = tx.execute(second).await?,
                        Swallows => _ = tx.execute(second).await,
                        SwallowsInASavepoint => {
                            let mut part = tx.savepoint().await?;
                            if part.execute(second).await.is_ok() {
                                part.commit().await?;
                            }
                        }
                        SwallowsOnTheRealConnection => {
                            let connection = tx.connection().await?;
                            let raised = connection.execute(second).await;
                            connection.execute(row()).await?;
                            return raised.map(drop).or_else(|error| {
                                tx.note(error);
                                Ok(())
                            });
                        }
                    }
                    tx.execute(row()).await.map(drop)
                })
            };
            join_all([0, 1].map(work)).await.into_iter().for_each(Result::unwrap);
            let outcome = (runs.get(), total(&rig).await, rig.ids().await.len());
            assert_eq!(outcome, (3, 4, 4), "{flavor:?}, {reaction:?}");
        }
    }
}

#[tokio::test]
async fn after_a_lock_times_out_the_rest_commits_only_if_a_savepoint_said_so() {
    for flavor in Flavor::ALL {
        let rig = MySqlRig::start(flavor, 1).await;
        rig.direct.execute(insert(0)).await.unwrap();
        let mut holder = rig.direct.begin().await.unwrap();
        holder.execute(raise(0)).await.unwrap();
        let mut tx = rig.db.begin();
        tx.execute("SET innodb_lock_wait_timeout = 1; INSERT INTO items (id) VALUES (1)")
            .await
            .unwrap();
        assert_eq!(tx.execute(raise(0)).await.unwrap_err().class(), Class::Conflict);
        assert_eq!(Fault::of(&tx.commit().await.unwrap_err()), Some(Fault::Aborted));

        let mut tx = rig.db.begin();
        tx.execute(insert(2)).await.unwrap();
        let mut part = tx.savepoint().await.unwrap();
        let refusal = part.execute("SELECT n FROM items WHERE id = 0 FOR UPDATE NOWAIT").await;
        assert_eq!(refusal.unwrap_err().class(), Class::Conflict);
        drop(part);
        tx.commit().await.unwrap();
        assert_eq!(rig.ids().await, [0, 2]);
    }
}

#[tokio::test]
async fn ddl_is_refused_where_it_can_be_seen_and_leaves_doubt_where_it_cannot() {
    let policy = &patient();
    const DDL: &str = "CREATE TABLE items (id int)";
    for flavor in Flavor::ALL {
        let (rig, runs) = (MySqlRig::start(flavor, 1).await, &Counter::default());
        let hidden = "CREATE PROCEDURE hidden() CREATE TABLE IF NOT EXISTS items (id int)";
        rig.direct.execute(hidden).await.unwrap();
        for way in ["seen", "lent", "called"] {
            let outcome = rig.db.run(policy, |mut tx| async move {
                tx.execute(insert(runs.add())).await?;
                match way {
                    "seen" => _ = tx.execute(DDL).await?,
                    "lent" => _ = tx.connection().await?.execute(DDL).await.unwrap_err(),
                    _ => _ = tx.execute("CALL hidden()").await?,
                }
                tx.execute(insert(100)).await?;
                Err::<(), _>(tx.note(Fault::Conflict.into()))
            });
            let error = outcome.await.unwrap_err();
            assert_eq!(error.may_have_taken_effect(), way != "seen", "{flavor:?}, {way}");
            let fault = if way == "seen" { Fault::WouldCommit } else { Fault::Ended };
            assert_eq!(Fault::of(&error.into_last().unwrap()), Some(fault));
        }
        assert_eq!((runs.get(), rig.ids().await), (3, vec![2, 3]));

        // The pool's connection commits by itself again.
        rig.db.pool().execute(insert(4)).await.unwrap();
        assert_eq!(rig.ids().await, [2, 3, 4]);
    }
}

#[tokio::test]
async fn a_commit_that_the_words_of_a_statement_hide_is_noticed_and_never_repeated() {
    const DROP: &str = "DROP TABLE IF EXISTS absent";
    for flavor in Flavor::ALL {
        let (rig, runs) = (MySqlRig::start(flavor, 1).await, &Counter::default());
        let mut cases = vec![
            ("NO_BACKSLASH_ESCAPES", format!(r"SELECT 'a\'; {DROP}")),
            ("ANSI_QUOTES", format!(r#"SELECT 1 AS "a\"; {DROP}"#)),
            ("", format!("/*!999999 SELECT */ {DROP}")),
        ];
        if flavor == Flavor::MariaDb {
            cases.push(("", format!("/*M! {DROP} */")));
            cases.push(("", format!("SET STATEMENT lock_wait_timeout = 5 FOR {DROP}")));
        }
        let policy = &patient();
        for (earlier, (mode, sql)) in cases.iter().enumerate() {
            rig.db.pool().execute(AssertSqlSafe(format!("SET sql_mode = '{mode}'"))).await.unwrap();
            let outcome = rig.db.run(policy, |mut tx| async move {
                tx.execute(insert(runs.add())).await?;
                tx.execute(AssertSqlSafe(&**sql)).await?;
                Err::<(), _>(tx.note(Fault::Conflict.into()))
            });
            assert!(outcome.await.unwrap_err().may_have_taken_effect(), "{flavor:?}, {sql}");
            assert_eq!(rig.ids().await.len(), earlier + 1, "{flavor:?}, {sql}");
        }
    }
}

#[tokio::test]
async fn the_pool_gets_its_connection_back_as_it_was_whatever_the_sessions_settings() {
    for flavor in Flavor::ALL {
        let rig = MySqlRig::start(flavor, 1).await;
        let (db, pool) = (&rig.db, rig.db.pool());
        // The server refuses this inside a transaction.
        let assert_clean = async |after: &str| {
            let set = pool.execute("SET TRANSACTION READ WRITE; DO 0").await;
            assert!(set.is_ok(), "{flavor:?}, after {after}: {set:?}");
            let autocommit = query_scalar::<_, i64>("SELECT CAST(@@autocommit AS SIGNED)");
            assert_eq!(autocommit.fetch_one(pool).await.unwrap(), 0, "after {after}");
        };
        rig.direct.execute(barrier::MYSQL_MIGRATION).await.unwrap();
        let _ = barrier::enter(&rig.direct, StepKey::new("a", "b", "c")).await.unwrap();
        rig.direct
            .execute("UPDATE staunch_saga_barrier SET first_seen = '2001-01-01'")
            .await
            .unwrap();
        SqlStates::new(rig.direct.clone()).await.unwrap();
        pool.execute("SET autocommit = 0, completion_type = 'CHAIN'").await.unwrap();

        SqlStates::new(pool.clone()).await.unwrap();
        assert_clean("opening a store").await;
        assert_eq!(barrier::purge(pool, ms(1000)).await.unwrap(), 1);
        assert_clean("a purge").await;
        for (id, commits) in [(1, true), (2, false)] {
            let mut tx = db.begin();
            tx.execute(insert(id)).await.unwrap();
            if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
            assert_clean("a transaction").await;
        }
        let mut tx = db.begin();
        tx.connection().await.unwrap().execute("LOCK TABLES items WRITE").await.unwrap();
        assert_eq!(Fault::of(&tx.commit().await.unwrap_err()), Some(Fault::Ended));
        assert_clean("lending").await;
        assert_eq!(rig.ids().await, [1]);
    }
}

#[tokio::test]
async fn a_move_of_a_thing_that_was_never_started_holds_up_no_other() {
    for flavor in Flavor::ALL {
        let rig = MySqlRig::start(flavor, 1).await;
        let orders = StateMachine::builder("order", "pending").allow("pending", ["paid"]);
        let orders = orders.build(SqlStates::new(rig.direct.clone()).await.unwrap()).unwrap();
        let mut tx = rig.db.begin();
        let refused = orders.advance_in(&mut tx, "absent", "paid").await.unwrap();
        assert!(matches!(refused, Move::Refused { current: None, .. }));
        orders.start("another").await.unwrap();
        tx.commit().await.unwrap();
        let rows = query_scalar::<_, i64>("SELECT count(*) FROM staunch_states");
        assert_eq!(rows.fetch_one(&rig.direct).await.unwrap(), 1);
    }
}

#[tokio::test]
async fn a_commit_whose_reply_or_request_is_lost_makes_one_row() {
    let policy = &patient();
    for flavor in Flavor::ALL {
        let (rig, runs) = (MySqlRig::start(flavor, 2).await, &Counter::default());
        let (db, proxy) = (rig.db.clone().commit_timeout(ms(1000)), &rig.proxy);
        for (loses_request, expected) in [(false, vec![1]), (true, vec![1, 3])] {
            let committed = db.run(policy, |mut tx| async move {
                let run = runs.add();
                tx.execute(insert(run)).await?;
                match run {
                    1 => proxy.drop_next_reply(),
                    2 => proxy.silence_open_connections(),
                    _ => {}
                }
                Ok::<_, sqlx::Error>(())
            });
            committed.await.unwrap();
            assert_eq!(rig.ids().await, expected, "{flavor:?}, request lost: {loses_request}");
        }
    }
}

#[tokio::test]
async fn old_marks_are_purged_and_a_user_who_cannot_make_their_table_is_told_of_doubt() {
    for flavor in Flavor::ALL {
        let rig = MySqlRig::start(flavor, 1).await;
        let admin = MySqlPool::connect(&rig.database.admin_url()).await.unwrap();
        admin.execute("CREATE USER clerk; GRANT SELECT, INSERT ON items TO clerk").await.unwrap();
        let url = rig.database.url_via(rig.proxy.port()).replace("app@", "clerk@");
        let mut tx = staunch_sql::Database::new(MySqlPool::connect(&url).await.unwrap()).begin();
        tx.execute(insert(1)).await.unwrap();
        rig.proxy.drop_next_reply();
        assert_eq!(Fault::of(&tx.commit().await.unwrap_err()), Some(Fault::Uncertain));

        rig.direct.execute(staunch_sql::MYSQL_MIGRATION).await.unwrap();
        let marks = "INSERT INTO staunch_commits VALUES (x'0001', 1, '2001-01-01'), (x'0002', 1, utc_timestamp())";
        rig.direct.execute(marks).await.unwrap();
        rig.db.run(&patient(), |mut tx| async move { tx.execute(insert(2)).await }).await.unwrap();
        let old = "SELECT count(*) FROM staunch_commits WHERE id < x'0003'";
        let is_purged =
            || async { query_scalar::<_, i64>(old).fetch_one(&rig.direct).await.unwrap() == 1 };
        wait_until("only the old mark to go", is_purged).await;
    }
}

#[tokio::test]
async fn statements_whose_callers_have_left_are_stopped_and_never_pile_up() {
    for flavor in Flavor::ALL {
        let rig = MySqlRig::start(flavor, 4).await;
        rig.direct.execute(insert(0)).await.unwrap();
        let mut holder = rig.direct.begin().await.unwrap();
        holder.execute(raise(0)).await.unwrap();
        let mut most = 0;
        for _ in 0..25 {
            let leave = async |_| {
                Deadline::after(ms(200)).scope(rig.db.begin().execute(raise(0))).await.unwrap_err()
            };
            join_all((0..20).map(leave)).await;
            most = most.max(rig.running("UPDATE items%").await);
        }
        assert!((1..=8).contains(&most), "{flavor:?}: {most}");
        wait_until("them to be stopped", || async { rig.running("UPDATE items%").await == 0 })
            .await;
        holder.commit().await.unwrap();
        assert_eq!(total(&rig).await, 1);
    }
}

#[tokio::test]
async fn a_write_or_a_commit_that_a_demoted_primary_refuses_goes_to_a_new_connection() {
    let policy = &patient();
    for flavor in Flavor::ALL {
        let server = testkit::MySql::start(flavor).await;
        let (rig, runs) = (MySqlRig::on(*server, 1).await, &Counter::default());
        let (admin, before) =
            (&MySqlPool::connect(&server.admin_url()).await.unwrap(), rig.proxy.connections());
        let committed = rig.db.run(policy, |mut tx| async move {
            let run = runs.add();
            // Only one connection is replaced in a second.
            tokio::time::sleep(ms(1100)).await;
            admin
                .execute(if run == 2 {
                    "SET GLOBAL read_only = 1"
                } else {
                    "SET GLOBAL read_only = 0"
                })
                .await?;
            tx.execute(insert(run)).await?;
            if run == 1 {
                admin.execute("SET GLOBAL read_only = 1").await?;
            }
            Ok::<_, sqlx::Error>(())
        });
        committed.await.unwrap();
        assert_eq!((rig.ids().await, rig.proxy.connections() - before), (vec![3], 3), "{flavor:?}");
    }
}
