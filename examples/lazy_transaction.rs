//! A handler that finds its answer in the cache never borrows a connection, and a write clears the
//! cache only if it commits.
//!
//! It runs on SQLite in memory, or on Postgres or MySQL with `DATABASE_URL`.

#[path = "orders/dialect.rs"]
mod dialect;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use dialect::sql;
use sqlx::{
    Encode, Executor, FromRow, IntoArguments, MySqlPool, PgPool, Pool, Type, query, query_as,
    sqlite,
};
use staunch::sql::{Backend, Database};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match std::env::var("DATABASE_URL") {
        Ok(url) if url.starts_with("mysql") => {
            serve(Database::new(MySqlPool::connect(&url).await?)).await
        }
        Ok(url) => serve(Database::new(PgPool::connect(&url).await?)).await,
        Err(_) => serve(Database::new(sqlite::SqlitePool::connect("sqlite::memory:").await?)).await,
    }
}

// The bounds are here only because this program runs on three databases.
async fn serve<DB: Backend<Arguments: IntoArguments<DB>>>(db: Database<DB>) -> anyhow::Result<()>
where
    for<'c> &'c Pool<DB>: Executor<'c, Database = DB>,
    i64: for<'q> Encode<'q, DB> + Type<DB>,
    (i64,): for<'r> FromRow<'r, DB::Row>,
{
    let create = "CREATE TABLE IF NOT EXISTS example_prices (id bigint PRIMARY KEY, cents bigint)";
    db.pool().execute(create).await?;
    let mut tx = db.begin();
    query("DELETE FROM example_prices").execute(&mut tx).await?;
    query("INSERT INTO example_prices VALUES (42, 999)").execute(&mut tx).await?;
    tx.commit().await?;
    let cache = Arc::new(Mutex::new(HashMap::new()));

    let show_price = async |id: i64| {
        let mut tx = db.read_only().begin();
        let cached = cache.lock().unwrap().get(&id).copied();
        let (cents,): (i64,) = match cached {
            Some(row) => row,
            None => {
                let read =
                    query_as(sql::<DB>("SELECT cents FROM example_prices WHERE id = $1")).bind(id);
                read.fetch_one(&mut tx).await?
            }
        };
        cache.lock().unwrap().insert(id, (cents,));
        println!("{cents} cents; borrowed a connection: {}", tx.has_begun());
        tx.commit().await
    };
    let set_price = async |id: i64, cents: i64| {
        let mut tx = db.begin();
        let write = query(sql::<DB>("UPDATE example_prices SET cents = $1 WHERE id = $2"));
        write.bind(cents).bind(id).execute(&mut tx).await?;
        let cache = cache.clone();
        tx.after_commit(async move { _ = cache.lock().unwrap().remove(&id) });
        anyhow::Ok(tx)
    };

    show_price(42).await?;
    show_price(42).await?;
    println!("a change that rolls back leaves the cache alone:");
    set_price(42, 1).await?.rollback().await?;
    show_price(42).await?;
    println!("a change that commits clears it:");
    set_price(42, 899).await?.commit().await?;
    Ok(show_price(42).await?)
}
