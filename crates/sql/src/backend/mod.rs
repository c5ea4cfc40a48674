//! The little that differs from one database to another.

#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::Executor;
use staunch_store::Connections;

use crate::Isolation;

/// A database that staunch supports: `sqlx::Postgres` with the feature `postgres`, and
/// `sqlx::Sqlite` with `sqlite`.
pub trait Backend: Dialect {}

impl<DB: Dialect> Backend for DB {}

/// How a transaction is to begin.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mode {
    pub isolation: Option<Isolation>,
    pub read_only: bool,
}

/// What names a transaction to the server after its connection has gone.
#[derive(Debug)]
pub struct Receipt {
    pub id: String,
    /// Changes when the server restarts, after which it may give the ID out again.
    pub server_run: String,
}

pub trait Dialect: sqlx::Database {
    /// Whether the database runs in this process.
    const IS_EMBEDDED: bool = false;
    /// Whether the server can stop a statement that runs too long.
    const LIMITS_STATEMENTS: bool = false;
    /// Undoes what a read-only BEGIN leaves on the connection.
    const AFTER_READ_ONLY: Option<&str> = None;

    fn connections(pool: sqlx::Pool<Self>) -> Connections<Self>;

    /// Spares every generic function a `for<'c> &'c mut Connection: Executor<'c>` bound.
    fn executor(connection: &mut Self::Connection) -> impl Executor<'_, Database = Self>;

    fn rows_affected(result: &Self::QueryResult) -> u64;

    fn begin(mode: Mode) -> String;

    /// The limit that the server puts on statements of its own accord.
    fn own_limit(_: &mut Self::Connection) -> BoxFuture<'_, sqlx::Result<Option<Duration>>> {
        async { Ok(None) }.boxed()
    }

    /// Whether the transaction has outlived statements that it did not see.
    fn is_still_open(_: &mut Self::Connection) -> BoxFuture<'_, bool> {
        async { true }.boxed()
    }

    /// Fails if COMMIT would only roll back. Gives a receipt if there is one to give.
    fn before_commit(_: &mut Self::Connection) -> BoxFuture<'_, sqlx::Result<Option<Receipt>>> {
        async { Ok(None) }.boxed()
    }

    /// Whether the transaction committed. An error is worth asking again; `None` is final.
    fn committed<'a>(
        _: &'a Connections<Self>,
        _: &'a Receipt,
    ) -> BoxFuture<'a, sqlx::Result<Option<bool>>> {
        async { Ok(None) }.boxed()
    }
}

/// The SQL that limits each later statement of the transaction. Zero is no limit to the server, so
/// a limit is rounded up.
pub fn limit_statements(limit: Option<Duration>) -> String {
    let millis = limit.map_or(0, |limit| (limit.as_millis() + 1).min(i32::MAX as u128));
    format!("SET LOCAL statement_timeout = {millis}")
}
