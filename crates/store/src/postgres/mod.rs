//! What the stores on Postgres share.

mod batch;
mod schema;
mod statements;
mod transaction;

pub use batch::{Batcher, Joined, Turn};
pub use schema::Schema;
use sqlx::{
    PgPool, Postgres,
    postgres::{PgArguments, PgRow},
};
pub use statements::Statements;
pub use transaction::OwnTransaction;

use crate::{AnyTransaction, Connections, HeldConnection, StoreError, sqlstate};

/// A statement with its arguments.
pub type Query<'a> = sqlx::query::Query<'a, Postgres, PgArguments>;

/// One field of each item, as an array for `unnest`.
pub fn column<'a, S, T>(items: &'a [S], field: impl Fn(&'a S) -> T) -> Vec<T> {
    items.iter().map(field).collect()
}

/// The way to one of staunch's tables. Clones share the pool and its queue.
#[derive(Clone, Debug)]
pub struct Table {
    connections: Connections<Postgres>,
    statements: Statements,
}

impl Table {
    /// Brings the table up to date, and learns how statements must be sent.
    ///
    /// # Errors
    /// The pool's or the server's.
    pub async fn open(pool: PgPool, schema: &Schema) -> sqlx::Result<Self> {
        schema.migrate(&pool).await?;
        Ok(Self { statements: Statements::of(&pool).await?, connections: Connections::new(pool) })
    }

    /// Runs one statement in the user's own transaction.
    ///
    /// # Errors
    /// The server's.
    pub async fn fetch_in(
        &self,
        transaction: &mut dyn AnyTransaction<Postgres>,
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
        self.connections.acquire().await.map_err(StoreError::not_sent)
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

impl HeldConnection<Postgres> {
    /// If `error` refuses a write as a standby does, [leaves the server](Self::leave_server), and
    /// marks the error as [`StoreError::NotSent`].
    pub fn failed(&mut self, error: StoreError) -> StoreError {
        match (error.downcast_ref().is_some_and(sqlstate::is_read_only), error) {
            (true, StoreError::Backend(cause)) => {
                self.leave_server();
                StoreError::NotSent(cause)
            }
            (_, error) => error,
        }
    }
}
