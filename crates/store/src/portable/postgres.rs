//! Portable statements on Postgres.

use std::sync::Arc;

use async_trait::async_trait;
use sqlx::{PgPool, Postgres};

use super::{Dialect, Migration, Row, Server, Session, Statement, Table, statement::Words};
use crate::{
    AnyTransaction, StoreError,
    postgres::{self, Schema},
};

const WORDS: Words = Words {
    now: "(extract(epoch FROM statement_timestamp()) * 1000000)::int8",
    for_update: "FOR UPDATE",
    unless_present: "ON CONFLICT DO NOTHING",
};

#[async_trait]
impl Dialect for Postgres {
    async fn open(pool: PgPool, Migration { table, sql }: Migration) -> sqlx::Result<Table> {
        let schema = Schema { table, lock: *b"staunch4", versions: &[sql] };
        Ok(Table(Arc::new(postgres::Table::open(pool, &schema).await?)))
    }

    async fn run_in(
        transaction: &mut dyn AnyTransaction<Database = Self>,
        statement: &Statement,
    ) -> sqlx::Result<Vec<Row>> {
        // A pooler may not keep a statement that has a name.
        let query = statement.bound(WORDS)?.persistent(false);
        transaction.rows(query).await?.iter().map(Row::of).collect()
    }
}

#[async_trait]
impl Server for postgres::Table {
    async fn session(&self) -> Result<Box<dyn Session>, StoreError> {
        Ok(Box::new(self.clone()))
    }

    fn is_closed(&self) -> bool {
        self.is_closed()
    }
}

#[async_trait]
impl Session for postgres::Table {
    async fn run(&mut self, statements: &[Statement]) -> Result<Vec<Row>, StoreError> {
        let mut rows = Vec::new();
        for statement in statements {
            for row in self.fetch(statement.bound(Words { for_update: "", ..WORDS })?).await? {
                rows.push(Row::of(&row)?);
            }
        }
        Ok(rows)
    }
}
