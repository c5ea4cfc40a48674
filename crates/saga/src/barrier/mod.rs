//! For a service that takes part in sagas: makes a repeated step, an undo with no step, and a step
//! after its undo harmless. It works on Postgres, MySQL, MariaDB and SQLite.

mod mysql;

use std::time::Duration;

use futures_util::FutureExt;
use sqlx::{AssertSqlSafe, Database, Encode, Executor, FromRow, IntoArguments, Pool, Type};

use crate::StepKey;

/// The SQL that creates the barrier's table in the participant's own Postgres or SQLite.
pub const MIGRATION: &str = include_str!("migration.sql");
/// The same for MySQL and MariaDB.
pub const MYSQL_MIGRATION: &str = include_str!("migration_mysql.sql");

/// What a participant must do with an action or an undo. Commit the transaction in every case,
/// unless the work itself fails or is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "do the work only on `Proceed`"]
pub enum Passage {
    /// Do the work, in this transaction.
    Proceed,
    /// It has arrived before. Answer as you did then.
    Repeat,
    /// This undo's action never took effect, and now never will. Answer with success.
    NothingToUndo,
    /// This action has been undone or called off. Refuse it.
    TooLate,
}

/// Records that `key` has arrived, and says what to do.
///
/// `transaction` must be the one that does the work, so that both commit or neither does.
pub fn enter<'c, DB: Database>(
    transaction: impl Executor<'c, Database = DB> + 'c,
    key: StepKey,
) -> impl Future<Output = sqlx::Result<Passage>> + Send + 'c
where
    DB::Arguments: IntoArguments<DB>,
    String: Encode<'c, DB> + Type<DB>,
    i64: Encode<'c, DB> + Type<DB>,
    (i64, i64): for<'r> FromRow<'r, DB::Row>,
{
    let (step, undo) = (key.action().to_string(), key.is_undo());
    let (actions, undos) = (i64::from(!undo), i64::from(undo));
    let rows = if DB::NAME == mysql::NAME {
        transaction.fetch_all(AssertSqlSafe(mysql::enter(&step, actions, undos)))
    } else {
        transaction
            .fetch_all(sqlx::query(include_str!("enter.sql")).bind(step).bind(actions).bind(undos))
    };
    rows.map(move |rows| {
        let (actions, undos) =
            <(i64, i64)>::from_row(rows?.first().ok_or(sqlx::Error::RowNotFound)?)?;
        Ok(match (undo, actions, undos) {
            (false, _, 1..) => Passage::TooLate,
            (false, 2.., _) | (true, _, 2..) => Passage::Repeat,
            (true, 0, _) => Passage::NothingToUndo,
            _ => Passage::Proceed,
        })
    })
}

/// Deletes the rows of steps that were first seen over `age` ago, and says how many there were.
///
/// `age` must be longer than any saga can run or stay parked. A later undo would find nothing to undo.
pub async fn purge<DB: Database>(pool: &Pool<DB>, age: Duration) -> sqlx::Result<u64>
where
    for<'c> &'c Pool<DB>: Executor<'c, Database = DB>,
    DB::Arguments: IntoArguments<DB>,
    for<'q> String: Encode<'q, DB> + Type<DB>,
    (String,): for<'r> FromRow<'r, DB::Row>,
{
    const MILLENNIUM: u64 = 1000 * 365 * 86_400;
    let sql = match DB::NAME {
        "SQLite" => include_str!("purge_sqlite.sql"),
        _ => include_str!("purge_postgres.sql"),
    };
    let seconds = age.as_secs().min(MILLENNIUM);
    let (mut after, mut count) = (String::new(), 0);
    loop {
        let steps: Vec<String> = if DB::NAME == mysql::NAME {
            let rows = pool.fetch_all(AssertSqlSafe(mysql::find_old(&after, seconds))).await?;
            rows.iter().map(|row| Ok(<(String,)>::from_row(row)?.0)).collect::<sqlx::Result<_>>()?
        } else {
            let shift = format!("-{seconds} seconds");
            sqlx::query_scalar(sql).bind(after).bind(shift).fetch_all(pool).await?
        };
        if DB::NAME == mysql::NAME && !steps.is_empty() {
            pool.execute(AssertSqlSafe(mysql::delete(&steps))).await?;
        }
        count += steps.len() as u64;
        let Some(last) = steps.into_iter().max() else { return Ok(count) };
        after = last;
    }
}
