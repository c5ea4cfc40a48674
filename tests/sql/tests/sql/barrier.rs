//! The participants' barrier.

use sqlx::raw_sql;
use staunch_saga::{
    StepKey,
    barrier::{self, Passage::*},
};
use staunch_sql::Database;

use crate::support::*;

macro_rules! check_every_order {
    ($db:expr, $migration:expr) => {{
        let db = $db;
        raw_sql($migration).execute(db.pool()).await.unwrap();
        let [usual, early] = ["usual", "early"].map(|id| StepKey::new("order", id, "reserve"));
        let mut rolled_back = db.begin();
        assert_eq!(barrier::enter(&mut rolled_back, early).await.unwrap(), Proceed);
        drop(rolled_back);
        for (key, expected) in [
            (usual, Proceed),
            (usual, Repeat),
            (usual.undo(), Proceed),
            (usual.undo(), Repeat),
            (usual, TooLate),
            (early.undo(), NothingToUndo),
            (early, TooLate),
            (early.undo(), Repeat),
        ] {
            let mut tx = db.begin();
            let passage = tokio::spawn(async move {
                let passage = barrier::enter(&mut tx, key).await.unwrap();
                tx.commit().await.map(|()| passage)
            });
            assert_eq!(passage.await.unwrap().unwrap(), expected, "{key}");
        }
        let age = format!(
            "UPDATE staunch_saga_barrier SET first_seen = '2001-01-01' WHERE step = '{usual}'"
        );
        raw_sql(sqlx::AssertSqlSafe(age)).execute(db.pool()).await.unwrap();
        assert_eq!(barrier::purge(db.pool(), ms(86_400_000)).await.unwrap(), 1);
        assert_eq!(barrier::enter(db.pool(), early).await.unwrap(), TooLate);
    }};
}

#[tokio::test]
async fn a_repeat_an_early_undo_and_a_late_step_have_no_effect() {
    let rig = Rig::start(1).await;
    check_every_order!(rig.db.clone(), barrier::MIGRATION);
    for flavor in testkit::Flavor::ALL {
        let rig = MySqlRig::start(flavor, 1).await;
        check_every_order!(rig.db.clone(), barrier::MYSQL_MIGRATION);
    }
    let pool = sqlx::sqlite::SqlitePoolOptions::new().max_connections(1);
    check_every_order!(
        Database::new(pool.connect("sqlite::memory:").await.unwrap()),
        barrier::MIGRATION
    );
}

#[tokio::test]
async fn an_undo_waits_for_its_step_in_flight_and_follows_its_outcome() {
    let rig = Rig::start(2).await;
    raw_sql(barrier::MIGRATION).execute(&rig.direct).await.unwrap();
    for (id, expected) in [("commits", Proceed), ("rolls back", NothingToUndo)] {
        let (key, mut step, mut undo) =
            (StepKey::new("s", id, "a"), rig.db.begin(), rig.db.begin());
        assert_eq!(barrier::enter(&mut step, key).await.unwrap(), Proceed);
        let (passage, ended) = tokio::join!(barrier::enter(&mut undo, key.undo()), async {
            let blocked = sqlx::query_scalar::<_, bool>;
            let sql = "SELECT count(*) > 0 FROM pg_locks WHERE NOT granted";
            let waits = || async { blocked(sql).fetch_one(&rig.direct).await.unwrap() };
            testkit::wait_until("the undo to wait", waits).await;
            if expected == Proceed { step.commit().await } else { step.rollback().await }
        });
        ended.unwrap();
        assert_eq!(passage.unwrap(), expected);
    }
}
