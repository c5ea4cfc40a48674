//! Prices and orders in the database. Each method is one transaction, retried under the policy.

use std::time::{Duration, SystemTime};

use sqlx::{PgPool, Postgres, Sqlite, query, query_as, query_scalar, sqlite::SqlitePoolOptions};
use staunch::{
    Policy,
    cache::{self, Cache},
    sql::Database,
};

use crate::shop::{Order, Status};

const SCHEMA: [&str; 4] = [
    "CREATE TABLE IF NOT EXISTS shop_products (id bigint PRIMARY KEY, cents bigint NOT NULL)",
    "INSERT INTO shop_products VALUES (1, 2499), (2, 899) ON CONFLICT DO NOTHING",
    "CREATE TABLE IF NOT EXISTS shop_orders (id text PRIMARY KEY, account text NOT NULL,
        product bigint NOT NULL, cents bigint NOT NULL, status text NOT NULL,
        placed_ms bigint NOT NULL)",
    "CREATE INDEX IF NOT EXISTS shop_pending ON shop_orders (placed_ms) WHERE status = 'pending'",
];
const PRICE: &str = "SELECT cents FROM shop_products WHERE id = $1";
const ENTER: &str =
    "INSERT INTO shop_orders VALUES ($1, $2, $3, $4, 'pending', $5) ON CONFLICT DO NOTHING";
const FIND: &str = "SELECT id, account, product, cents, status FROM shop_orders WHERE id = $1";
const CLOSE: &str = "UPDATE shop_orders
    SET status = CASE status WHEN 'pending' THEN $2 ELSE status END WHERE id = $1 RETURNING status";
const OVERDUE: &str = "SELECT id FROM shop_orders WHERE status = 'pending' AND placed_ms < $1
    ORDER BY placed_ms LIMIT 500";

pub type Failure = staunch::Error<anyhow::Error>;

pub enum Entry {
    /// This call inserted the order, so it alone may charge it.
    New(Order),
    /// The order that already has this ID.
    Existing(Order),
    /// There is no such product at that price.
    NotOnSale,
}

pub struct Books {
    db: Db,
    policy: Policy,
    prices: Cache<i64>,
}

enum Db {
    Postgres(Database<Postgres>),
    Sqlite(Database<Sqlite>),
}

/// Here only because this program runs on two databases. With one, call `db.run` yourself.
macro_rules! transaction {
    ($books:expr, $work:expr) => {
        match &$books.db {
            Db::Postgres(db) => db.run(&$books.policy, $work).await,
            Db::Sqlite(db) => db.run(&$books.policy, $work).await,
        }
    };
}

impl Books {
    pub async fn open(policy: Policy, prices: Cache<i64>) -> anyhow::Result<Self> {
        let db = match std::env::var("DATABASE_URL") {
            Ok(url) => Db::Postgres(Database::new(PgPool::connect(&url).await?)),
            Err(_) => {
                // The data lasts as long as its one connection.
                let pool = SqlitePoolOptions::new().max_connections(1);
                let pool = pool.idle_timeout(None).max_lifetime(None);
                Db::Sqlite(Database::new(pool.connect("sqlite::memory:").await?))
            }
        };
        let books = Self { db, policy, prices };
        transaction!(books, |mut tx| async move {
            for statement in SCHEMA {
                query(statement).execute(&mut tx).await?;
            }
            Ok::<_, sqlx::Error>(())
        })?;
        Ok(books)
    }

    /// The cache is outside the policy, so it still answers while the database's breaker is open.
    pub async fn price(&self, product: i64) -> Result<Option<i64>, cache::Error<Failure>> {
        let load = async || {
            transaction!(self, |mut tx| async move {
                Ok(query_scalar(PRICE).bind(product).fetch_optional(&mut tx).await?)
            })
        };
        self.prices.get_or_load(&product.to_string(), load).await
    }

    pub async fn enter(&self, order: &Order) -> Result<Entry, Failure> {
        let Order { id, account, product, cents, .. } = order;
        transaction!(self, |mut tx| async move {
            // The transaction is lazy, so it holds no connection while it waits for the cache.
            let read = query_scalar(PRICE).bind(product);
            let load = || read.fetch_optional(&mut tx);
            if self.prices.get_or_load(&product.to_string(), load).await? == Some(*cents) {
                let insert = query(ENTER).bind(id).bind(account).bind(product).bind(cents);
                if insert.bind(now_ms()).execute(&mut tx).await?.rows_affected() == 1 {
                    return Ok(Entry::New(order.clone()));
                }
            }
            // A repeat must find its order even if the price has changed since.
            let row = query_as(FIND).bind(id).fetch_optional(&mut tx).await?;
            Ok(row.map(read_order).transpose()?.map_or(Entry::NotOnSale, Entry::Existing))
        })
    }

    pub async fn find(&self, id: &str) -> Result<Option<Order>, Failure> {
        transaction!(self, |mut tx| async move {
            query_as(FIND).bind(id).fetch_optional(&mut tx).await?.map(read_order).transpose()
        })
    }

    /// Gives a pending order its final status. If another was there first, that one is returned.
    pub async fn close(&self, id: &str, status: Status) -> Result<Status, Failure> {
        let status = match status {
            Status::Pending => return Ok(status),
            Status::Paid => "paid",
            Status::Declined => "declined",
            Status::Cancelled => "cancelled",
        };
        transaction!(self, |mut tx| async move {
            read_status(query_scalar(CLOSE).bind(id).bind(status).fetch_one(&mut tx).await?)
        })
    }

    /// The IDs of the oldest orders that have been pending for longer than `age`.
    pub async fn pending_for(&self, age: Duration) -> Result<Vec<String>, Failure> {
        let before = now_ms() - age.as_millis() as i64;
        transaction!(self, |mut tx| async move {
            Ok(query_scalar(OVERDUE).bind(before).fetch_all(&mut tx).await?)
        })
    }
}

fn read_order(row: (String, String, i64, i64, String)) -> anyhow::Result<Order> {
    let (id, account, product, cents, status) = row;
    Ok(Order { id, account, product, cents, status: read_status(status)? })
}

fn read_status(text: String) -> anyhow::Result<Status> {
    Ok(serde_json::from_value(text.into())?)
}

fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}
