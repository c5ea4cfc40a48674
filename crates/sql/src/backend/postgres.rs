use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{Connection, Executor, PgConnection, Postgres, Row, postgres::PgQueryResult};
use staunch_store::Connections;

use super::{Dialect, Mode, Receipt};
use crate::{Fault, Isolation};

// No query here is a named prepared statement, which a pooler in transaction mode may not keep.
impl Dialect for Postgres {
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
            let millis: i64 = connection.fetch_one(sql).await?.try_get(0)?;
            Ok((millis > 0).then(|| Duration::from_millis(millis.unsigned_abs())))
        })
    }

    fn before_commit(
        connection: &mut PgConnection,
    ) -> BoxFuture<'_, sqlx::Result<Option<Receipt>>> {
        let receipt = connection.fetch_one(include_str!("receipt.sql"));
        let receipt = receipt.map(|row| sqlx::FromRow::from_row(&row?));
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
        connections: &'a Connections<Self>,
        receipt: &'a Receipt,
    ) -> BoxFuture<'a, sqlx::Result<Option<bool>>> {
        Box::pin(async move {
            let mut connection = connections.acquire().await?;
            // A transaction keeps an unnamed statement's two round trips on one server connection.
            let mut tx = connection.begin().await?;
            let status = sqlx::query_scalar(include_str!("status.sql")).persistent(false);
            let status: Option<String> =
                status.bind(&receipt.id).bind(&receipt.server_run).fetch_one(&mut *tx).await?;
            match status.as_deref() {
                Some("committed") => Ok(Some(true)),
                Some("aborted") => Ok(Some(false)),
                Some(_) => Err(Fault::Uncertain.into()),
                None => Ok(None),
            }
        })
    }
}
