use futures_util::future::join_all;
use sqlx::{Executor, MySqlPool};
use staunch_idempotency::{Error, Idempotency, InTransaction, MySqlStore, SqliteStore, StoreError};
use testkit::{Flavor, worker};

use crate::{cases, support::*};

#[tokio::test]
async fn every_case_holds_on_mariadb() {
    cases::all(MySqlStore::connect(Flavor::MariaDb.database().await.url()).await.unwrap()).await;
}

#[tokio::test]
async fn every_case_holds_on_mysql() {
    cases::all(MySqlStore::connect(Flavor::MySql.database().await.url()).await.unwrap()).await;
}

#[tokio::test]
async fn every_case_holds_on_sqlite_and_a_record_outlives_its_pool() {
    let (folder, runs) = (tempfile::tempdir().unwrap(), Runs::default());
    let url = format!("sqlite://{}?mode=rwc", folder.path().join("records").display());
    let open = async || SqliteStore::connect(&url).await.unwrap();
    cases::all(open().await).await;
    Idempotency::new("charge", open().await).run(&key(), || runs.run()).await.unwrap();
    assert_eq!(replayed(&Idempotency::new("charge", open().await), &key()).await.unwrap(), 1);
}

/// The four also race to create the table.
#[tokio::test]
async fn two_hundred_equal_requests_from_four_processes_have_one_owner() {
    if let Some(url) = worker::orders() {
        return cases::make_fifty_equal_requests(MySqlStore::connect(url).await.unwrap()).await;
    }
    let test = "mysql_and_sqlite::two_hundred_equal_requests_from_four_processes_have_one_owner";
    for flavor in Flavor::ALL {
        cases::four_processes_run_once(test, &flavor.database().await.url()).await;
    }
}

async fn open(flavor: Flavor) -> (MySqlPool, MySqlStore, Idempotency) {
    let pool = MySqlPool::connect(&flavor.database().await.url()).await.unwrap();
    let store = MySqlStore::new(pool.clone()).await.unwrap();
    (pool, store.clone(), Idempotency::new("charge", store))
}

#[tokio::test]
async fn format_1_is_written_only_expired_rows_are_purged_and_a_later_format_is_left_alone() {
    for flavor in Flavor::ALL {
        let ((pool, store, calls), runs) = (open(flavor).await, Runs::default());
        for key in [key(), key_of("old")] {
            calls.run(&key, || runs.run()).await.unwrap();
        }
        pool.execute("UPDATE staunch_idempotency SET expires = 1 WHERE id = 'charge::old'")
            .await
            .unwrap();
        store.purge_expired().await.unwrap();
        let rows = sqlx::query_as("SELECT id, format, state, payload FROM staunch_idempotency");
        type Bytes = Vec<u8>;
        let rows: Vec<(Bytes, i16, Bytes, Bytes)> = rows.fetch_all(&pool).await.unwrap();
        assert_eq!(rows, [(b"charge::order-17".into(), 1, b"done".into(), vec![1, 0x11])]);

        pool.execute("UPDATE staunch_idempotency SET format = 2").await.unwrap();
        assert!(matches!(
            replayed(&calls, &key()).await,
            Err(Error::Store(StoreError::Unreadable))
        ));
    }
}

#[tokio::test]
async fn duplicates_of_an_open_transaction_wait_for_no_lock_and_never_see_its_result_early() {
    for flavor in Flavor::ALL {
        let ((pool, _, calls), key) = (open(flavor).await, key());
        let mut tx = pool.begin().await.unwrap();
        let InTransaction::First(claim) = calls.claim_in(&mut tx, &key).await.unwrap() else {
            panic!()
        };
        claim.complete(&mut tx, 7u32).await.unwrap();
        let duplicates =
            join_all((0..30).map(|_| calls.call().no_wait().run(&key, forbidden::<u32>))).await;
        assert!(duplicates.iter().all(|it| matches!(it, Err(Error::InProgress))), "{duplicates:?}");
        let commit = async {
            tokio::time::sleep(ms(100)).await;
            tx.commit().await.unwrap();
        };
        assert_eq!(tokio::join!(replayed(&calls, &key), commit).0.unwrap(), 7);
    }
}
