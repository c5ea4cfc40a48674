//! Sending statements in a way that a pooler such as PgBouncer can follow.

use sqlx::{ConnectOptions, Connection, Executor, PgConnection, PgPool, Row, postgres::PgRow};

use super::Query;
use crate::sqlstate::has_code;

/// If this client's socket fell silent, the pooler would keep a server connection for it for good.
const BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'";
const DUPLICATE_STATEMENT: &str = "42P05";

/// How statements are prepared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Statements {
    /// Once for each connection, under a name.
    Named,
    /// Each time, inside a transaction. A pooler that does not track names would otherwise run a
    /// statement on a server connection that lacks it, or has another of the same name.
    Unnamed,
}

impl Statements {
    /// Finds out what works, on two connections of its own.
    pub(super) async fn of(pool: &PgPool) -> sqlx::Result<Self> {
        let options = pool.connect_options();
        // A connection that is fresh has prepared nothing, and so names its first statement.
        let Ok((mut one, mut other)) = tokio::try_join!(options.connect(), options.connect())
        else {
            // The role may be allowed no more connections than the pool has.
            return Ok(Self::Named);
        };
        let is_safe = !are_pooled(&mut one, &mut other).await? || tracks_names(&mut one).await?;
        let _ = tokio::join!(one.close(), other.close());
        Ok(if is_safe { Self::Named } else { Self::Unnamed })
    }

    /// Runs one statement, by itself or in the transaction that `connection` is in.
    ///
    /// # Errors
    /// The server's.
    pub async fn fetch(
        self,
        connection: &mut PgConnection,
        query: Query<'_>,
    ) -> sqlx::Result<Vec<PgRow>> {
        let query = query.persistent(self == Self::Named);
        if self == Self::Named || connection.is_in_transaction() {
            return query.fetch_all(connection).await;
        }
        Box::pin(async {
            let mut tx = connection.begin_with(BEGIN).await?;
            let rows = query.fetch_all(&mut *tx).await?;
            tx.commit().await.map(|()| rows)
        })
        .await
    }
}

/// Without a pooler, each connection has one server process to itself.
async fn are_pooled(one: &mut PgConnection, other: &mut PgConnection) -> sqlx::Result<bool> {
    let mut seen = Vec::new();
    for _ in 0..8 {
        let (first, second) = (process(one).await?, process(other).await?);
        if first == second || seen.iter().any(|pair| *pair != (first, second)) {
            return Ok(true);
        }
        seen.push((first, second));
    }
    Ok(false)
}

async fn process(connection: &mut PgConnection) -> sqlx::Result<i32> {
    connection.fetch_one("SELECT pg_backend_pid()").await?.try_get(0)
}

/// A pooler that tracks statements gives them names of its own.
async fn tracks_names(connection: &mut PgConnection) -> sqlx::Result<bool> {
    const OWN_NAME: &str = "SELECT name FROM pg_prepared_statements WHERE statement LIKE $1";
    let mut tx = connection.begin().await?;
    let names = sqlx::query_scalar(OWN_NAME).bind("SELECT name FROM pg_prepared_statements%");
    let names: Vec<String> = match names.fetch_all(&mut *tx).await {
        Err(error) if has_code(&error, DUPLICATE_STATEMENT) => return Ok(false),
        names => names?,
    };
    // Left behind, it would clash with another client's statement of the same name.
    tx.clear_cached_statements().await?;
    tx.commit().await?;
    Ok(names.iter().any(|name| !name.starts_with("sqlx")))
}
