//! MySQL and MariaDB.
//!
//! A transaction there can end without a word: a deadlock rolls it back, and DDL commits it. Either
//! takes its savepoints with it, so releasing one proves that it is still open.
//!
//! The server cannot be asked about a commit. So a transaction that has written inserts a mark just
//! before COMMIT. Whoever asks inserts the same ID, which waits for the transaction, and stops one
//! that has yet to arrive.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{AssertSqlSafe, Executor, MySql, MySqlConnection, Row, mysql::MySqlQueryResult};
use staunch_store::{
    Connections, HeldConnection, MySqlSession,
    lease::Owner,
    sqlstate::{MYSQL_COMMIT as COMMIT, MYSQL_ROLLBACK as ROLLBACK, mysql_number},
};
use tokio::time::{Instant, sleep, timeout};

use super::{Checked, Defaults, Dialect, Mode, Reply};
use crate::{Fault, Isolation, text::Syntax};

/// The SQL that creates the table `staunch_commits` on MySQL and MariaDB, for your own migration tool.
pub const MIGRATION: &str = include_str!("marks.sql");

const NO_SUCH_TABLE: u16 = 1146;
const NO_SUCH_SAVEPOINT: u16 = 1305;
const MARKS_KEPT_FOR: Duration = Duration::from_secs(15 * 60);
const PURGE_EVERY: Duration = Duration::from_secs(10);
const PURGE_BATCH: u64 = 5000;

pub struct Mark {
    table: Arc<str>,
    id: String,
    made: Instant,
}

/// The start of the IDs that were made `ago`, in hex.
fn id_prefix(ago: Duration) -> String {
    format!("{:010x}", UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(ago).as_secs())
}

fn new_id() -> String {
    format!("x'{}{:.22}'", id_prefix(Duration::ZERO), Owner::random().to_string())
}

fn insert(table: &str, id: &str, committed: bool) -> String {
    format!("INSERT INTO {table} VALUES ({id}, {committed}, utc_timestamp())")
}

/// Reads to the end, so that an error in a later statement is not left for the next request.
async fn number(connection: &mut MySqlConnection, sql: String) -> sqlx::Result<i64> {
    let rows = connection.fetch_all(AssertSqlSafe(sql)).await?;
    rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get_unchecked(0)
}

/// Creates the table of marks if need be, and gives its name if this user can write it.
async fn find_marks(
    connection: &mut MySqlConnection,
    may_create: bool,
) -> sqlx::Result<Option<Arc<str>>> {
    let database: Option<String> =
        connection.fetch_one("SELECT database()").await?.try_get_unchecked(0)?;
    let Some(database) = database else { return Ok(None) };
    // In full, because a transaction may USE another database.
    let table = format!("`{}`.staunch_commits", database.replace('`', "``"));
    let probe = format!("INSERT INTO {table} SELECT * FROM {table} WHERE false; {ROLLBACK}");
    let mut result = connection.execute(AssertSqlSafe(&*probe)).await;
    if may_create && result.as_ref().err().and_then(mysql_number) == Some(NO_SUCH_TABLE) {
        result = connection.execute(AssertSqlSafe(format!("{MIGRATION} {probe}"))).await;
    }
    match result {
        Err(error) if crate::failure(&error).class != staunch_core::Class::Permanent => Err(error),
        // A server that is read-only now may be the primary later.
        Err(error) if !staunch_store::sqlstate::is_read_only(&error) => Ok(None),
        Err(_) => {
            let look = format!("SELECT 1 FROM {table} LIMIT 0; {ROLLBACK}");
            Ok(connection.execute(AssertSqlSafe(look)).await.is_ok().then(|| table.into()))
        }
        Ok(_) => Ok(Some(table.into())),
    }
}

impl Dialect for MySql {
    type Receipt = Mark;

    const SYNTAX: Syntax = Syntax::MySql;
    // Nothing else stops a statement whose caller has left.
    const CLEAN_UP: Duration = Duration::from_millis(500);
    const AFTER_GUARD: Option<&str> = Some(
        "ROLLBACK AND NO CHAIN NO RELEASE; UNLOCK TABLES; SET autocommit = @staunch_autocommit; \
         SET @staunch_autocommit = NULL",
    );
    const ROLLBACK: &str = ROLLBACK;
    const NOTHING: &str = "DO 0";

    fn connections(pool: sqlx::MySqlPool) -> Connections<Self> {
        Connections::to_mysql(pool)
    }

    fn executor(connection: &mut MySqlConnection) -> impl Executor<'_, Database = Self> {
        connection
    }

    fn rows_affected(result: &MySqlQueryResult) -> u64 {
        result.rows_affected()
    }

    fn defaults(connection: &mut MySqlConnection, is_replica: bool) -> Reply<'_, Defaults> {
        // MariaDB before 11.1 has only the second name, and MySQL only the first.
        let isolation =
            "SHOW VARIABLES WHERE variable_name IN ('transaction_isolation', 'tx_isolation')";
        Box::pin(async move {
            let (isolation, preamble) = match connection
                .fetch_one(isolation)
                .await?
                .try_get_unchecked(1)?
            {
                "SERIALIZABLE" => (Isolation::Serializable, ""),
                "REPEATABLE-READ" => (Isolation::RepeatableRead, ""),
                "READ-COMMITTED" => (Isolation::ReadCommitted, ""),
                // A cache must never be given what was not committed.
                _ => (Isolation::ReadCommitted, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"),
            };
            let is_read_only: bool =
                connection.fetch_one(MySqlSession::QUERY).await?.try_get_unchecked(3)?;
            let marks =
                if is_replica { None } else { find_marks(connection, !is_read_only).await? };
            Ok(Defaults { limit: None, isolation, preamble, marks })
        })
    }

    fn begin(mode: Mode, defaults: &Defaults) -> String {
        let isolation = mode.isolation.map(|level| format!("SET TRANSACTION{};", level.as_sql()));
        let isolation = isolation.as_deref().unwrap_or(defaults.preamble);
        let access = if mode.read_only { " READ ONLY" } else { "" };
        format!(
            "{isolation}START TRANSACTION{access}; SAVEPOINT staunch_open; {}",
            MySqlSession::QUERY
        )
    }

    fn begins_by_hand(_: bool) -> bool {
        true
    }

    fn begin_by_hand(
        connection: &mut HeldConnection<Self>,
        begin: String,
    ) -> Reply<'_, Option<Mark>> {
        Box::pin(async move {
            let rows = connection.fetch_all(AssertSqlSafe(begin)).await?;
            connection
                .note_session(MySqlSession::read(rows.first().ok_or(sqlx::Error::RowNotFound)?)?);
            Ok(None)
        })
    }

    fn commit(marks: Option<Arc<str>>) -> Option<(String, Option<Mark>)> {
        let mark = marks.map(|table| Mark { table, id: new_id(), made: Instant::now() });
        let insert =
            mark.as_ref().map(|it| insert(&it.table, &it.id, true) + ";").unwrap_or_default();
        // The server runs nothing after a statement that fails.
        Some((format!("RELEASE SAVEPOINT staunch_open; {insert} {COMMIT}"), mark))
    }

    fn commit_failed(error: sqlx::Error) -> sqlx::Error {
        if mysql_number(&error) == Some(NO_SUCH_SAVEPOINT) { Fault::Ended.into() } else { error }
    }

    fn committed<'a>(
        connections: &'a Connections<Self>,
        mark: &'a Mark,
    ) -> Reply<'a, Option<bool>> {
        Box::pin(async move {
            let Mark { table, id, made } = mark;
            let sql = format!(
                "{} ON DUPLICATE KEY UPDATE id = id; {COMMIT}; \
                 SELECT committed FROM {table} WHERE id = {id}; {COMMIT}",
                insert(table, id, false)
            );
            let mut connection = connections.acquire().await?;
            let answer = number(&mut connection, sql).await;
            if answer.as_ref().is_err_and(staunch_store::sqlstate::is_read_only) {
                connection.leave_server();
            }
            Ok(Some(answer? != 0).filter(|_| made.elapsed() < MARKS_KEPT_FOR / 2))
        })
    }

    fn purge_marks(connections: Connections<Self>, table: Arc<str>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            while !connections.pool().is_closed() {
                // The server's clock decides. This process's only says where to stop looking.
                let sql = format!(
                    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; DELETE FROM {table} \
                     WHERE id < x'{}' AND made < utc_timestamp() - INTERVAL {} SECOND \
                     LIMIT {PURGE_BATCH}; {COMMIT}",
                    id_prefix(MARKS_KEPT_FOR),
                    MARKS_KEPT_FOR.as_secs()
                );
                let batch =
                    async { connections.acquire().await?.execute(AssertSqlSafe(sql)).await };
                if !matches!(timeout(PURGE_EVERY, batch).await, Ok(Ok(it)) if it.rows_affected() == PURGE_BATCH)
                {
                    sleep(PURGE_EVERY).await;
                }
            }
        })
    }

    /// With `autocommit` off, what follows a deadlock does not commit by itself. The mark shows
    /// afterwards whether the transaction ended in a commit.
    fn guard(marks: Option<&str>) -> Option<String> {
        let mark =
            marks.map(|table| insert(table, "@staunch_guard", true)).unwrap_or("DO 0".into());
        Some(format!(
            "SET @staunch_autocommit = if(coalesce(@staunch_autocommit, @@autocommit + 0), 1, 0); \
             SET autocommit = 0, @staunch_guard = {}; {mark}; SAVEPOINT staunch_guard",
            new_id()
        ))
    }

    fn check(connection: &mut MySqlConnection, marks: Option<Arc<str>>) -> Reply<'_, Checked> {
        Box::pin(async move {
            match (
                number(connection, "RELEASE SAVEPOINT staunch_guard; SELECT 1".into()).await,
                marks,
            ) {
                (Ok(_), _) => Ok(Checked::Open(None)),
                (Err(error), _) if mysql_number(&error) != Some(NO_SUCH_SAVEPOINT) => Err(error),
                (Err(_), None) => Ok(Checked::Ended),
                (Err(_), Some(table)) => {
                    let sql = format!("SELECT count(*) FROM {table} WHERE id = @staunch_guard");
                    let is_absent = number(connection, sql).await.is_ok_and(|count| count == 0);
                    Ok(if is_absent { Checked::RolledBack } else { Checked::Ended })
                }
            }
        })
    }

    /// If a statement is dropped while sqlx prepares it, each later request can get the reply to
    /// the one before.
    fn confirm_in_step(connection: &mut MySqlConnection) -> Reply<'_, ()> {
        number(connection, "SELECT 1".into()).map(|answer| answer.map(drop)).boxed()
    }

    /// A replica's place is not asked for, so a cache's loader reads the primary.
    fn log_position(_: &mut MySqlConnection) -> Reply<'_, Option<i64>> {
        async { Ok(Some(0)) }.boxed()
    }
}
