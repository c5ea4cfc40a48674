//! A short transaction of staunch's own.

use sqlx::{Executor, Postgres, postgres::PgRow};

use super::{Query, Statements, Table};
use crate::{HeldConnection, StoreError};

/// A transaction on one of staunch's tables. Dropping it closes its connection.
#[derive(Debug)]
pub struct OwnTransaction {
    /// `None` once the transaction has ended.
    connection: Option<HeldConnection<Postgres>>,
    statements: Statements,
}

impl Table {
    /// Sends `begin`, which is a BEGIN and any settings.
    ///
    /// # Errors
    /// The pool's or the server's.
    pub async fn begin(&self, begin: &'static str) -> Result<OwnTransaction, StoreError> {
        let connection = Some(self.connection().await?);
        let mut tx = OwnTransaction { connection, statements: self.statements };
        let begun = tx.connection()?.execute(begin).await;
        tx.checked(begun).await?;
        tx.connection()?.note_begun();
        Ok(tx)
    }
}

impl OwnTransaction {
    /// Runs one statement, and gives its rows.
    ///
    /// # Errors
    /// The server's. The transaction has then ended.
    pub async fn fetch(&mut self, query: Query<'_>) -> Result<Vec<PgRow>, StoreError> {
        let query = query.persistent(self.statements == Statements::Named);
        let rows = query.fetch_all(&mut **self.connection()?).await;
        self.checked(rows).await
    }

    /// Commits.
    ///
    /// # Errors
    /// The server's.
    pub async fn commit(mut self) -> Result<(), StoreError> {
        let committed = self.connection()?.execute("COMMIT").await;
        self.checked(committed).await?;
        self.connection = None;
        Ok(())
    }

    fn connection(&mut self) -> Result<&mut HeldConnection<Postgres>, StoreError> {
        self.connection.as_mut().ok_or_else(|| StoreError::not_sent("the transaction has ended"))
    }

    /// Keeps the connection of a statement that the server refused.
    async fn checked<T>(&mut self, result: sqlx::Result<T>) -> Result<T, StoreError> {
        let error = match result {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let connection = self.connection()?;
        let is_clean =
            error.as_database_error().is_some() && connection.execute("ROLLBACK").await.is_ok();
        let error = connection.failed(error.into());
        self.connection.take_if(|_| is_clean);
        Err(error)
    }
}

impl Drop for OwnTransaction {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.abandon();
        }
    }
}
