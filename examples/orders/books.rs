//! Prices and orders in the database. Each method is one transaction, retried under the policy.

use sqlx::{PgPool, Postgres, Sqlite, query, query_as, query_scalar, sqlite::SqlitePoolOptions};
use staunch::{
    Policy,
    cache::{self, Cache},
    sql::Database,
};

use crate::shop::{Order, Status};

const SCHEMA: [&str; 3] = [
    "CREATE TABLE IF NOT EXISTS shop_products (id bigint PRIMARY KEY, cents bigint NOT NULL)",
    "INSERT INTO shop_products VALUES (1, 2499), (2, 899) ON CONFLICT DO NOTHING",
    "CREATE TABLE IF NOT EXISTS shop_orders (id text, account text, product bigint NOT NULL,
        cents bigint NOT NULL, status text NOT NULL, PRIMARY KEY (account, id))",
];
const PRICE: &str = "SELECT cents FROM shop_products WHERE id = $1";
const ENTER: &str = "INSERT INTO shop_orders VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
const ORDERS: &str = "SELECT id, status FROM shop_orders WHERE account = $1 LIMIT 100";

pub type Failure = staunch::Error<sqlx::Error>;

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
                query_scalar(PRICE).bind(product).fetch_optional(&mut tx).await
            })
        };
        self.prices.get_or_load(&product.to_string(), load).await
    }

    /// Does nothing if the order is there already.
    pub async fn enter(&self, order: &Order, status: Status) -> Result<(), Failure> {
        let (Order { id, account, product, cents }, status) = (order, &format!("{status:?}"));
        transaction!(self, |mut tx| async move {
            let insert = query(ENTER).bind(id).bind(account).bind(product).bind(cents);
            insert.bind(status.to_lowercase()).execute(&mut tx).await.map(drop)
        })
    }

    /// The ID and the status of each of an account's orders.
    pub async fn orders(&self, account: &str) -> Result<Vec<(String, String)>, Failure> {
        transaction!(self, |mut tx| async move {
            query_as(ORDERS).bind(account).fetch_all(&mut tx).await
        })
    }
}
