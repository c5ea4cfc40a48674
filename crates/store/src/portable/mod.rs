//! Statements that are written once, for several databases.
//!
//! A store built on these reads a row, decides in Rust, and writes if the row has not changed. So
//! a database adds only its table and a [`Dialect`].

#![cfg_attr(not(all(feature = "mysql", feature = "sqlite")), allow(dead_code))]

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;
mod statement;
mod value;

use std::{fmt::Debug, sync::Arc};

use async_trait::async_trait;
use sqlx::{Database, Pool};
pub use statement::Statement;
pub use value::{Row, Value};

use crate::{AnyTransaction, StoreError};

/// A database that portable statements run on.
#[async_trait]
pub trait Dialect: Database {
    /// Creates the table if it is missing.
    async fn open(pool: Pool<Self>, table: Migration) -> sqlx::Result<Table>;

    /// Runs one statement in the user's transaction, where `{for_update}` locks what is read.
    async fn run_in(
        transaction: &mut dyn AnyTransaction<Database = Self>,
        statement: &Statement,
    ) -> sqlx::Result<Vec<Row>>;
}

/// How to make one of staunch's tables.
#[derive(Clone, Copy, Debug)]
pub struct Migration {
    /// The table that `sql` makes last.
    pub table: &'static str,
    /// It must be safe to run again.
    pub sql: &'static str,
}

/// A connection, or the user's transaction.
#[async_trait]
pub trait Session: Send {
    /// Runs the statements in order, and gives all their rows. Outside a transaction, each commits
    /// by itself.
    async fn run(&mut self, statements: &[Statement]) -> Result<Vec<Row>, StoreError>;
}

#[async_trait]
trait Server: Debug + Send + Sync {
    async fn session(&self) -> Result<Box<dyn Session>, StoreError>;

    fn is_closed(&self) -> bool;
}

/// The way to one of staunch's tables. Clones share its connections.
#[derive(Clone, Debug)]
pub struct Table(Arc<dyn Server>);

impl Table {
    /// Borrows a connection.
    ///
    /// # Errors
    /// [`StoreError::NotSent`].
    pub async fn session(&self) -> Result<Box<dyn Session>, StoreError> {
        self.0.session().await
    }

    /// [`Session::run`] on a connection of its own.
    ///
    /// # Errors
    /// The pool's or the server's.
    pub async fn run(&self, statements: &[Statement]) -> Result<Vec<Row>, StoreError> {
        self.session().await?.run(statements).await
    }

    /// Whether the user has closed the pool.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Deletes a batch of rows, and says how many it found. `find` gives their IDs, and `delete`
    /// takes those, and must check them again.
    ///
    /// # Errors
    /// The pool's or the server's.
    pub async fn delete_found(
        &self,
        find: Statement,
        delete: impl FnOnce(Value) -> Statement,
    ) -> Result<u64, StoreError> {
        let rows = self.run(&[find]).await?;
        if let Some(ids) = Value::ids(&rows)? {
            self.run(&[delete(ids)]).await?;
        }
        Ok(rows.len() as u64)
    }
}

/// The user's transaction as a [`Session`].
pub struct InTransaction<'a, DB>(pub &'a mut dyn AnyTransaction<Database = DB>);

#[async_trait]
impl<DB: Dialect> Session for InTransaction<'_, DB> {
    async fn run(&mut self, statements: &[Statement]) -> Result<Vec<Row>, StoreError> {
        let mut rows = Vec::new();
        for statement in statements {
            rows.extend(DB::run_in(self.0, statement).await?);
        }
        Ok(rows)
    }
}
