//! Prices and orders in the database. Each method is one transaction, retried under the policy.

use sqlx::{
    Executor, MySql, MySqlPool, PgPool, Postgres, Sqlite, query, query_as, query_scalar,
    sqlite::SqlitePoolOptions,
};
use staunch::{
    Policy,
    cache::{self, Cache},
    sql::Database,
};

use crate::{
    dialect::sql,
    shop::{Order, Status},
};

const SCHEMA: [&str; 3] = [
    "CREATE TABLE IF NOT EXISTS shop_products (id bigint PRIMARY KEY, cents bigint NOT NULL)",
    "INSERT INTO shop_products VALUES (1, 2499), (2, 899) ON CONFLICT DO NOTHING",
    "CREATE TABLE IF NOT EXISTS shop_orders (id varchar(512), account varchar(256),
        product bigint NOT NULL, cents bigint NOT NULL, status text NOT NULL, PRIMARY KEY (account, id))",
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
    MySql(Database<MySql>),
    Sqlite(Database<Sqlite>),
}

/// Here only because this program runs on three databases. With one, call `db.run` yourself.
macro_rules! on_database {
    ($books:expr, |$db:ident, $sql:ident| $code:expr) => {
        match &$books.db {
            Db::Postgres($db) => on_database!($sql = Postgres, $code),
            Db::MySql($db) => on_database!($sql = MySql, $code),
            Db::Sqlite($db) => on_database!($sql = Sqlite, $code),
        }
    };
    ($sql:ident = $database:ty, $code:expr) => {{
        let $sql = sql::<$database>;
        $code
    }};
}

macro_rules! transaction {
    ($books:expr, $sql:ident, $work:expr) => {
        on_database!($books, |db, $sql| db.run(&$books.policy, $work).await)
    };
}

impl Books {
    pub async fn open(policy: Policy, prices: Cache<i64>) -> anyhow::Result<Self> {
        let db = match std::env::var("DATABASE_URL") {
            Ok(url) if url.starts_with("mysql") => {
                Db::MySql(Database::new(MySqlPool::connect(&url).await?))
            }
            Ok(url) => Db::Postgres(Database::new(PgPool::connect(&url).await?)),
            Err(_) => {
                // The data lasts as long as its one connection.
                let pool = SqlitePoolOptions::new().max_connections(1);
                let pool = pool.idle_timeout(None).max_lifetime(None);
                Db::Sqlite(Database::new(pool.connect("sqlite::memory:").await?))
            }
        };
        let books = Self { db, policy, prices };
        for statement in SCHEMA {
            on_database!(books, |db, sql| _ = db.pool().execute(sql(statement)).await?);
        }
        Ok(books)
    }

    /// The cache is outside the policy, so it still answers while the database's breaker is open.
    pub async fn price(&self, product: i64) -> Result<Option<i64>, cache::Error<Failure>> {
        let load = async || {
            transaction!(self, sql, |mut tx| async move {
                query_scalar(sql(PRICE)).bind(product).fetch_optional(&mut tx).await
            })
        };
        self.prices.get_or_load(&product.to_string(), load).await
    }

    /// Does nothing if the order is there already.
    pub async fn enter(&self, order: &Order, status: Status) -> Result<(), Failure> {
        let (Order { id, account, product, cents }, status) = (order, &format!("{status:?}"));
        transaction!(self, sql, |mut tx| async move {
            let insert = query(sql(ENTER)).bind(id).bind(account).bind(product).bind(cents);
            insert.bind(status.to_lowercase()).execute(&mut tx).await.map(drop)
        })
    }

    /// The ID and the status of each of an account's orders.
    pub async fn orders(&self, account: &str) -> Result<Vec<(String, String)>, Failure> {
        transaction!(self, sql, |mut tx| async move {
            query_as(sql(ORDERS)).bind(account).fetch_all(&mut tx).await
        })
    }
}
