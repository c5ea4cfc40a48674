use futures_util::future::try_join_all;
use sqlx::{AssertSqlSafe, PgPool};
use staunch::{idempotency, saga, saga::store::Store};
use staunch_store::postgres::Schema;
use testkit::Postgres;

use crate::support::*;

async fn count(pool: &PgPool, query: &'static str) -> i64 {
    sqlx::query_scalar(query).fetch_one(pool).await.unwrap()
}

async fn run(pool: &PgPool, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.unwrap();
}

#[tokio::test]
async fn a_table_with_no_version_is_upgraded_once_and_keeps_its_rows() {
    const VERSIONS: &[&str] = &["CREATE TABLE t (a int)", "ALTER TABLE t ADD b int DEFAULT 2"];
    let schema = |versions| Schema { table: "t", lock: *b"a table.", versions };
    let server = Postgres::start_with(&["default_transaction_isolation=serializable"]).await;
    let pool = PgPool::connect(&server.url()).await.unwrap();
    run(&pool, "CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;

    // The second step would fail if two processes both ran it.
    let (older, newer) = (schema(&VERSIONS[..1]), schema(VERSIONS));
    try_join_all((0..8).map(|_| newer.migrate(&pool))).await.unwrap();
    older.migrate(&pool).await.unwrap();
    newer.migrate(&pool).await.unwrap();
    assert_eq!(count(&pool, "SELECT sum(a + b) FROM t").await, 3);
}

#[tokio::test]
async fn a_purge_of_a_partitioned_table_takes_only_expired_rows() {
    let server = Postgres::start().await;
    let pool = PgPool::connect(&server.url()).await.unwrap();
    for (table, migration) in [
        ("staunch_idempotency", idempotency::PostgresStore::MIGRATION),
        ("staunch_sagas", saga::PostgresStore::MIGRATION),
    ] {
        run(&pool, &migration.replace("\n);", "\n) PARTITION BY HASH (id);")).await;
        for part in 0..4 {
            let bounds = format!("FOR VALUES WITH (MODULUS 4, REMAINDER {part})");
            run(&pool, &format!("CREATE TABLE {table}_{part} PARTITION OF {table} {bounds}")).await;
        }
    }
    let rows = "now() + (n % 2 * 2 - 1) * interval '1 hour' FROM generate_series(1, 1000) AS n";
    let records = "staunch_idempotency SELECT n, 1, '', '', 'done', '', now()";
    run(&pool, &format!("INSERT INTO {records}, {rows}")).await;
    let sagas = "staunch_sagas SELECT 's', n, 'done', '', '', NULL, '', 1";
    run(&pool, &format!("INSERT INTO {sagas}, {rows}")).await;

    let records = idempotency::PostgresStore::new(pool.clone()).await.unwrap();
    records.purge_expired().await.unwrap();
    let sagas = saga::PostgresStore::new(pool.clone()).await.unwrap();
    assert_eq!(sagas.purge("s", 1000).await.unwrap(), 500);
    assert_eq!(count(&pool, "SELECT count(*) FROM staunch_sagas WHERE due > now()").await, 500);
    let live = "SELECT count(*) FROM staunch_idempotency WHERE expires > now()";
    assert_eq!(count(&pool, live).await, 500);
}

#[tokio::test]
async fn the_tables_of_the_first_release_open_whole() {
    let server = Postgres::start().await;
    let pool = PgPool::connect(&server.url()).await.unwrap();
    run(&pool, include_str!("ae01616.sql")).await;

    let store = idempotency::PostgresStore::new(pool.clone()).await.unwrap();
    let calls = idempotency::Idempotency::new("charge", store);
    let replay = charge(&calls, 1).await.unwrap();
    assert_eq!((replay.value, replay.replayed, doubts(&calls).await), (41, true, vec![2]));
    let sagas = saga::PostgresStore::new(pool).await.unwrap();
    assert_eq!(sagas.read("order", "17").await.unwrap().unwrap().status, saga::Status::Done);
}
