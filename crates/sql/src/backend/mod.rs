//! The little that differs from one database to another.

#[cfg(feature = "mysql")]
pub(crate) mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{Executor, IntoArguments};
use staunch_store::{Connections, HeldConnection};

use crate::{Isolation, text::Syntax};

/// A database that staunch supports: `sqlx::Postgres`, `sqlx::MySql` or `sqlx::Sqlite`, each with
/// the feature of its name.
pub trait Backend: Dialect {}

impl<DB: Dialect> Backend for DB {}

/// How a transaction is to begin.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mode {
    pub isolation: Option<Isolation>,
    pub read_only: bool,
}

impl Isolation {
    #[cfg(any(feature = "mysql", feature = "postgres"))]
    fn as_sql(self) -> &'static str {
        match self {
            Self::ReadCommitted => " ISOLATION LEVEL READ COMMITTED",
            Self::RepeatableRead => " ISOLATION LEVEL REPEATABLE READ",
            Self::Serializable => " ISOLATION LEVEL SERIALIZABLE",
        }
    }
}

/// What a server does unless it is told otherwise. It is asked once for each pool.
#[derive(Clone, Debug)]
pub struct Defaults {
    pub limit: Option<Duration>,
    pub isolation: Isolation,
    /// What each transaction must send for the server's sake.
    pub preamble: &'static str,
    /// The full name of the table in which commits leave a mark, for a server that needs and has one.
    pub marks: Option<Arc<str>>,
}

/// What has become of a transaction after statements that were not seen.
pub enum Checked {
    Ended,
    /// It ended, and what it had done before those statements was not committed.
    RolledBack,
    /// It goes on, with this limit on its statements.
    Open(Option<Duration>),
}

type Reply<'a, T> = BoxFuture<'a, sqlx::Result<T>>;

pub trait Dialect: sqlx::Database<Arguments: IntoArguments<Self>> {
    /// What names a transaction to the server after its connection has gone.
    type Receipt: Send + Sync;

    const SYNTAX: Syntax = Syntax::Standard;
    /// Whether the database runs in this process. It then answers every request, and has no
    /// functions that write.
    const IS_EMBEDDED: bool = false;
    /// Whether the server gives a receipt to each transaction that has written.
    const GIVES_RECEIPTS: bool = false;
    /// Whether the server can limit the time of one transaction's statements.
    const LIMITS_STATEMENTS: bool = false;
    /// How long a rollback may take before its connection is abandoned instead.
    const CLEAN_UP: Duration = Duration::from_secs(2);
    /// Undoes what a read-only BEGIN leaves on the connection.
    const AFTER_READ_ONLY: Option<&str> = None;
    /// Undoes what [`guard`](Self::guard) leaves on the connection. Only a server on which a
    /// statement can end the transaction, and say nothing, needs guards.
    const AFTER_GUARD: Option<&str> = None;
    const ROLLBACK: &str = "ROLLBACK";
    /// A statement that does nothing.
    const NOTHING: &str = "SELECT";

    fn connections(pool: sqlx::Pool<Self>) -> Connections<Self>;

    /// Spares every generic function a `for<'c> &'c mut Connection: Executor<'c>` bound.
    fn executor(connection: &mut Self::Connection) -> impl Executor<'_, Database = Self>;

    fn rows_affected(result: &Self::QueryResult) -> u64;

    fn defaults(_: &mut Self::Connection, _is_replica: bool) -> Reply<'_, Defaults> {
        let isolation = Isolation::Serializable;
        async move { Ok(Defaults { limit: None, isolation, preamble: "", marks: None }) }.boxed()
    }

    fn begin(mode: Mode, defaults: &Defaults) -> String;

    /// Whether to begin with [`begin_by_hand`](Self::begin_by_hand), because sqlx's own BEGIN
    /// gives no rows.
    fn begins_by_hand(_is_about_to_write: bool) -> bool {
        false
    }

    fn begin_by_hand(
        _: &mut HeldConnection<Self>,
        _begin: String,
    ) -> Reply<'_, Option<Self::Receipt>> {
        async { Ok(None) }.boxed()
    }

    /// The receipt of a transaction that has written.
    fn receipt(_: &mut Self::Connection) -> Reply<'_, Option<Self::Receipt>> {
        async { Ok(None) }.boxed()
    }

    /// What to send in place of a plain COMMIT, with its receipt if it leaves one of the `marks`.
    fn commit(_marks: Option<Arc<str>>) -> Option<(String, Option<Self::Receipt>)> {
        None
    }

    /// What an error from that means.
    fn commit_failed(error: sqlx::Error) -> sqlx::Error {
        error
    }

    /// Deletes old marks, for as long as it is polled.
    fn purge_marks(_: Connections<Self>, _marks: Arc<str>) -> BoxFuture<'static, ()> {
        async {}.boxed()
    }

    /// What must come before statements that are not seen, for [`check`](Self::check) to work.
    fn guard(_marks: Option<&str>) -> Option<String> {
        None
    }

    fn check(connection: &mut Self::Connection, marks: Option<Arc<str>>) -> Reply<'_, Checked>;

    /// Fails unless the connection's replies still belong to its requests.
    fn confirm_in_step(_: &mut Self::Connection) -> Reply<'_, ()> {
        async { Ok(()) }.boxed()
    }

    /// Whether the transaction's statements all see one snapshot.
    fn keeps_snapshot(_: &mut Self::Connection) -> Reply<'_, bool> {
        async { Ok(true) }.boxed()
    }

    /// Makes sure that a ROLLBACK is no error.
    fn reopen_if_ended(_: &mut Self::Connection) -> BoxFuture<'_, ()> {
        async {}.boxed()
    }

    /// Whether the transaction committed. An error is worth asking again; `None` is final.
    fn committed<'a>(_: &'a Connections<Self>, _: &'a Self::Receipt) -> Reply<'a, Option<bool>> {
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
