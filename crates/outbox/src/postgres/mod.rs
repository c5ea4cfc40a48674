//! The outbox on Postgres.

use std::time::Duration;

use async_trait::async_trait;
use sqlx::{FromRow, PgPool, Postgres, Row as _, postgres::PgRow, query};
use staunch_store::{
    AnyTransaction, StoreError,
    lease::Owner,
    postgres::{OwnTransaction, Query, Schema, Table, column},
};

use crate::{
    Pile,
    cursor::Since,
    storage::{
        CLAIM_BYTES, Change, Claim, Claimed, FORMAT, NewRow, Open, ParkedRow, Storage, confirm,
        read_row,
    },
};

/// The SQL that creates the table on Postgres, for your own migration tool.
pub const MIGRATION: &str = include_str!("migration.sql");
const SCHEMA: Schema =
    Schema { table: "staunch_outbox", lock: *b"staunch3", versions: &[MIGRATION] };
const BEGIN: &str = include_str!("begin.sql");
const BEGIN_UNSYNCED: &str =
    concat!(include_str!("begin.sql"), "SET LOCAL synchronous_commit = off");
/// Covers the rounding of a time that has been a float.
const ROUNDING: f64 = 1e-5;

struct Rows {
    name: String,
    table: Table,
}

#[async_trait]
impl Open for Postgres {
    async fn open(name: &str, pool: PgPool) -> sqlx::Result<Box<dyn Storage<Self>>> {
        Ok(Box::new(Rows { name: name.into(), table: Table::open(pool, &SCHEMA).await?.urgent() }))
    }
}

impl Rows {
    /// A statement whose first argument is the outbox's name.
    fn query(&self, sql: &'static str) -> Query<'static> {
        query(sql).bind(&self.name)
    }

    async fn begin(&self, durable: bool) -> Result<OwnTransaction, StoreError> {
        self.table.begin(if durable { BEGIN } else { BEGIN_UNSYNCED }).await
    }

    async fn alone(&self, query: Query<'_>) -> Result<Vec<PgRow>, StoreError> {
        let mut tx = self.begin(true).await?;
        let rows = tx.fetch(query).await?;
        tx.commit().await.map(|()| rows)
    }

    /// Runs a statement that gives the IDs and order keys that it deleted, and frees those keys.
    async fn delete(&self, tx: &mut OwnTransaction, delete: Query<'_>) -> Result<bool, StoreError> {
        let gone: Vec<(i64, Option<String>)> = decode(&tx.fetch(delete).await?)?;
        let (ids, order_keys): (Vec<_>, Vec<_>) = gone.into_iter().unzip();
        if !ids.is_empty() {
            let forward = self.query(include_str!("step_forward.sql"));
            tx.fetch(forward.bind(&ids).bind(order_keys)).await?;
        }
        Ok(!ids.is_empty())
    }
}

fn decode<T: for<'r> FromRow<'r, PgRow>>(rows: &[PgRow]) -> sqlx::Result<Vec<T>> {
    rows.iter().map(T::from_row).collect()
}

#[async_trait]
impl Storage<Postgres> for Rows {
    async fn insert(
        &self,
        tx: &mut dyn AnyTransaction<Database = Postgres>,
        row: NewRow<'_>,
    ) -> sqlx::Result<()> {
        let insert = self.query(include_str!("insert.sql")).bind(row.key).bind(row.order_key);
        let insert =
            insert.bind(FORMAT).bind(row.payload).bind(row.delay.as_secs_f64()).bind(row.trace);
        self.table.fetch_in(tx, insert).await.map(drop)
    }

    async fn claim(&self, claim: &Claim, durable: bool) -> Result<Claimed, StoreError> {
        let (time, ago) = match claim.since {
            Since::Front => (None, None),
            Since::Time(time) => (Some(time - ROUNDING), None),
            Since::Ago(ago) => (None, Some(ago.as_secs_f64())),
        };
        let due = self.query(include_str!("claim.sql")).bind(claim.most as i64).bind(CLAIM_BYTES);
        let due = due.bind(FORMAT).bind(time).bind(ago);
        let mut tx = self.begin(durable).await?;
        let due = tx.fetch(due.bind(claim.owner.0).bind(claim.lease.as_secs_f64())).await?;

        let (mut claimed, mut behind) = (Claimed::default(), Vec::<i64>::new());
        for row in &due {
            match row.try_get(8)? {
                true => claimed.rows.push(read_row!(row)),
                false => behind.push(row.try_get(0)?),
            }
        }
        if let Some(last) = due.last()
            && (due.len() == claim.most || last.try_get::<i64, _>(10)? >= CLAIM_BYTES)
        {
            claimed.stopped_at = Some(last.try_get(9)?);
        }
        if !behind.is_empty() {
            tx.fetch(query(include_str!("step_behind.sql")).bind(behind)).await?;
        }
        claimed.unconfirmed = confirm(tx.commit()).await;
        Ok(claimed)
    }

    async fn renew(&self, ids: &[i64], owner: Owner, lease: Duration) -> Result<(), StoreError> {
        let renew = query(include_str!("renew.sql")).bind(ids).bind(owner.0);
        self.alone(renew.bind(lease.as_secs_f64())).await.map(drop)
    }

    async fn record(&self, changes: &[Change], durable: bool) -> Result<(), StoreError> {
        let (mut delivered, mut updates) = (Vec::new(), Vec::new());
        for change in changes {
            match change.fate.update() {
                None => delivered.push(change),
                Some(update) => updates.push((change, update)),
            }
        }
        let mut tx = self.begin(durable).await?;
        if !delivered.is_empty() {
            let delete = query(include_str!("delete.sql"))
                .bind(column(&delivered, |it| it.id))
                .bind(column(&delivered, |it| &*it.key))
                .bind(column(&delivered, |it| (!durable).then_some(it.owner.0)));
            self.delete(&mut tx, delete).await?;
        }
        if !updates.is_empty() {
            let update = query(include_str!("update.sql"))
                .bind(column(&updates, |(it, _)| it.id))
                .bind(column(&updates, |(it, _)| it.owner.0))
                .bind(column(&updates, |(_, it)| it.state))
                .bind(column(&updates, |(_, it)| it.delay))
                .bind(column(&updates, |(_, it)| it.attempts))
                .bind(column(&updates, |(_, it)| it.in_doubt))
                .bind(column(&updates, |(_, it)| it.cause));
            tx.fetch(update).await?;
        }
        tx.commit().await
    }

    async fn parked(
        &self,
        pile: Pile,
        after: i64,
        most: u32,
    ) -> Result<Vec<ParkedRow>, StoreError> {
        let page = self.query(include_str!("parked.sql")).bind(pile.name()).bind(after);
        let page = self.alone(page.bind(i64::from(most)).bind(FORMAT)).await?;
        page.iter().map(|row| Ok((read_row!(row), row.try_get(8)?, row.try_get(9)?))).collect()
    }

    async fn replay(
        &self,
        [first, last]: [i64; 2],
        even_in_doubt: bool,
        most: u32,
    ) -> Result<Vec<i64>, StoreError> {
        let replay = self.query(include_str!("replay.sql")).bind(first).bind(last);
        let rows = self.alone(replay.bind(even_in_doubt).bind(i64::from(most))).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    async fn discard(&self, id: i64) -> Result<bool, StoreError> {
        let mut tx = self.begin(true).await?;
        let found = self.delete(&mut tx, self.query(include_str!("discard.sql")).bind(id)).await?;
        tx.commit().await.map(|()| found)
    }

    async fn count(&self) -> Result<Vec<(String, i64, f64)>, StoreError> {
        Ok(decode(&self.table.fetch(self.query(include_str!("count.sql"))).await?)?)
    }
}
