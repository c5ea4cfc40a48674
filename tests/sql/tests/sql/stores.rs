//! Records, states and sagas inside the user's transaction, on every database alike.

macro_rules! suite {
    () => {
        use futures_util::future::join_all;
        use sqlx::{AssertSqlSafe, Executor, query_scalar};
        use staunch_idempotency::{
            Error, Idempotency, InTransaction, Key, MachineError, MemoryStore, Move, SqlStates,
            StateMachine, machine::MachineBuilder, testing,
        };
        use staunch_saga::{Status, testing::check_store};
        use staunch_sql::Database;

        use crate::{sagas::World, support::*};

        /// Some collation takes each of these for the first.
        const ALIKE: [&str; 4] = ["a", "A", "a ", "á"];

        fn insert(id: usize) -> AssertSqlSafe<String> {
            AssertSqlSafe(format!("INSERT INTO items (id) VALUES ({id})"))
        }

        async fn ids(db: &Database<Db>) -> Vec<i64> {
            query_scalar(IDS).fetch_all(db.pool()).await.unwrap()
        }

        fn orders() -> MachineBuilder {
            StateMachine::builder("order", "pending").allow("pending", ["paid", "cancelled"])
        }

        #[tokio::test]
        async fn the_stores_keep_their_contracts() {
            let (db, _server) = start(8).await;
            testing::check_store(Records::new(db.pool().clone()).await.unwrap()).await;
            testing::check_machine_store(SqlStates::new(db.pool().clone()).await.unwrap()).await;
            check_store(&Sagas::new(db.pool().clone()).await.unwrap()).await.unwrap();
        }

        #[tokio::test]
        async fn keys_that_look_alike_are_each_committed_once() {
            let ((db, _server), policy) = (start(8).await, &patient());
            let records = &Idempotency::new("pay", Records::new(db.pool().clone()).await.unwrap());
            let pay = async |number: usize| {
                let (id, key) = (number % 4, Key::once_per_id(ALIKE[number % 4], &()).unwrap());
                let work = |mut tx: staunch_sql::Lent<Db>| async move {
                    tx.execute(insert(id)).await.map(|_| id)
                };
                let paid = db.run_once(policy, records, &key, work).await.unwrap();
                assert_eq!(paid.value, id);
                !paid.replayed
            };
            let firsts = join_all((0..40).map(pay)).await.into_iter().filter(|is_first| *is_first);
            assert_eq!((firsts.count(), ids(&db).await), (4, vec![0, 1, 2, 3]));

            let (other, mut tx) = (Key::once_per_id("a", &1).unwrap(), db.begin());
            assert!(matches!(
                records.claim_in::<usize>(&mut tx, &other).await,
                Err(Error::Mismatch)
            ));
            let (key, mut tx) = (
                Key::once_per_id("b", &()).unwrap(),
                tx.rollback().await.map(|()| db.begin()).unwrap(),
            );
            assert!(matches!(
                records.claim_in::<usize>(&mut tx, &key).await,
                Ok(InTransaction::First(_))
            ));
            tx.rollback().await.unwrap();
            assert!(records.inspect(&key).await.unwrap().is_none());
        }

        #[tokio::test]
        async fn a_move_commits_with_its_consequence_or_not_at_all() {
            let ((db, _server), policy) = (start(8).await, &patient());
            let machine =
                &orders().build(SqlStates::new(db.pool().clone()).await.unwrap()).unwrap();
            let start = |id| {
                db.run(policy, move |mut tx| async move {
                    anyhow::Ok(machine.start_in(&mut tx, id).await?)
                })
            };
            let started = join_all(ALIKE.repeat(3).into_iter().map(start)).await;
            assert_eq!(started.into_iter().filter(|it| matches!(it, Ok(Move::Applied))).count(), 4);

            let mut tx = db.pool().begin().await.unwrap();
            assert_eq!(machine.advance_in(&mut tx, "a", "paid").await.unwrap(), Move::Applied);
            tx.rollback().await.unwrap();
            let race = |number: usize| {
                db.run(policy, move |mut tx| async move {
                    // An earlier read must not leave the move with an old view.
                    tx.execute(IDS).await?;
                    let to = ["paid", "cancelled"][number / 4 % 2];
                    if machine.advance_in(&mut tx, ALIKE[number % 4], to).await? == Move::Applied {
                        tx.execute(insert(number % 4)).await?;
                    }
                    anyhow::Ok(())
                })
            };
            join_all((0..40).map(race)).await.into_iter().for_each(Result::unwrap);
            assert_eq!(ids(&db).await, [0, 1, 2, 3]);

            let (elsewhere, mut tx) = (orders().build(MemoryStore::new()).unwrap(), db.begin());
            assert!(matches!(
                elsewhere.start_in(&mut tx, "a").await,
                Err(MachineError::Invalid(_))
            ));
            assert_eq!(
                machine.advance_in(&mut tx, "b", "paid").await.unwrap(),
                Move::Refused { current: None }
            );
        }

        #[tokio::test]
        async fn a_saga_exists_only_if_its_transaction_commits() {
            let ((db, _server), world) = (start(4).await, World::default());
            let saga = world.saga(1).build(Sagas::new(db.pool().clone()).await.unwrap()).unwrap();
            let mut tx = db.begin();
            assert!(saga.start_in(&mut tx.savepoint().await.unwrap(), "b", &1).await.unwrap());
            for id in ALIKE {
                assert!(saga.start_in(&mut tx, id, &1).await.unwrap());
            }
            assert!(!saga.start_in(&mut tx, "a", &1).await.unwrap());
            assert!(matches!(
                saga.start_in(&mut tx, "a", &2).await,
                Err(staunch_saga::Error::Mismatch)
            ));
            tx.commit().await.unwrap();
            for id in ALIKE {
                testkit::wait_until(id, || async {
                    saga.status(id).await.unwrap() == Some(Status::Done)
                })
                .await;
            }
            assert_eq!(
                (saga.status("b").await.unwrap(), world.calls().matches('c').count()),
                (None, 4)
            );
        }
    };
}

mod postgres {
    use staunch_idempotency::PostgresStore as Records;
    use staunch_saga::PostgresStore as Sagas;

    type Db = sqlx::Postgres;

    async fn start(connections: u32) -> (Database<Db>, Rig) {
        let rig = Rig::start(connections).await;
        (rig.db.clone(), rig)
    }

    suite!();
}

mod sqlite {
    use staunch_idempotency::SqliteStore as Records;
    use staunch_saga::SqliteStore as Sagas;

    type Db = sqlx::Sqlite;

    async fn start(connections: u32) -> (Database<Db>, tempfile::TempDir) {
        let (pool, folder) = sqlite(connections).await;
        (Database::new(pool), folder)
    }

    suite!();
}

crate::support::on_both_flavors! {
    use staunch_idempotency::MySqlStore as Records;
    use staunch_saga::MySqlStore as Sagas;

    type Db = sqlx::MySql;

    async fn start(connections: u32) -> (Database<Db>, MySqlRig) {
        let rig = MySqlRig::start(FLAVOR, connections).await;
        (rig.db.clone(), rig)
    }

    suite!();
}
