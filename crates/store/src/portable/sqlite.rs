//! Portable statements on SQLite.

use std::sync::Arc;

use async_trait::async_trait;
use sqlx::{Executor, Sqlite, SqlitePool};
use staunch_core::{Class, Classify};

use super::{Dialect, Migration, Row, Server, Session, Statement, Table, statement::Words};
use crate::{AnyTransaction, Connections, HeldConnection, StoreError};

const WORDS: Words = Words {
    now: "CAST(unixepoch('subsec') * 1000000 AS INTEGER)",
    // A writer has the whole database.
    for_update: "",
    unless_present: "ON CONFLICT DO NOTHING",
};

#[async_trait]
impl Dialect for Sqlite {
    async fn open(pool: SqlitePool, table: Migration) -> sqlx::Result<Table> {
        pool.execute(table.sql).await?;
        Ok(Table(Arc::new(Connections::embedded(pool))))
    }

    async fn run_in(
        transaction: &mut dyn AnyTransaction<Database = Self>,
        statement: &Statement,
    ) -> sqlx::Result<Vec<Row>> {
        transaction.rows(statement.bound(WORDS)?).await?.iter().map(Row::of).collect()
    }
}

#[async_trait]
impl Server for Connections<Sqlite> {
    async fn session(&self) -> Result<Box<dyn Session>, StoreError> {
        Ok(Box::new(self.acquire().await.map_err(StoreError::not_sent)?))
    }

    fn is_closed(&self) -> bool {
        self.pool().is_closed()
    }
}

#[async_trait]
impl Session for HeldConnection<Sqlite> {
    async fn run(&mut self, statements: &[Statement]) -> Result<Vec<Row>, StoreError> {
        let mut rows = Vec::new();
        for (index, statement) in statements.iter().enumerate() {
            match Sqlite::run_in(&mut **self, statement).await {
                Ok(more) => rows.extend(more),
                // Another connection had the database for too long.
                Err(busy) if index == 0 && busy.class() == Class::Conflict => {
                    return Err(StoreError::not_sent(busy));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(rows)
    }
}
