//! What the stores on Postgres share.

mod schema;
mod shared;
mod statements;
mod transaction;

use std::time::Duration;

pub use schema::Schema;
pub use shared::{Batcher, SharedStatement};
use sqlx::{
    PgPool, Postgres,
    postgres::{PgArguments, PgRow},
};
pub use statements::Statements;
pub use transaction::OwnTransaction;

use crate::{AnyTransaction, Connections, HeldConnection, StoreError};

/// A statement with its arguments.
pub type Query<'a> = sqlx::query::Query<'a, Postgres, PgArguments>;

const RESERVE: u32 = 2;
/// How long an urgent step waits for the pool before it asks the reserve too.
const RESERVE_AFTER: Duration = Duration::from_millis(100);

/// One field of each item, as an array for `unnest`.
pub fn column<'a, S, T>(items: &'a [S], field: impl Fn(&'a S) -> T) -> Vec<T> {
    items.iter().map(field).collect()
}

/// The way to one of staunch's tables. Clones share the pool and its queue.
#[derive(Clone, Debug)]
pub struct Table {
    connections: Connections<Postgres>,
    reserve: Connections<Postgres>,
    is_urgent: bool,
    statements: Statements,
}

impl Table {
    /// Brings the table up to date, and learns how statements must be sent.
    ///
    /// # Errors
    /// The pool's or the server's.
    pub async fn open(pool: PgPool, schema: &Schema<'_>) -> sqlx::Result<Self> {
        schema.migrate(&pool).await?;
        let statements = Statements::of(&pool).await?;
        let reserve = pool.options().clone().min_connections(0).max_connections(RESERVE);
        let reserve = reserve.idle_timeout(Duration::from_secs(10));
        let reserve =
            Connections::new(reserve.connect_lazy_with((*pool.connect_options()).clone()));
        Ok(Self { connections: Connections::new(pool), reserve, is_urgent: false, statements })
    }

    /// The way for renewals and results. The work that they are about may be filling the pool, so
    /// they can open two connections beyond it.
    #[must_use]
    pub fn urgent(&self) -> Self {
        Self { is_urgent: true, ..self.clone() }
    }

    /// Runs one statement in the user's own transaction.
    ///
    /// # Errors
    /// The server's.
    pub async fn fetch_in(
        &self,
        transaction: &mut dyn AnyTransaction<Database = Postgres>,
        query: Query<'_>,
    ) -> sqlx::Result<Vec<PgRow>> {
        transaction.rows(query.persistent(self.statements == Statements::Named)).await
    }

    /// How statements must be sent to this server.
    pub fn statements(&self) -> Statements {
        self.statements
    }

    /// Whether the user has closed the pool.
    pub fn is_closed(&self) -> bool {
        self.connections.pool().is_closed()
    }

    /// Borrows a connection.
    ///
    /// # Errors
    /// [`StoreError::NotSent`].
    pub async fn connection(&self) -> Result<HeldConnection<Postgres>, StoreError> {
        tokio::select! {
            biased;
            connection = self.connections.acquire() => connection.map_err(StoreError::not_sent),
            Some(connection) = self.spare(), if self.is_urgent => Ok(connection),
        }
    }

    async fn spare(&self) -> Option<HeldConnection<Postgres>> {
        tokio::time::sleep(RESERVE_AFTER).await;
        // The password may have been rotated.
        let options = self.connections.pool().connect_options();
        self.reserve.pool().set_connect_options((*options).clone());
        Box::pin(self.reserve.acquire()).await.ok()
    }

    /// Runs one statement, and gives its rows.
    ///
    /// # Errors
    /// The pool's or the server's.
    pub async fn fetch(&self, query: Query<'_>) -> Result<Vec<PgRow>, StoreError> {
        let mut connection = self.connection().await?;
        let rows = self.statements.fetch(&mut connection, query).await;
        rows.map_err(|error| connection.failed(error.into()))
    }
}
