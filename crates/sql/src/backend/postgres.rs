use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{Executor, PgConnection, PgPool, Postgres, postgres::PgQueryResult};

use super::{Dialect, Mode, Receipt};
use crate::{Fault, Isolation};

impl Dialect for Postgres {
    const LIMITS_STATEMENTS: bool = true;

    fn executor(connection: &mut PgConnection) -> impl Executor<'_, Database = Self> {
        connection
    }

    fn rows_affected(result: &PgQueryResult) -> u64 {
        result.rows_affected()
    }

    fn begin(mode: Mode) -> String {
        let isolation = match mode.isolation {
            None => "",
            Some(Isolation::ReadCommitted) => " ISOLATION LEVEL READ COMMITTED",
            Some(Isolation::RepeatableRead) => " ISOLATION LEVEL REPEATABLE READ",
            Some(Isolation::Serializable) => " ISOLATION LEVEL SERIALIZABLE",
        };
        ["BEGIN", isolation, if mode.read_only { " READ ONLY" } else { "" }].concat()
    }

    fn own_limit(connection: &mut PgConnection) -> BoxFuture<'_, sqlx::Result<Option<Duration>>> {
        let sql = "SELECT setting::int8 FROM pg_settings WHERE name = 'statement_timeout'";
        Box::pin(async move {
            let millis: i64 = sqlx::query_scalar(sql).fetch_one(connection).await?;
            Ok((millis > 0).then(|| Duration::from_millis(millis.unsigned_abs())))
        })
    }

    fn before_commit(
        connection: &mut PgConnection,
    ) -> BoxFuture<'_, sqlx::Result<Option<Receipt>>> {
        let receipt = sqlx::query_as(include_str!("receipt.sql")).fetch_one(connection);
        let read = |row: sqlx::Result<(Option<String>, String)>| match row {
            Ok((id, server_run)) => Ok(id.map(|id| Receipt { id, server_run })),
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("25P02") => {
                Err(Fault::Aborted.into())
            }
            Err(error) => Err(error),
        };
        receipt.map(read).boxed()
    }

    fn committed<'a>(
        pool: &'a PgPool,
        receipt: &'a Receipt,
    ) -> BoxFuture<'a, sqlx::Result<Option<bool>>> {
        Box::pin(async move {
            let status = sqlx::query_scalar(include_str!("status.sql"));
            let status: Option<String> =
                status.bind(&receipt.id).bind(&receipt.server_run).fetch_one(pool).await?;
            match status.as_deref() {
                Some("committed") => Ok(Some(true)),
                Some("aborted") => Ok(Some(false)),
                Some(_) => Err(Fault::Uncertain.into()),
                None => Ok(None),
            }
        })
    }
}
