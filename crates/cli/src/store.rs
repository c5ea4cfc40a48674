//! The store that a command is about.

use std::time::Duration;

use anyhow::{Context, Result};
use sqlx::{
    ConnectOptions, Connection, Executor, MySqlPool, PgPool, Pool, Row, SqlitePool,
    pool::PoolOptions,
};
use staunch::redis::Redis;
use url::Url;

use crate::Exit;

const CONNECT_LIMIT: Duration = Duration::from_secs(10);

pub enum Address {
    Redis(String),
    Postgres(String),
    MySql(String),
    Sqlite(String),
}

impl Address {
    pub fn new(url: Option<&str>) -> Result<Self> {
        let usage = |text: &str| Exit::Usage(text.into());
        let url = url.ok_or(usage("name the store with --store URL, or in STAUNCH_STORE"))?.trim();
        let with_password = || -> Result<String> {
            let Ok(password) = std::env::var("STAUNCH_PASSWORD") else { return Ok(url.into()) };
            let unfit = || usage("STAUNCH_PASSWORD needs a URL with one host");
            let mut url = Url::parse(url).map_err(|_| unfit())?;
            url.set_password(Some(&password.replace('%', "%25"))).map_err(|()| unfit())?;
            Ok(url.into())
        };
        match url {
            _ if url.starts_with("redis") || url.starts_with("valkey") => {
                with_password().map(Self::Redis)
            }
            _ if url.starts_with("postgres") => with_password().map(Self::Postgres),
            _ if url.starts_with("mysql") || url.starts_with("mariadb") => {
                with_password().map(Self::MySql)
            }
            _ if url.starts_with("sqlite:") => Ok(Self::Sqlite(url.into())),
            _ => {
                Err(usage("the store's URL must begin with redis, postgres, mysql or sqlite")
                    .into())
            }
        }
    }
}

pub async fn redis(url: &str) -> Result<Redis> {
    Redis::connect(url).await.context("cannot connect to Redis")
}

pub enum Database {
    Postgres(PgPool),
    MySql(MySqlPool),
    Sqlite(SqlitePool),
}

/// Runs the same code on any of the three pools.
macro_rules! on_pool {
    ($database:expr, |$pool:ident| $code:expr) => {
        match $database {
            $crate::store::Database::Postgres($pool) => $code,
            $crate::store::Database::MySql($pool) => $code,
            $crate::store::Database::Sqlite($pool) => $code,
        }
    };
}

pub(crate) use on_pool;

impl Database {
    pub async fn open(address: Address) -> Result<Self> {
        Ok(match address {
            Address::Postgres(url) => Self::Postgres(server(&url).await?),
            Address::MySql(url) => Self::MySql(server(&url).await?),
            Address::Sqlite(url) => Self::Sqlite(
                SqlitePool::connect(&url).await.context("cannot open the SQLite file")?,
            ),
            Address::Redis(_) => {
                return Err(Exit::Usage("this needs Postgres, MySQL or SQLite".into()).into());
            }
        })
    }

    /// Opening a part would create its table, and a look at the wrong database must not do that.
    pub async fn with(table: &str, address: Address) -> Result<Self> {
        let database = Self::open(address).await?;
        let look = sqlx::AssertSqlSafe(format!("SELECT 1 FROM {table} LIMIT 0"));
        let looked = on_pool!(&database, |pool| pool.execute(look).await.map(drop));
        looked.with_context(|| {
            format!("this database has no table {table} to read; is it the service's own?")
        })?;
        Ok(database)
    }

    /// The text in the first column of each row.
    pub async fn names(&self, sql: &'static str) -> Result<Vec<String>> {
        on_pool!(self, |pool| {
            pool.fetch_all(sql).await?.iter().map(|row| Ok(row.try_get_unchecked(0)?)).collect()
        })
    }
}

async fn server<DB: sqlx::Database>(url: &str) -> Result<Pool<DB>> {
    let name = DB::NAME;
    let options: <DB::Connection as Connection>::Options =
        url.parse().with_context(|| format!("the URL is not one of {name}"))?;
    // A pool would only say that it had timed out, and not why.
    let first = tokio::time::timeout(CONNECT_LIMIT, options.connect()).await;
    let first = first.with_context(|| format!("{name} does not answer"))?;
    first.with_context(|| format!("cannot connect to {name}"))?.close().await?;
    Ok(PoolOptions::new().acquire_timeout(CONNECT_LIMIT).connect_lazy_with(options))
}
