//! The versions of staunch's tables.

use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool};

/// A table's comment is this and its version. One with no such comment is at version 1.
const VERSION_PREFIX: &str = "staunch schema ";

/// One of staunch's tables, and how to bring it up to date.
#[derive(Debug)]
pub struct Schema<'a> {
    /// The table's name, which needs no quotes.
    pub table: &'static str,
    /// The key of the advisory lock that lets one process at a time migrate it.
    pub lock: [u8; 8],
    /// The SQL that makes each version from the one before, starting with version 1. Each must be
    /// safe to run again, and must leave a table that the release before can still use.
    pub versions: &'a [&'static str],
}

impl Schema<'_> {
    /// Creates or upgrades the table. If it is up to date, or newer, the role needs no right to
    /// change it.
    ///
    /// # Errors
    /// The server's. The table is then as it was.
    pub async fn migrate(&self, pool: &PgPool) -> sqlx::Result<()> {
        let latest = self.versions.len();
        // A stricter isolation would not see what the last holder of the lock has done.
        let mut tx = pool.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
        let mut version = self.version(&mut tx).await?;
        if version < latest {
            let lock = sqlx::query("SELECT pg_advisory_xact_lock($1)").persistent(false);
            lock.bind(i64::from_be_bytes(self.lock)).execute(&mut *tx).await?;
            version = self.version(&mut tx).await?;
        }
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
        // Unlike `to_regclass`, a read of the catalog sees a table that was made during the wait.
        let sql = "SELECT obj_description(oid, 'pg_class') FROM pg_class \
                   WHERE relname = $1 AND pg_table_is_visible(oid)";
        let query = sqlx::query_scalar(sql).persistent(false).bind(self.table);
        let Some(comment): Option<Option<String>> = query.fetch_optional(connection).await? else {
            return Ok(0);
        };
        let stated = comment.and_then(|it| it.strip_prefix(VERSION_PREFIX)?.parse().ok());
        Ok(stated.unwrap_or(1))
    }
}
