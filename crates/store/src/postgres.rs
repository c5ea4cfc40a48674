//! What the stores on Postgres share: their tables' versions, and leaving a former primary.

use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool, Postgres};

use crate::{Connections, HeldConnection, sqlstate};

/// A table's comment is this and its version. One with no such comment is at version 1.
const VERSION_PREFIX: &str = "staunch schema ";

/// One of staunch's tables, and how to bring it up to date.
#[derive(Debug)]
pub struct Schema {
    /// The table's name, as SQL.
    pub table: &'static str,
    /// The key of the advisory lock that lets one process at a time migrate it.
    pub lock: [u8; 8],
    /// The SQL that makes each version from the one before, starting with version 1. Each must be
    /// safe to run again, and must leave a table that the release before can still use.
    pub versions: &'static [&'static str],
}

impl Schema {
    /// Creates or upgrades the table. If it is up to date, or newer, the role needs no right to
    /// change it.
    ///
    /// # Errors
    /// The server's. The table is then as it was.
    pub async fn migrate(&self, pool: &PgPool) -> sqlx::Result<()> {
        let latest = self.versions.len();
        if self.version(&mut *pool.acquire().await?).await? >= latest {
            return Ok(());
        }
        // A stricter isolation would not see what the last holder of the lock has done.
        let mut tx = pool.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
        let lock = sqlx::query("SELECT pg_advisory_xact_lock($1)");
        lock.bind(i64::from_be_bytes(self.lock)).execute(&mut *tx).await?;
        let version = self.version(&mut tx).await?;
        if version < latest {
            for step in &self.versions[version..] {
                tx.execute(*step).await?;
            }
            let comment = format!("COMMENT ON TABLE {} IS '{VERSION_PREFIX}{latest}'", self.table);
            tx.execute(AssertSqlSafe(comment)).await?;
        }
        tx.commit().await
    }

    /// It is 0 if there is no table.
    async fn version(&self, connection: &mut PgConnection) -> sqlx::Result<usize> {
        let sql = "SELECT t IS NOT NULL, obj_description(t, 'pg_class') FROM to_regclass($1) AS t";
        let (exists, comment): (bool, Option<String>) =
            sqlx::query_as(sql).bind(self.table).fetch_one(connection).await?;
        let stated = comment.and_then(|it| it.strip_prefix(VERSION_PREFIX)?.parse().ok());
        Ok(stated.unwrap_or(exists.into()))
    }
}

impl HeldConnection<Postgres> {
    /// If `error` refuses a write as a standby does, [leaves the server](Self::leave_server) and
    /// returns true. The statement then did nothing.
    pub fn leave_if_read_only(&mut self, error: &sqlx::Error) -> bool {
        let is_read_only = sqlstate::is_read_only(error);
        if is_read_only {
            self.leave_server();
        }
        is_read_only
    }
}

impl Connections<Postgres> {
    /// Runs `statement` on a connection, which it leaves if that leads to a former primary.
    ///
    /// # Errors
    /// The pool's or the statement's.
    pub async fn run<T>(
        &self,
        statement: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> sqlx::Result<T> {
        let mut connection = self.acquire().await?;
        let outcome = statement(&mut connection).await;
        outcome.inspect_err(|error| _ = connection.leave_if_read_only(error))
    }
}
