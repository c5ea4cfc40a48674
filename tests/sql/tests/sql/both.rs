//! What holds on every database alike.

macro_rules! suite {
    () => {
        use std::{future::poll_fn, pin::pin, task::Poll};

        use futures_util::{StreamExt, future::join_all};
        use sqlx::{Connection, query, query_as, query_scalar};
        use staunch_core::{BoxError, Class, Deadline, Stop};
        use staunch_sql::{Database, Fault};

        use crate::support::*;

        async fn ids(db: &Database<Db>) -> Vec<i64> {
            query_scalar(IDS).fetch_all(db.pool()).await.unwrap()
        }

        #[tokio::test]
        async fn work_that_fails_after_its_commit_is_repeated_only_if_it_wrote_nothing() {
            let (db, _server) = start(1).await;
            for (writes, runs) in [(true, Counter::default()), (false, Counter::default())] {
                let work = || async {
                    let (mut tx, id) = (db.begin(), i64::from(runs.add()));
                    let statement = if writes { query(INSERT).bind(id) } else { query(IDS) };
                    statement.execute(&mut tx).await.unwrap();
                    tx.commit().await.unwrap();
                    Err::<(), _>(staunch_core::Class::Transient)
                };
                let error = staunch_policy::Policy::standard("outer").call(work).await.unwrap_err();
                assert_eq!((error.may_have_taken_effect(), runs.get() == 1), (writes, writes));
            }
        }

        #[tokio::test]
        async fn a_transaction_with_no_statement_needs_no_pool() {
            let (db, _server) = start(1).await;
            db.pool().close().await;
            db.begin().rollback().await.unwrap();
            drop(db.begin());
            let (mut tx, hooks) = (db.begin(), Counter::default());
            tx.after_commit(hooks.hook());
            tx.commit().await.unwrap();
            assert_eq!(hooks.get(), 1);

            let mut tx = db.begin();
            assert!(matches!(query(IDS).execute(&mut tx).await, Err(sqlx::Error::PoolClosed)));
            assert_eq!(Fault::of(&tx.commit().await.unwrap_err()), Some(Fault::Aborted));
        }

        #[tokio::test]
        async fn only_a_commit_keeps_rows_and_runs_hooks() {
            let ((db, _server), hooks) = (start(1).await, Counter::default());
            for id in 0..3_i64 {
                let mut tx = db.begin();
                query(INSERT).bind(id).execute(&mut tx).await.unwrap();
                let first = query_scalar::<_, i64>(IDS).fetch(&mut tx).next().await;
                assert_eq!(first.unwrap().unwrap(), id);
                tx.after_commit(async { panic!("one hook's panic spares the next") });
                tx.after_commit(hooks.hook());
                match id {
                    0 => drop(tx),
                    1 => tx.rollback().await.unwrap(),
                    _ => tx.commit().await.unwrap(),
                }
            }
            assert_eq!((ids(&db).await, hooks.get()), (vec![2], 1));
        }

        #[tokio::test]
        async fn commit_fails_after_a_swallowed_error_and_no_hook_runs() {
            let ((db, _server), hooks) = (start(1).await, Counter::default());
            let mut tx = db.begin();
            tx.after_commit_or_doubt(hooks.hook());
            query(INSERT).bind(1_i64).execute(&mut tx).await.unwrap();
            query(INSERT).bind(1_i64).execute(&mut tx).await.unwrap_err();
            assert_eq!(Fault::of(&tx.commit().await.unwrap_err()), Some(Fault::Aborted));
            assert_eq!((ids(&db).await, hooks.get()), (vec![], 0));
        }

        #[tokio::test]
        async fn a_commit_or_rollback_of_the_users_own_fails_the_commit_and_is_not_repeated() {
            let ((db, _server), hooks, runs) =
                (start(1).await, Counter::default(), &Counter::default());
            for (ending, is_lent) in
                [("COMMIT", false), ("ROLLBACK", false), ("COMMIT", true), ("ROLLBACK", true)]
            {
                let work = async |tx: &mut staunch_sql::Transaction<Db>| {
                    tx.after_commit_or_doubt(hooks.hook());
                    query(INSERT).bind(i64::from(runs.add())).execute(&mut *tx).await?;
                    match is_lent {
                        true => query(ending).execute(tx.connection().await?).await,
                        false => query(ending).execute(tx).await,
                    }
                };
                let mut tx = db.begin();
                work(&mut tx).await.unwrap();
                assert_eq!(Fault::of(&tx.commit().await.unwrap_err()), Some(Fault::Ended));

                let conflict = db
                    .run(&patient(), |mut tx| async move {
                        query(INSERT).bind(i64::from(runs.add())).execute(&mut tx).await?;
                        match is_lent {
                            true => query(ending).execute(tx.connection().await?).await?,
                            false => query(ending).execute(&mut tx).await?,
                        };
                        Err::<(), _>(tx.note(Fault::Conflict.into()))
                    })
                    .await;
                assert!(conflict.unwrap_err().may_have_taken_effect());
            }
            assert_eq!((ids(&db).await, hooks.get(), runs.get()), (vec![1, 2, 5, 6], 0, 8));
        }

        #[tokio::test]
        async fn a_batch_whose_rows_are_read_in_part_is_not_committed_in_part() {
            let (db, _server) = start(1).await;
            let batch =
                "INSERT INTO items (id) VALUES (1); SELECT 1; INSERT INTO items (id) VALUES (1)";
            let mut tx = db.begin();
            let error = sqlx::Executor::fetch_one(&mut tx, batch).await.err().unwrap();
            assert!(error.as_database_error().unwrap().is_unique_violation());
            assert_eq!(Fault::of(&tx.commit().await.unwrap_err()), Some(Fault::Aborted));
            let mut tx = db.begin();
            sqlx::Executor::fetch(&mut tx, batch).next().await;
            // The batch's own error may still be unread.
            let error = tx.commit().await.unwrap_err();
            assert!(
                error.as_database_error().is_some() || Fault::of(&error) == Some(Fault::Aborted),
                "{error}"
            );
            assert!(ids(&db).await.is_empty());
        }

        #[tokio::test]
        async fn savepoints_nest_and_take_their_errors_and_hooks_with_them() {
            let (db, _server) = start(1).await;
            let (kept, lost) = (Counter::default(), Counter::default());
            let mut tx = db.begin();
            let mut outer = tx.savepoint().await.unwrap();
            query(INSERT).bind(1_i64).execute(&mut outer).await.unwrap();
            outer.after_commit(kept.hook());
            for ending in 0..3 {
                let mut inner = outer.savepoint().await.unwrap();
                inner.after_commit(lost.hook());
                query(INSERT).bind(2_i64).execute(&mut inner).await.unwrap();
                query(INSERT).bind(1_i64).execute(&mut inner).await.unwrap_err();
                match ending {
                    0 => drop(inner),
                    1 => inner.rollback().await.unwrap(),
                    _ => drop(inner.commit().await.unwrap_err()),
                }
            }
            outer.commit().await.unwrap();
            let mut nested = tx.connection().await.unwrap().begin().await.unwrap();
            query(INSERT).bind(3_i64).execute(&mut *nested).await.unwrap();
            nested.rollback().await.unwrap();
            tx.commit().await.unwrap();
            assert_eq!((ids(&db).await, kept.get(), lost.get()), (vec![1], 1, 0));
        }

        #[tokio::test]
        async fn a_read_only_transaction_cannot_write_and_the_next_one_can() {
            let (db, _server) = start(1).await;
            let mut tx = db.read_only().begin();
            query(INSERT).bind(1_i64).execute(&mut tx).await.unwrap_err();
            drop(tx);
            let mut tx = db.read_only().begin();
            query(IDS).execute(&mut tx).await.unwrap();
            tx.commit().await.unwrap();
            query(INSERT).bind(2_i64).execute(db.pool()).await.unwrap();
            assert_eq!(ids(&db).await, [2]);
        }

        #[tokio::test]
        async fn the_deadline_bounds_the_wait_for_a_connection() {
            let (db, _server) = start(1).await;
            let _held = db.pool().acquire().await.unwrap();
            let (mut scoped, mut timed) = (db.begin(), db.timeout(ms(20)).begin());
            let scoped = Deadline::after(ms(20)).scope(query(IDS).execute(&mut scoped)).await;
            let timed = query(IDS).fetch_all(&mut timed).await.map(drop);
            for error in [scoped.unwrap_err(), timed.unwrap_err()] {
                assert_eq!(Fault::of(&error), Some(Fault::Stopped(Stop::DeadlineExceeded)));
            }
        }

        #[tokio::test]
        async fn dropping_at_any_await_leaves_all_or_nothing_and_a_clean_connection() {
            let ((db, _server), hooks) = (start(1).await, Counter::default());
            let (mut polls, mut dropped) = (1, 0);
            for id in 1_i64.. {
                let work = async {
                    let mut reader = db.read_only().begin();
                    query(IDS).fetch_all(&mut reader).await?;
                    reader.commit().await?;
                    let mut tx = db.timeout(ms(60_000)).begin();
                    tx.after_commit(hooks.hook());
                    query(INSERT).bind(id).execute(&mut tx).await?;
                    let mut savepoint = tx.savepoint().await?;
                    query(INSERT).bind(-id).execute(&mut savepoint).await?;
                    savepoint.commit().await?;
                    tx.commit().await
                };
                let finished = {
                    let (mut work, mut left) = (pin!(work), polls);
                    poll_fn(|cx| match work.as_mut().poll(cx) {
                        Poll::Ready(result) => Poll::Ready(Some(result)),
                        Poll::Pending if left == 1 => Poll::Ready(None),
                        Poll::Pending => {
                            left -= 1;
                            Poll::Pending
                        }
                    })
                    .await
                };
                let mut next = db.pool().acquire().await.unwrap();
                assert!(!next.is_in_transaction());
                query("UPDATE items SET n = n + 1").execute(&mut *next).await.unwrap();
                assert_outside_transaction(&mut next).await;
                // A server that answers before the next poll hides an await, so go round again.
                match finished.transpose().unwrap() {
                    None => (polls, dropped) = (polls + 1, dropped + 1),
                    Some(()) if dropped < 20 => polls = 1,
                    Some(()) => break,
                }
            }
            let ids = ids(&db).await;
            assert!(ids.iter().all(|id| ids.contains(&-id)), "{ids:?}");
            let pairs = ids.len() as u32 / 2;
            testkit::wait_until("a hook for each commit", || async { hooks.get() == pairs }).await;
        }

        #[tokio::test]
        async fn two_hundred_buyers_of_a_hundred_items_never_oversell() {
            let ((db, _server), policy) = (start(8).await, &patient());
            query("INSERT INTO items VALUES (1, 100)").execute(db.pool()).await.unwrap();
            let buy = |_| {
                db.run(policy, |mut tx| async move {
                    let (n,): (i64,) = query_as("SELECT n FROM items").fetch_one(&mut tx).await?;
                    if n > 0 {
                        let sell = format!("UPDATE items SET n = {n} - 1 WHERE n = {n}");
                        tx.update_versioned(sqlx::AssertSqlSafe(sell)).await?;
                    }
                    Ok::<_, sqlx::Error>(n > 0)
                })
            };
            let sales = join_all((0..200).map(buy)).await.into_iter().map(Result::unwrap);
            assert_eq!(sales.filter(|sold| *sold).count(), 100);
            let left = query_scalar::<_, i64>("SELECT n FROM items").fetch_one(db.pool());
            assert_eq!(left.await.unwrap(), 0);
        }

        #[tokio::test]
        async fn a_spawned_run_can_use_savepoints_streams_and_the_real_connection() {
            let (db, _server) = start(1).await;
            let task = tokio::spawn(async move {
                let (policy, runs) = (patient(), &Counter::default());
                let work = db.run(&policy, |mut tx| async move {
                    let run = runs.add();
                    query(INSERT).bind(i64::from(run)).execute(tx.connection().await?).await?;
                    let mut savepoint = tx.savepoint().await?;
                    if run == 1 {
                        savepoint.update_versioned("DELETE FROM items WHERE id = 0").await?;
                    } else if run == 2 {
                        return Err(savepoint.note(Fault::Conflict.into()).into());
                    }
                    savepoint.commit().await?;
                    Ok::<_, BoxError>(query(IDS).fetch(&mut tx).count().await)
                });
                assert_eq!((work.await.unwrap(), ids(&db).await), (1, vec![3]));
            });
            task.await.unwrap();
        }

        #[tokio::test]
        async fn spawned_runs_retry_conflicts_whatever_their_error_type_and_nothing_else() {
            let (db, _server) = start(1).await;
            let task = tokio::spawn(async move {
                let (policy, runs) =
                    (staunch_policy::Policy::standard("test"), &Counter::default());
                let stale = "UPDATE items SET n = 1 WHERE id = 0";
                let boxed = db.run(&policy, |mut tx| async move {
                    runs.add();
                    Ok::<_, BoxError>(tx.update_versioned(query(stale)).await?)
                });
                assert_eq!(boxed.await.unwrap_err().reason(), Some(Stop::AttemptsExhausted));
                let any = db.run(&policy, |mut tx| async move {
                    runs.add();
                    anyhow::Ok(tx.update_versioned(query(stale)).await?)
                });
                assert_eq!(any.await.unwrap_err().class(), Class::Conflict);
                assert_eq!(runs.get(), 6);

                let own = db.run(&policy, |mut tx| async move {
                    runs.add();
                    query(INSERT).bind(1_i64).execute(&mut tx).await?;
                    Err::<(), _>(anyhow::anyhow!("sold out"))
                });
                assert_eq!(own.await.unwrap_err().to_string(), "sold out");
                let escaped = db.run(&policy, |tx| async move { Ok::<_, sqlx::Error>(tx) }).await;
                assert!(escaped.unwrap_err().to_string().contains("still in use"));
                assert_eq!((runs.get(), ids(&db).await), (7, vec![]));
            });
            task.await.unwrap();
        }
    };
}

mod postgres {
    type Db = sqlx::Postgres;

    async fn start(connections: u32) -> (Database<Db>, Rig) {
        let rig = Rig::start(connections).await;
        (rig.db.clone(), rig)
    }

    async fn assert_outside_transaction(connection: &mut sqlx::PgConnection) {
        let timeout = query_scalar::<_, String>("SHOW statement_timeout");
        assert_eq!(timeout.fetch_one(&mut *connection).await.unwrap(), "0");
        query("SAVEPOINT probe").execute(connection).await.unwrap_err();
    }

    suite!();
}

mod sqlite {
    type Db = sqlx::Sqlite;

    async fn start(connections: u32) -> (Database<Db>, tempfile::TempDir) {
        let (pool, folder) = sqlite(connections).await;
        (Database::new(pool), folder)
    }

    async fn assert_outside_transaction(connection: &mut sqlx::SqliteConnection) {
        query("COMMIT").execute(connection).await.unwrap_err();
    }

    #[tokio::test]
    async fn a_commit_behind_a_reader_is_a_conflict() {
        let (db, _folder) = start(2).await;
        let mut reader = db.pool().clone().begin().await.unwrap();
        query(IDS).execute(&mut *reader).await.unwrap();
        let mut tx = db.commit_timeout(ms(10)).begin();
        query("PRAGMA busy_timeout = 100").execute(&mut tx).await.unwrap();
        query(INSERT).bind(1).execute(&mut tx).await.unwrap();
        assert_eq!(staunch_sql::failure(&tx.commit().await.unwrap_err()).class, Class::Conflict);
    }

    suite!();
}

crate::support::on_both_flavors! {
    type Db = sqlx::MySql;

    const INSERT: &str = "INSERT INTO items (id) VALUES (?)";

    async fn start(connections: u32) -> (Database<Db>, MySqlRig) {
        let rig = MySqlRig::start(FLAVOR, connections).await;
        (rig.db.clone(), rig)
    }

    async fn assert_outside_transaction(connection: &mut sqlx::MySqlConnection) {
        let probe = "SAVEPOINT probe; RELEASE SAVEPOINT probe";
        let error = sqlx::raw_sql(probe).execute(connection).await.unwrap_err();
        assert!(error.to_string().contains("does not exist"), "{error}");
    }

    suite!();
}
