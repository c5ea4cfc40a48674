//! 200 buyers want 100 items, and none is oversold.
//!
//! It runs on SQLite in memory, with a version check. On Postgres or MySQL, with `DATABASE_URL`, it
//! also tries `SELECT … FOR UPDATE`, and says which wins when buyers are spread out and when not.

#[path = "orders/dialect.rs"]
mod dialect;

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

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

const OPTIMISTIC: &str = "SELECT units, version FROM example_stock WHERE id = $1";
const LOCKING: &str = "SELECT units, version FROM example_stock WHERE id = $1 FOR UPDATE";
const SELL: &str = "UPDATE example_stock SET units = $1, version = version + 1
    WHERE id = $2 AND version = $3";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Ok(url) = std::env::var("DATABASE_URL") else {
        // SQLite lets in one writer at a time, so its versions never clash.
        let pool = sqlite::SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:");
        return sale(&Database::new(pool.await?), "version check", OPTIMISTIC, 1).await.map(drop);
    };
    match url.starts_with("mysql") {
        true => compare(Database::new(MySqlPool::connect(&url).await?)).await,
        false => compare(Database::new(PgPool::connect(&url).await?)).await,
    }
}

async fn compare<DB>(db: Database<DB>) -> anyhow::Result<()>
where
    DB: Backend<Arguments: IntoArguments<DB>>,
    for<'c> &'c Pool<DB>: Executor<'c, Database = DB>,
    i64: for<'q> Encode<'q, DB> + Type<DB>,
    (i64, i64): for<'r> FromRow<'r, DB::Row>,
{
    sale(&db, "warming up", OPTIMISTIC, 100).await?;
    for (contention, products) in [("low", 100), ("high", 1)] {
        let optimistic = sale(&db, "version check", OPTIMISTIC, products).await?;
        let locking = sale(&db, "FOR UPDATE", LOCKING, products).await?;
        let winner = if optimistic < locking { "the version check" } else { "FOR UPDATE" };
        println!("at {contention} contention, {winner} won\n");
    }
    Ok(())
}

/// Sells 100 items, spread over `products` rows.
async fn sale<DB>(
    db: &Database<DB>,
    name: &str,
    read: &'static str,
    products: i64,
) -> anyhow::Result<Duration>
where
    // The bounds are here only because this program runs on three databases.
    DB: Backend<Arguments: IntoArguments<DB>>,
    for<'c> &'c Pool<DB>: Executor<'c, Database = DB>,
    i64: for<'q> Encode<'q, DB> + Type<DB>,
    (i64, i64): for<'r> FromRow<'r, DB::Row>,
{
    let create = "DROP TABLE IF EXISTS example_stock;
        CREATE TABLE example_stock (id bigint PRIMARY KEY, units bigint, version bigint)";
    db.pool().execute(create).await?;
    let mut tx = db.begin();
    for id in 0..products {
        let stock = query(sql::<DB>("INSERT INTO example_stock VALUES ($1, $2, 0)")).bind(id);
        stock.bind(100 / products).execute(&mut tx).await?;
    }
    tx.commit().await?;

    // Each conflict means that someone else bought an item, so no buyer meets more than 100.
    let retry = Retry::new().on_conflict(Rule::new().max_attempts(101));
    let policy = Policy::builder("stock").retry(retry).build()?;
    let (attempts, started) = (&AtomicU32::new(0), Instant::now());
    let buy = |id: i64| {
        db.run(&policy, move |mut tx| async move {
            attempts.fetch_add(1, Relaxed);
            let (units, version): (i64, i64) =
                query_as(sql::<DB>(read)).bind(id).fetch_one(&mut tx).await?;
            if units > 0 {
                tx.update_versioned(query(sql::<DB>(SELL)).bind(units - 1).bind(id).bind(version))
                    .await?;
            }
            Ok::<_, sqlx::Error>(units > 0)
        })
    };
    let bought = try_join_all((0..200).map(|buyer| buy(buyer % products))).await?;

    let (sold, took) = (bought.iter().filter(|bought| **bought).count(), started.elapsed());
    println!("{name}, {products} row(s): sold {sold} in {attempts:?} attempts and {took:.0?}");
    anyhow::ensure!(sold == 100, "oversold or undersold");
    Ok(took)
}
