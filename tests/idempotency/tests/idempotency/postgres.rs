use futures_util::future::join_all;
use sqlx::PgPool;
use staunch_idempotency::{
    Error, Idempotency, InTransaction, Key, PostgresStore, StoreError, testing,
};
use testkit::{Postgres, wait_until, worker};

use crate::{cases, support::*};

async fn count(pool: &PgPool, query: &'static str) -> i64 {
    sqlx::query_scalar(query).fetch_one(pool).await.unwrap()
}

#[tokio::test]
async fn every_case_holds() {
    let server = Postgres::start().await;
    cases::all(PostgresStore::connect(server.url()).await.unwrap()).await;
}

#[tokio::test]
async fn the_store_suite_holds_where_transactions_are_serializable_by_default() {
    let server = Postgres::start_with(&["default_transaction_isolation=serializable"]).await;
    testing::check_store(PostgresStore::connect(server.url()).await.unwrap()).await;
}

/// The four also race to create the table.
#[tokio::test]
async fn two_hundred_equal_requests_from_four_processes_run_once() {
    if let Some(url) = worker::orders() {
        return cases::make_fifty_equal_requests(PostgresStore::connect(url).await.unwrap()).await;
    }
    let server = Postgres::start().await;
    let test = "postgres::two_hundred_equal_requests_from_four_processes_run_once";
    cases::four_processes_run_once(test, &server.url()).await;
}

#[tokio::test]
async fn only_expired_rows_are_purged_and_a_later_format_is_left_alone() {
    let (server, runs) = (Postgres::start().await, Runs::default());
    let pool = PgPool::connect(&server.url()).await.unwrap();
    let store = PostgresStore::new(pool.clone()).await.unwrap();
    let calls = Idempotency::new("charge", store.clone());
    calls.run(&key(), || runs.run()).await.unwrap();
    let row = "SELECT count(*) FROM staunch_idempotency
        WHERE (id, format, state, payload) = ('charge::order-17', 1, 'done', '\\x0111')";
    assert_eq!(count(&pool, row).await, 1);

    let expired = "INSERT INTO staunch_idempotency
        SELECT n, 1, '', '', 'done', '', now(), now() FROM generate_series(1, 12000) AS n";
    let rows = || count(&pool, "SELECT count(*) FROM staunch_idempotency");
    sqlx::query(expired).execute(&pool).await.unwrap();
    assert!(store.purge_expired().await.unwrap() > 0);
    wait_until("the purge", || async { rows().await == 1 }).await;
    sqlx::query(expired).execute(&pool).await.unwrap();
    let _purges_by_itself = PostgresStore::new(pool.clone()).await.unwrap();
    wait_until("the purge", || async { rows().await == 1 }).await;
    assert_eq!(replayed(&calls, &key()).await.unwrap(), 1);

    sqlx::query("UPDATE staunch_idempotency SET format = 3").execute(&pool).await.unwrap();
    assert!(matches!(replayed(&calls, &key()).await, Err(Error::Store(StoreError::Unreadable))));
}

async fn pay(pool: PgPool, payouts: Idempotency, key: Key, commit: bool) -> Result<i32, Error> {
    let mut tx = pool.begin().await.unwrap();
    let number = match payouts.claim_in(&mut tx, &key).await? {
        InTransaction::Replayed(number) => return Ok(number),
        InTransaction::First(claim) => {
            let insert = sqlx::query_scalar("INSERT INTO payout DEFAULT VALUES RETURNING number");
            let number = insert.fetch_one(&mut *tx).await.unwrap();
            claim.complete(&mut tx, number).await?
        }
    };
    if commit { tx.commit().await } else { tx.rollback().await }.unwrap();
    Ok(number)
}

#[tokio::test]
async fn a_record_in_the_users_transaction_makes_the_effect_happen_exactly_once() {
    let server = Postgres::start().await;
    let pool = PgPool::connect(&server.url()).await.unwrap();
    sqlx::query("CREATE TABLE payout (number serial)").execute(&pool).await.unwrap();
    let payouts = Idempotency::new("payout", PostgresStore::new(pool.clone()).await.unwrap());
    let pay = |key, commit| tokio::spawn(pay(pool.clone(), payouts.clone(), key, commit));

    pay(key(), false).await.unwrap().unwrap();
    assert_eq!(status(&payouts, &key()).await, None, "a rollback leaves no doubt");

    let results = join_all((0..40).map(|n| pay(key(), n % 4 == 3))).await;
    let kept = count(&pool, "SELECT sum(number) FROM payout").await;
    assert_eq!(count(&pool, "SELECT count(*) FROM payout").await, 1);
    for result in results.into_iter().skip(3).step_by(4) {
        assert_eq!(i64::from(result.unwrap().unwrap()), kept);
    }
    assert_eq!(i64::from(replayed(&payouts, &key()).await.unwrap()), kept);
    let other = Key::once_per_id("order-17", &251).unwrap();
    assert!(matches!(pay(other, true).await.unwrap(), Err(Error::Mismatch)));
}

#[tokio::test]
async fn duplicates_of_an_open_transaction_do_not_hold_the_pool() {
    let (server, key) = (Postgres::start().await, key());
    let pool = PgPool::connect(&server.url()).await.unwrap();
    let payouts = Idempotency::new("payout", PostgresStore::new(pool.clone()).await.unwrap());
    let mut tx = pool.begin().await.unwrap();
    assert!(matches!(in_memory().claim_in::<u32>(&mut tx, &key).await, Err(Error::Setting(_))));
    let InTransaction::First(claim) = payouts.claim_in(&mut tx, &key).await.unwrap() else {
        panic!()
    };

    let duplicates =
        join_all((0..30).map(|_| payouts.call().no_wait().run(&key, forbidden::<u32>))).await;
    assert!(duplicates.iter().all(|it| matches!(it, Err(Error::InProgress))), "{duplicates:?}");
    let commit = async {
        tokio::time::sleep(ms(100)).await;
        claim.complete(&mut tx, 7u32).await.unwrap();
        tx.commit().await.unwrap();
    };
    assert_eq!(tokio::join!(replayed(&payouts, &key), commit).0.unwrap(), 7);
}
