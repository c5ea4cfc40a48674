//! The little that differs from one database to another.

#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{Executor, IntoArguments};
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
    /// When the server started, which tells it from another that has the same address.
    pub server_start: String,
    /// When the transaction began. After a crash, the server may give the ID out again.
    pub began: String,
}

/// What a server does unless it is told otherwise. It is asked once for each pool.
#[derive(Clone, Copy, Debug)]
pub struct Defaults {
    pub limit: Option<Duration>,
    pub isolation: Isolation,
    /// Whether it can notice that a client has gone while its statement waits.
    pub checks_clients: bool,
}

/// What has become of a transaction after statements that were not seen.
pub enum Checked {
    Ended,
    /// It goes on, with this limit on its statements.
    Open(Option<Duration>),
}

type Reply<'a, T> = BoxFuture<'a, sqlx::Result<T>>;

pub trait Dialect: sqlx::Database<Arguments: IntoArguments<Self>> {
    /// Whether the database runs in this process. It then answers every request, cannot limit a
    /// statement's time, and has no functions that write.
    const IS_EMBEDDED: bool = false;
    /// Whether the server can be asked about a commit whose reply was lost.
    const GIVES_RECEIPTS: bool = false;
    /// Undoes what a read-only BEGIN leaves on the connection.
    const AFTER_READ_ONLY: Option<&str> = None;

    fn connections(pool: sqlx::Pool<Self>) -> Connections<Self>;

    /// Spares every generic function a `for<'c> &'c mut Connection: Executor<'c>` bound.
    fn executor(connection: &mut Self::Connection) -> impl Executor<'_, Database = Self>;

    fn rows_affected(result: &Self::QueryResult) -> u64;

    fn defaults(_: &mut Self::Connection) -> Reply<'_, Defaults> {
        let isolation = Isolation::Serializable;
        async move { Ok(Defaults { limit: None, isolation, checks_clients: false }) }.boxed()
    }

    fn begin(mode: Mode, defaults: Defaults) -> String;

    /// Sends `begin`, for a transaction that is about to write.
    fn begin_with_receipt(_: &mut Self::Connection, _begin: String) -> Reply<'_, Option<Receipt>> {
        async { Ok(None) }.boxed()
    }

    /// The receipt of a transaction that has written.
    fn receipt(_: &mut Self::Connection) -> Reply<'_, Option<Receipt>> {
        async { Ok(None) }.boxed()
    }

    fn check(connection: &mut Self::Connection) -> Reply<'_, Checked>;

    /// Whether the transaction's statements all see one snapshot.
    fn keeps_snapshot(_: &mut Self::Connection) -> Reply<'_, bool> {
        async { Ok(true) }.boxed()
    }

    /// Makes sure that a ROLLBACK is no error.
    fn reopen_if_ended(_: &mut Self::Connection) -> BoxFuture<'_, ()> {
        async {}.boxed()
    }

    /// Whether the transaction committed. An error is worth asking again; `None` is final.
    fn committed<'a>(_: &'a Connections<Self>, _: &'a Receipt) -> Reply<'a, Option<bool>> {
        async { Ok(None) }.boxed()
    }

    /// A place in a primary's log that is past every commit so far, if it has a log to ship.
    fn log_position(_: &mut Self::Connection) -> Reply<'_, Option<i64>> {
        async { Ok(None) }.boxed()
    }

    /// How much of that log a replica has replayed, if it can tell.
    fn replayed_position(_: &mut Self::Connection) -> Reply<'_, Option<i64>> {
        async { Ok(None) }.boxed()
    }
}
