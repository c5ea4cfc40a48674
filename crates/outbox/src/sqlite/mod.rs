//! The outbox on SQLite.

use std::{collections::HashMap, time::Duration};

use async_trait::async_trait;
use futures_util::TryStreamExt;
use sqlx::{
    Executor, FromRow, Row as _, Sqlite, SqliteConnection, SqlitePool, Transaction, query,
    sqlite::SqliteArguments,
};
use staunch_store::{AnyTransaction, StoreError, lease::Owner};

use crate::{
    Pile,
    storage::{
        CLAIM_BYTES, Change, Claim, Claimed, FORMAT, NewRow, Open, ParkedRow, Storage, confirm,
        read_row,
    },
};

/// The SQL that creates the table on SQLite, for your own migration tool.
pub const MIGRATION: &str = include_str!("migration.sql");

type Query = sqlx::query::Query<'static, Sqlite, SqliteArguments>;

struct Rows {
    name: String,
    pool: SqlitePool,
}

#[async_trait]
impl Open for Sqlite {
    async fn open(name: &str, pool: SqlitePool) -> sqlx::Result<Box<dyn Storage<Self>>> {
        pool.execute(MIGRATION).await?;
        Ok(Box::new(Rows { name: name.into(), pool }))
    }
}

impl Rows {
    /// A statement whose first argument is the outbox's name.
    fn query(&self, sql: &'static str) -> Query {
        query(sql).bind(&self.name)
    }

    /// A transaction that read first could not wait for the write lock.
    async fn begin(&self) -> sqlx::Result<Transaction<'static, Sqlite>> {
        self.pool.begin_with("BEGIN IMMEDIATE").await
    }

    /// Runs a statement that gives the order keys of the rows that it deleted, and frees those keys.
    async fn delete(&self, tx: &mut SqliteConnection, delete: Query) -> sqlx::Result<bool> {
        let gone = delete.fetch_all(&mut *tx).await?;
        for row in &gone {
            if let Some(order_key) = row.try_get::<Option<&str>, _>(0)? {
                let forward = self.query(include_str!("step_forward.sql")).bind(order_key);
                forward.execute(&mut *tx).await?;
            }
        }
        Ok(!gone.is_empty())
    }
}

fn hold(ids: &[i64], owner: Owner, lease: Duration, is_renewal: bool) -> Query {
    let hold = query(include_str!("hold.sql")).bind(format!("{ids:?}")).bind(&owner.0[..]);
    hold.bind(lease.as_secs_f64()).bind(is_renewal)
}

#[async_trait]
impl Storage<Sqlite> for Rows {
    async fn insert(
        &self,
        tx: &mut dyn AnyTransaction<Database = Sqlite>,
        row: NewRow<'_>,
    ) -> sqlx::Result<()> {
        let insert = self.query(include_str!("insert.sql")).bind(row.key).bind(row.order_key);
        let insert =
            insert.bind(FORMAT).bind(row.payload).bind(row.delay.as_secs_f64()).bind(row.trace);
        tx.rows(insert).await.map(drop)
    }

    async fn claim(&self, claim: &Claim, _durable: bool) -> Result<Claimed, StoreError> {
        let due = |most: usize| self.query(include_str!("due.sql")).bind(most as i64).bind(FORMAT);
        let mut claimed = Claimed::default();
        // A worker with nothing to do never takes the write lock.
        if due(claim.most.min(1)).fetch_all(&self.pool).await?.is_empty() {
            return Ok(claimed);
        }
        let (mut tx, mut bytes) = (self.begin().await?, 0);
        let mut rows = due(claim.most).fetch(&mut *tx);
        while let (None, Some(found)) = (claimed.stopped_at, rows.try_next().await?) {
            let row = read_row!(found);
            bytes += row.payload.as_ref().map_or(0, Vec::len) as i64;
            claimed.rows.push(row);
            if claimed.rows.len() == claim.most || bytes >= CLAIM_BYTES {
                claimed.stopped_at = Some(found.try_get(8)?);
            }
        }
        drop(rows);
        let ids = Vec::from_iter(claimed.rows.iter().map(|row| row.id));
        hold(&ids, claim.owner, claim.lease, false).execute(&mut *tx).await?;
        claimed.unconfirmed = confirm(async { Ok(tx.commit().await?) }).await;
        Ok(claimed)
    }

    async fn renew(&self, ids: &[i64], owner: Owner, lease: Duration) -> Result<(), StoreError> {
        hold(ids, owner, lease, true).execute(&self.pool).await?;
        Ok(())
    }

    async fn record(&self, changes: &[Change], durable: bool) -> Result<(), StoreError> {
        let (mut tx, mut delivered) = (self.begin().await?, HashMap::<Owner, Vec<i64>>::new());
        for change in changes {
            let Some(to) = change.fate.update() else {
                delivered.entry(change.owner).or_default().push(change.id);
                continue;
            };
            let update =
                query(include_str!("update.sql")).bind(change.id).bind(&change.owner.0[..]);
            let update = update.bind(to.state).bind(to.delay).bind(to.attempts).bind(to.in_doubt);
            update.bind(to.cause).execute(&mut *tx).await?;
        }
        for (owner, ids) in delivered {
            let delete = query(include_str!("delete.sql")).bind(format!("{ids:?}"));
            self.delete(&mut tx, delete.bind((!durable).then_some(&owner.0[..]))).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn parked(
        &self,
        pile: Pile,
        after: i64,
        most: u32,
    ) -> Result<Vec<ParkedRow>, StoreError> {
        let page = self.query(include_str!("parked.sql")).bind(pile.name()).bind(after);
        let page = page.bind(most).bind(FORMAT).fetch_all(&self.pool).await?;
        page.iter().map(|row| Ok((read_row!(row), row.try_get(8)?, row.try_get(9)?))).collect()
    }

    async fn replay(
        &self,
        [first, last]: [i64; 2],
        even_in_doubt: bool,
        most: u32,
    ) -> Result<Vec<i64>, StoreError> {
        let replay = self.query(include_str!("replay.sql")).bind(first).bind(last);
        let rows = replay.bind(even_in_doubt).bind(most).fetch_all(&self.pool).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    async fn discard(&self, id: i64) -> Result<bool, StoreError> {
        let mut tx = self.begin().await?;
        let found = self.delete(&mut tx, self.query(include_str!("discard.sql")).bind(id)).await?;
        tx.commit().await?;
        Ok(found)
    }

    async fn count(&self) -> Result<Vec<(String, i64, f64)>, StoreError> {
        let rows = self.query(include_str!("count.sql")).fetch_all(&self.pool).await?;
        Ok(rows.iter().map(FromRow::from_row).collect::<Result<_, _>>()?)
    }
}
