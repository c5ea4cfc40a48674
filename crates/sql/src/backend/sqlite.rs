use sqlx::{Executor, Sqlite, SqliteConnection, sqlite::SqliteQueryResult};

use super::{Dialect, Mode};

impl Dialect for Sqlite {
    const AFTER_READ_ONLY: Option<&str> = Some("PRAGMA query_only = OFF");

    fn executor(connection: &mut SqliteConnection) -> impl Executor<'_, Database = Self> {
        connection
    }

    fn rows_affected(result: &SqliteQueryResult) -> u64 {
        result.rows_affected()
    }

    /// SQLite is always serialisable. A writer locks at once, because it can wait for the lock only
    /// while it has read nothing.
    fn begin(mode: Mode) -> String {
        if mode.read_only { "PRAGMA query_only = ON; BEGIN" } else { "BEGIN IMMEDIATE" }.into()
    }
}
