use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{Executor, Sqlite, SqliteConnection, sqlite::SqliteQueryResult};
use staunch_store::Connections;

use super::{Checked, Defaults, Dialect, Mode, Reply};

impl Dialect for Sqlite {
    type Receipt = Infallible;

    const IS_EMBEDDED: bool = true;
    const CLEAN_UP: Duration = Duration::MAX;
    const AFTER_READ_ONLY: Option<&str> = Some("PRAGMA query_only = OFF");

    fn connections(pool: sqlx::SqlitePool) -> Connections<Self> {
        Connections::embedded(pool)
    }

    fn executor(connection: &mut SqliteConnection) -> impl Executor<'_, Database = Self> {
        connection
    }

    fn rows_affected(result: &SqliteQueryResult) -> u64 {
        result.rows_affected()
    }

    /// SQLite is always serialisable. A writer locks at once, because it can wait for the lock only
    /// while it has read nothing.
    fn begin(mode: Mode, _: &Defaults) -> String {
        if mode.read_only { "PRAGMA query_only = ON; BEGIN" } else { "BEGIN IMMEDIATE" }.into()
    }

    /// Some errors roll the whole transaction back, and each later statement would then commit by
    /// itself. BEGIN is refused inside a transaction, and otherwise leaves one to roll back.
    fn check(connection: &mut SqliteConnection, _: Option<Arc<str>>) -> Reply<'_, Checked> {
        let checked =
            |begun: sqlx::Result<_>| Ok(begun.map_or(Checked::Open(None), |_| Checked::Ended));
        connection.execute("BEGIN").map(checked).boxed()
    }

    /// Otherwise the connection would be closed, and a database in memory lost with it.
    fn reopen_if_ended(connection: &mut SqliteConnection) -> BoxFuture<'_, ()> {
        Self::check(connection, None).map(drop).boxed()
    }
}
