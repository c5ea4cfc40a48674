//! 20 writers create or update one row at once, and no write is lost. The unique key guards the
//! insert, and the version guards the update.
//!
//! It runs on SQLite in memory, or on Postgres with `DATABASE_URL`.

use futures_util::future::try_join_all;
use sqlx::{Encode, FromRow, IntoArguments, PgPool, Type, query, query_as, sqlite};
use staunch::{
    Policy, Retry, Rule,
    sql::{Backend, Database},
};

const CREATE: &str = "CREATE TABLE IF NOT EXISTS example_points
    (customer bigint PRIMARY KEY, points bigint NOT NULL, version bigint NOT NULL)";
const READ: &str = "SELECT points, version FROM example_points WHERE customer = $1";
/// Changes no row if someone has created or updated it since version $3 was read, where 0 is none.
const UPSERT: &str = "INSERT INTO example_points VALUES ($1, $2, $3 + 1)
    ON CONFLICT (customer) DO UPDATE SET points = excluded.points, version = excluded.version
    WHERE example_points.version = $3";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    if let Ok(url) = std::env::var("DATABASE_URL") {
        return award(Database::new(PgPool::connect(&url).await?)).await;
    }
    let pool = sqlite::SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:");
    award(Database::new(pool.await?)).await
}

async fn award<DB>(db: Database<DB>) -> anyhow::Result<()>
where
    // The bounds are here only because this program runs on two databases.
    DB: Backend<Arguments: IntoArguments<DB>>,
    (i64, i64): for<'r> FromRow<'r, DB::Row>,
    i64: for<'q> Encode<'q, DB> + Type<DB>,
{
    let retry = Retry::new().on_conflict(Rule::new().max_attempts(20));
    let policy = Policy::builder("points").standard().retry(retry).build()?;
    db.run(&policy, |mut tx| async move { query(CREATE).execute(&mut tx).await }).await?;

    let customer = i64::from(rand::random::<u32>());
    let add_ten = |_| {
        db.run(&policy, |mut tx| async move {
            let row = query_as(READ).bind(customer).fetch_optional(&mut tx).await?;
            let (points, version): (i64, i64) = row.unwrap_or_default();
            tx.update_versioned(query(UPSERT).bind(customer).bind(points + 10).bind(version)).await
        })
    };
    try_join_all((0..20).map(add_ten)).await?;

    let (points, version): (i64, i64) =
        query_as(READ).bind(customer).fetch_one(&mut db.begin()).await?;
    println!("20 awards of 10 points: {points} points, at version {version}");
    anyhow::ensure!(points == 200, "a write was lost");
    Ok(())
}
