//! 20 writers create or update one row at once, and no write is lost. The unique key guards the
//! insert, and the version guards the update.
//!
//! It runs on SQLite in memory, or on Postgres or MySQL with `DATABASE_URL`.

#[path = "orders/dialect.rs"]
mod dialect;

use dialect::sql;
use futures_util::future::try_join_all;
use sqlx::{
    Encode, Executor, FromRow, IntoArguments, MySqlPool, PgPool, Pool, Type, query, query_as,
    sqlite,
};
use staunch::{
    Policy, Retry, Rule,
    sql::{Backend, Database},
};

const CREATE: &str = "CREATE TABLE IF NOT EXISTS example_loyalty
    (id bigint PRIMARY KEY, points bigint NOT NULL, version bigint NOT NULL)";
const READ: &str = "SELECT points, version FROM example_loyalty WHERE id = $1";
/// Makes the row, at version 0, unless it is there.
const INSERT: &str = "INSERT INTO example_loyalty VALUES ($1, 0, 0) ON CONFLICT DO NOTHING";
/// Matches no row if someone has updated it since version $3 was read. An upsert would not do on
/// MySQL, which reports 1 row even if it changed nothing.
const UPDATE: &str = "UPDATE example_loyalty SET points = $1, version = version + 1
    WHERE id = $2 AND version = $3";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match std::env::var("DATABASE_URL") {
        Ok(url) if url.starts_with("mysql") => {
            award(Database::new(MySqlPool::connect(&url).await?)).await
        }
        Ok(url) => award(Database::new(PgPool::connect(&url).await?)).await,
        Err(_) => {
            let pool = sqlite::SqlitePoolOptions::new().max_connections(1);
            award(Database::new(pool.connect("sqlite::memory:").await?)).await
        }
    }
}

async fn award<DB>(db: Database<DB>) -> anyhow::Result<()>
where
    // The bounds are here only because this program runs on three databases.
    DB: Backend<Arguments: IntoArguments<DB>>,
    (i64, i64): for<'r> FromRow<'r, DB::Row>,
    for<'c> &'c Pool<DB>: Executor<'c, Database = DB>,
    i64: for<'q> Encode<'q, DB> + Type<DB>,
{
    let retry = Retry::new().on_conflict(Rule::new().max_attempts(20));
    let policy = Policy::builder("points").standard().retry(retry).build()?;
    db.pool().execute(CREATE).await?;

    let customer = i64::from(rand::random::<u32>());
    let add_ten = |_| {
        db.run(&policy, |mut tx| async move {
            let row = query_as(sql::<DB>(READ)).bind(customer).fetch_optional(&mut tx).await?;
            if row.is_none() {
                query(sql::<DB>(INSERT)).bind(customer).execute(&mut tx).await?;
            }
            let (points, version): (i64, i64) = row.unwrap_or_default();
            let update = query(sql::<DB>(UPDATE)).bind(points + 10).bind(customer).bind(version);
            tx.update_versioned(update).await
        })
    };
    try_join_all((0..20).map(add_ten)).await?;

    let (points, version): (i64, i64) =
        query_as(sql::<DB>(READ)).bind(customer).fetch_one(&mut db.begin()).await?;
    println!("20 awards of 10 points: {points} points, at version {version}");
    anyhow::ensure!(points == 200, "a write was lost");
    Ok(())
}
