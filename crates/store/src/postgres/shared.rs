//! Steps that share a statement on Postgres.

use std::sync::Arc;

use sqlx::{
    Postgres,
    postgres::{PgDatabaseError, PgRow, PgSeverity},
};

use super::{Query, Table};
use crate::{
    HeldConnection, StoreError,
    batch::{self, Carrier},
};

/// The queue for steps of type `S`.
pub type Batcher<S> = batch::Batcher<SharedStatement<S>>;

/// Sends steps of type `S` to a table.
pub struct SharedStatement<S> {
    table: Table,
    statement: fn(&mut [S]) -> Query<'static>,
}

impl Table {
    /// `statement` must give one row for each step, in order, and wait only briefly for any lock.
    pub fn batcher<S: Send + 'static>(
        &self,
        statement: fn(&mut [S]) -> Query<'static>,
    ) -> Arc<Batcher<S>> {
        Batcher::new(SharedStatement { table: self.clone(), statement })
    }
}

impl<S: Send + 'static> Carrier for SharedStatement<S> {
    type Step = S;
    type Answer = PgRow;
    type Connection = HeldConnection<Postgres>;

    async fn connection(&self) -> Result<Self::Connection, StoreError> {
        self.table.connection().await
    }

    async fn send(
        &self,
        mut connection: Self::Connection,
        mut steps: Vec<S>,
    ) -> Result<Option<Vec<PgRow>>, StoreError> {
        let rows = self.table.statements().fetch(&mut connection, (self.statement)(&mut steps));
        match rows.await.map_err(|error| connection.failed(error.into())) {
            Err(error) if was_rolled_back(&error) => Ok(None),
            rows => rows.map(Some),
        }
    }
}

/// Whether the server took the statement back, and kept the connection.
fn was_rolled_back(error: &StoreError) -> bool {
    let refusal = error.downcast_ref().and_then(sqlx::Error::as_database_error);
    let refusal = refusal.and_then(|it| it.try_downcast_ref::<PgDatabaseError>());
    error.may_have_applied() && refusal.is_some_and(|it| it.severity() == PgSeverity::Error)
}
