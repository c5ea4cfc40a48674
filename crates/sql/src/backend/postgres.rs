use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, TryFutureExt};
use sqlx::{
    AssertSqlSafe, Connection, Executor, FromRow, PgConnection, Postgres, Row,
    postgres::{PgQueryResult, PgRow},
};
use staunch_store::{Connections, HeldConnection, sqlstate::has_code};

use super::{Checked, Defaults, Dialect, Mode, Reply};
use crate::{Fault, Isolation};

const IN_FAILED_TRANSACTION: &str = "25P02";
const UNKNOWN_SETTING: &str = "42704";
/// Makes the server stop a statement whose client has gone. It needs version 14, and not Windows.
const CHECK_CLIENT: &str = "SET LOCAL client_connection_check_interval = '1s'";
/// What follows the transaction's ID in a receipt.
const REST_OF_RECEIPT: &str =
    "extract(epoch FROM pg_postmaster_start_time())::text, extract(epoch FROM now())::text";

pub struct Receipt {
    id: String,
    /// When the server started, which tells it from another that has the same address.
    server_start: String,
    /// When the transaction began. After a crash, the server may give the ID out again.
    began: String,
}

// No query here is a named prepared statement, which a pooler in transaction mode may not keep.
impl Dialect for Postgres {
    type Receipt = Receipt;

    const GIVES_RECEIPTS: bool = true;
    const LIMITS_STATEMENTS: bool = true;

    fn connections(pool: sqlx::PgPool) -> Connections<Self> {
        Connections::new(pool)
    }

    fn executor(connection: &mut PgConnection) -> impl Executor<'_, Database = Self> {
        connection
    }

    fn rows_affected(result: &PgQueryResult) -> u64 {
        result.rows_affected()
    }

    fn begin(mode: Mode, Defaults { preamble, .. }: &Defaults) -> String {
        let isolation = mode.isolation.map_or("", Isolation::as_sql);
        let access = if mode.read_only { " READ ONLY" } else { "" };
        // The setting lasts as long as the transaction does, which `check` relies on.
        format!("BEGIN{isolation}{access}; SET LOCAL staunch.open = on; {preamble}")
    }

    fn defaults(connection: &mut PgConnection, _: bool) -> Reply<'_, Defaults> {
        let sql =
            "SELECT current_setting('statement_timeout'), current_setting('transaction_isolation')";
        Box::pin(async move {
            let row = connection.fetch_one(sql).await?;
            let isolation = match row.try_get(1)? {
                "serializable" => Isolation::Serializable,
                "repeatable read" => Isolation::RepeatableRead,
                _ => Isolation::ReadCommitted,
            };
            // Two statements make a transaction, outside which SET LOCAL draws a warning.
            let preamble =
                match connection.execute(AssertSqlSafe(format!("{CHECK_CLIENT}; SELECT"))).await {
                    Err(sqlx::Error::Database(_)) => "",
                    other => other.map(|_| CHECK_CLIENT)?,
                };
            Ok(Defaults { limit: limit(row.try_get(0)?), isolation, preamble, marks: None })
        })
    }

    /// A write gets an ID anyway, so asking for it now saves a round trip at the commit.
    fn begins_by_hand(is_about_to_write: bool) -> bool {
        is_about_to_write
    }

    fn begin_by_hand(
        connection: &mut HeldConnection<Self>,
        begin: String,
    ) -> Reply<'_, Option<Receipt>> {
        // On a standby it is for the user's statement to be refused.
        let id = "CASE WHEN NOT pg_is_in_recovery() THEN pg_current_xact_id()::text END";
        let sql = format!("{begin}; SELECT {id}, {REST_OF_RECEIPT}");
        connection.fetch_one(AssertSqlSafe(sql)).map(receipt).boxed()
    }

    fn receipt(connection: &mut PgConnection) -> Reply<'_, Option<Receipt>> {
        let sql = format!("SELECT pg_current_xact_id_if_assigned()::text, {REST_OF_RECEIPT}");
        connection.fetch_one(AssertSqlSafe(sql)).map(receipt).boxed()
    }

    /// SHOW, unlike SELECT, takes no snapshot.
    fn check(connection: &mut PgConnection, _: Option<Arc<str>>) -> Reply<'_, Checked> {
        let checked = |rows: sqlx::Result<Vec<PgRow>>| match rows.as_deref() {
            Ok([open, timeout]) if open.try_get::<&str, _>(0)? == "on" => {
                Ok(Checked::Open(limit(timeout.try_get(0)?)))
            }
            Err(error) if has_code(error, IN_FAILED_TRANSACTION) => Err(Fault::Aborted.into()),
            Err(error) if has_code(error, UNKNOWN_SETTING) => Ok(Checked::Ended),
            _ => rows.map(|_| Checked::Ended),
        };
        connection.fetch_all("SHOW staunch.open; SHOW statement_timeout").map(checked).boxed()
    }

    fn keeps_snapshot(connection: &mut PgConnection) -> Reply<'_, bool> {
        let level = connection.fetch_one("SHOW transaction_isolation");
        level.map(|row| Ok(!row?.try_get::<&str, _>(0)?.ends_with("committed"))).boxed()
    }

    fn log_position(connection: &mut PgConnection) -> Reply<'_, Option<i64>> {
        position(connection, include_str!("log_position.sql"))
    }

    fn replayed_position(connection: &mut PgConnection) -> Reply<'_, Option<i64>> {
        let sql =
            "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() - '0/0' END::int8";
        position(connection, sql)
    }

    fn committed<'a>(
        connections: &'a Connections<Self>,
        receipt: &'a Receipt,
    ) -> Reply<'a, Option<bool>> {
        Box::pin(async move {
            let mut connection = connections.acquire().await?;
            // A transaction keeps an unnamed statement's two round trips on one server connection.
            let mut tx = connection.begin().await?;
            let status = sqlx::query_scalar(include_str!("status.sql")).persistent(false);
            let status: Option<String> = status
                .bind(&receipt.id)
                .bind(&receipt.server_start)
                .bind(&receipt.began)
                .fetch_one(&mut *tx)
                .await?;
            match status.as_deref() {
                Some("committed") => Ok(Some(true)),
                Some("aborted") => Ok(Some(false)),
                Some(_) => Err(Fault::Uncertain.into()),
                None => Ok(None),
            }
        })
    }
}

fn receipt(row: sqlx::Result<PgRow>) -> sqlx::Result<Option<Receipt>> {
    let (id, server_start, began): (Option<String>, _, _) = FromRow::from_row(&row?)?;
    Ok(id.map(|id| Receipt { id, server_start, began }))
}

/// It is `None` on a server that has no such function.
fn position<'a>(connection: &'a mut PgConnection, sql: &'static str) -> Reply<'a, Option<i64>> {
    let position = connection.fetch_one(sql).and_then(async |row| row.try_get(0));
    position.map(|it| if let Err(sqlx::Error::Database(_)) = it { Ok(None) } else { it }).boxed()
}

/// Reads a time as the server shows it, such as `200ms`. Zero has no unit, and is no limit.
fn limit(shown: &str) -> Option<Duration> {
    let (count, unit) = shown.split_at(shown.find(char::is_alphabetic)?);
    let units = [("ms", 1), ("s", 1000), ("min", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
    let (_, millis) = units.into_iter().find(|(name, _)| *name == unit)?;
    Some(Duration::from_millis(count.parse::<u64>().ok()? * millis))
}
