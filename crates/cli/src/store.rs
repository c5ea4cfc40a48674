//! The store that a command is about.

use std::time::Duration;

use anyhow::{Context, Result};
use sqlx::{
    ConnectOptions, Connection, PgPool, SqlitePool,
    postgres::{PgConnectOptions, PgPoolOptions},
    query_scalar,
};
use staunch::redis::Redis;
use url::Url;

use crate::Exit;

const CONNECT_LIMIT: Duration = Duration::from_secs(10);

pub enum Address {
    Redis(String),
    Postgres(String),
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
            _ if url.starts_with("sqlite:") => Ok(Self::Sqlite(url.into())),
            _ => Err(usage("the store's URL must begin with redis, postgres or sqlite").into()),
        }
    }
}

pub async fn redis(url: &str) -> Result<Redis> {
    Redis::connect(url).await.context("cannot connect to Redis")
}

pub async fn postgres(url: &str) -> Result<PgPool> {
    let options: PgConnectOptions = url.parse().context("the URL is not one of Postgres")?;
    // A pool would only say that it had timed out, and not why.
    let first = tokio::time::timeout(CONNECT_LIMIT, options.connect()).await;
    first
        .context("Postgres does not answer")?
        .context("cannot connect to Postgres")?
        .close()
        .await?;
    Ok(PgPoolOptions::new().acquire_timeout(CONNECT_LIMIT).connect_lazy_with(options))
}

/// Opening a part would create its table, and a look at the wrong database must not do that.
pub async fn postgres_with(table: &str, url: &str) -> Result<PgPool> {
    let pool = postgres(url).await?;
    let is_there: bool = query_scalar("SELECT to_regclass($1) IS NOT NULL")
        .persistent(false)
        .bind(table)
        .fetch_one(&pool)
        .await?;
    anyhow::ensure!(is_there, "this database has no table {table}; is it the service's own?");
    Ok(pool)
}

pub async fn sqlite(url: &str) -> Result<SqlitePool> {
    SqlitePool::connect(url).await.context("cannot open the SQLite file")
}
