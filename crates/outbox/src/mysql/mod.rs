//! The outbox on MySQL and MariaDB. It takes the steps that Postgres takes, but with no RETURNING
//! each is a locking read and then a write. A commit cannot be made less than durable.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use sqlx::{MySql, MySqlPool};
use staunch_store::{
    AnyTransaction, StoreError,
    lease::Owner,
    portable::{self, Dialect, Migration, Session, Statement, Table, Value},
    statement,
};
use tokio::time::Instant;

use crate::{
    Pile,
    storage::{
        CLAIM_BYTES, Change, Claim, Claimed, FORMAT, Fate, History, NewRow, Open, ParkedRow, Row,
        Storage, confirm,
    },
};

/// The SQL that creates the tables on MySQL and MariaDB, for your own migration tool.
pub const MIGRATION: &str = include_str!("migration.sql");
const FORGET_KEYS_EVERY: Duration = Duration::from_secs(1);

/// With few rows in the table the server would scan it, and wait for rows that it does not want.
macro_rules! update {
    ($rest:literal) => {
        concat!("UPDATE staunch_outbox FORCE INDEX (PRIMARY) SET ", $rest)
    };
}

macro_rules! lock {
    ($rest:literal) => {
        concat!(
            "SELECT id, order_key, `key`, owner FROM staunch_outbox FORCE INDEX (PRIMARY) WHERE ",
            $rest
        )
    };
}

struct Rows {
    name: String,
    table: Table,
    forget_keys_at: Mutex<Instant>,
}

#[async_trait]
impl Open for MySql {
    async fn open(name: &str, pool: MySqlPool) -> sqlx::Result<Box<dyn Storage<Self>>> {
        let table =
            Dialect::open(pool, Migration { table: "staunch_outbox", sql: MIGRATION }).await?;
        Ok(Box::new(Rows { name: name.into(), table, forget_keys_at: Mutex::new(Instant::now()) }))
    }
}

/// One of the outbox's own transactions. Dropping it rolls back.
struct Transaction {
    session: Box<dyn Session>,
    /// Writes, which travel with the next read or with the commit.
    unsent: Vec<Statement>,
}

impl Transaction {
    async fn fetch(&mut self, statement: Statement) -> Result<Vec<portable::Row>, StoreError> {
        self.unsent.push(statement);
        self.session.run(&std::mem::take(&mut self.unsent)).await
    }

    /// Adds the statement that `write` makes for these rows, if there are any.
    fn change(&mut self, ids: &[i64], write: impl FnOnce(Value) -> Statement) {
        self.unsent.extend((!ids.is_empty()).then(|| write(Value::list(ids.iter().copied()))));
    }

    async fn commit(mut self) -> Result<(), StoreError> {
        self.fetch(statement!("COMMIT")).await.map(drop)
    }
}

fn ids(rows: &[portable::Row]) -> Result<Vec<i64>, StoreError> {
    rows.iter().map(|row| row.int(0)).collect()
}

fn text(row: &portable::Row, column: usize) -> Result<Option<String>, StoreError> {
    Ok(row.optional(column, portable::Row::text)?.map(Into::into))
}

fn seconds(row: &portable::Row, column: usize) -> Result<f64, StoreError> {
    Ok(row.time(column)?.as_secs_f64())
}

fn message(row: &portable::Row) -> Result<Row, StoreError> {
    let attempts = row.int(5)?.try_into().unwrap_or(u32::MAX);
    Ok(Row {
        id: row.int(0)?,
        key: row.text(1)?.into(),
        order_key: text(row, 2)?,
        payload: row.optional(3, portable::Row::bytes)?.map(Into::into),
        was_cut_off: row.int(4)? != 0,
        history: History { attempts, in_doubt: row.int(6)? != 0 },
        enqueued: seconds(row, 7)?,
        trace: text(row, 8)?,
    })
}

impl Rows {
    async fn begin(&self) -> Result<Transaction, StoreError> {
        Ok(Transaction { session: self.table.session().await?, unsent: vec![statement!("BEGIN")] })
    }

    /// Deletes rows that `lock!` has read, and frees their order keys.
    async fn delete(&self, tx: &mut Transaction, rows: &[portable::Row]) -> Result<(), StoreError> {
        let delete =
            "DELETE staunch_outbox FROM staunch_outbox FORCE INDEX (PRIMARY) WHERE id IN ($1)";
        tx.change(&ids(rows)?, |ids| statement!(delete, ids));
        let order_keys = Vec::from_iter(rows.iter().filter_map(|row| row.text(1).ok()));
        if !order_keys.is_empty() {
            let firsts =
                statement!(include_str!("firsts.sql"), &*self.name, Value::list(order_keys));
            let firsts = ids(&tx.fetch(firsts).await?)?;
            let forward =
                update!("state = 'ready', due = {now} WHERE id IN ($1) AND state = 'behind'");
            tx.change(&firsts, |ids| statement!(forward, ids));
        }
        Ok(())
    }

    /// Deletes a batch of the rows by which order keys are locked, if it is time to.
    async fn forget_keys(&self) -> Result<(), StoreError> {
        let now = Instant::now();
        if *self.forget_keys_at.lock() > now {
            return Ok(());
        }
        *self.forget_keys_at.lock() = now + FORGET_KEYS_EVERY;
        let mut tx = self.begin().await?;
        let old = Value::ids(&tx.fetch(statement!(include_str!("old_keys.sql"))).await?)?;
        let delete = "DELETE staunch_outbox_keys FROM staunch_outbox_keys FORCE INDEX (PRIMARY) WHERE id IN ($1)";
        tx.unsent.extend(old.map(|old| statement!(delete, old)));
        tx.commit().await
    }
}

#[async_trait]
impl Storage<MySql> for Rows {
    async fn insert(
        &self,
        tx: &mut dyn AnyTransaction<Database = MySql>,
        row: NewRow<'_>,
    ) -> sqlx::Result<()> {
        let (name, NewRow { key, order_key, payload, delay, trace }) = (&*self.name, row);
        if let Some(order_key) = order_key {
            let lock = statement!(include_str!("lock_key.sql"), &*format!("{name}\0{order_key}"));
            MySql::run_in(tx, &lock).await?;
        }
        let (sql, format, due) =
            (include_str!("insert.sql"), i64::from(FORMAT), Value::after(delay));
        let insert =
            statement!(sql, name, &*key, order_key, format, payload, due, trace.as_deref());
        MySql::run_in(tx, &insert).await.map(drop)
    }

    async fn claim(&self, claim: &Claim, _durable: bool) -> Result<Claimed, StoreError> {
        self.forget_keys().await?;
        let (mut tx, mut claimed) = (self.begin().await?, Claimed::default());
        let (mut due, mut bytes) = (Vec::new(), 0);
        for row in
            tx.fetch(statement!(include_str!("due.sql"), &*self.name, claim.most as i64)).await?
        {
            due.push(row.int(0)?);
            bytes += row.int(2)?;
            if due.len() == claim.most || bytes >= CLAIM_BYTES {
                claimed.stopped_at = Some(seconds(&row, 1)?);
                break;
            }
        }
        // Each row that is not the first of its order key, with the one that is.
        let mut behind = Vec::new();
        if !due.is_empty() {
            let read = statement!(include_str!("read.sql"), Value::list(due), i64::from(FORMAT));
            for row in tx.fetch(read).await? {
                match (row.int(0)?, row.int(9)?) {
                    (id, first) if id == first => claimed.rows.push(message(&row)?),
                    pair => behind.push(pair),
                }
            }
        }
        if !behind.is_empty() {
            // A first row that is locked may be on its way out, so those behind it stay in the queue.
            let firsts =
                Value::list(HashSet::<_>::from_iter(behind.iter().map(|(_, first)| *first)));
            let locked =
                tx.fetch(statement!(lock!("id IN ($1) FOR UPDATE SKIP LOCKED"), firsts)).await?;
            let locked = HashSet::<_>::from_iter(ids(&locked)?);
            let stepping =
                Vec::from_iter(behind.iter().filter(|it| locked.contains(&it.1)).map(|it| it.0));
            tx.change(&stepping, |ids| statement!(include_str!("step_behind.sql"), ids));
        }
        let hold = update!("state = 'held', owner = $2, due = $3 WHERE id IN ($1)");
        let held = Vec::from_iter(claimed.rows.iter().map(|row| row.id));
        tx.change(&held, |ids| statement!(hold, ids, claim.owner, Value::after(claim.lease)));
        claimed.unconfirmed = confirm(tx.commit()).await;
        Ok(claimed)
    }

    async fn renew(&self, ids: &[i64], owner: Owner, lease: Duration) -> Result<(), StoreError> {
        let (sql, ids) = (update!("due = $3 WHERE id IN ($1) AND owner = $2"), ids.iter().copied());
        self.table
            .run(&[statement!(sql, Value::list(ids), owner, Value::after(lease))])
            .await
            .map(drop)
    }

    async fn record(&self, changes: &[Change], durable: bool) -> Result<(), StoreError> {
        let mut tx = self.begin().await?;
        // All are locked first, in the order of their IDs, as a renewal locks them.
        let all = Value::list(changes.iter().map(|change| change.id));
        let mut rows = tx.fetch(statement!(lock!("id IN ($1) FOR UPDATE"), all)).await?;
        for change in changes {
            let Some(to) = change.fate.update() else { continue };
            let due =
                (to.state == "ready").then(|| Value::after(Duration::from_secs_f64(to.delay)));
            let sql = include_str!("update.sql");
            tx.unsent.push(statement!(
                sql,
                change.id,
                change.owner,
                to.state,
                due,
                to.attempts,
                to.in_doubt,
                to.cause
            ));
        }
        let delivered = changes.iter().filter(|change| change.fate == Fate::Delivered);
        let delivered =
            HashMap::<_, _>::from_iter(delivered.map(|it| ((it.id, it.key.as_bytes()), it.owner)));
        rows.retain(|row| {
            let deliverer =
                row.int(0).ok().zip(row.bytes(2).ok()).and_then(|it| delivered.get(&it).copied());
            let holder = row.array(3).ok().map(Owner);
            deliverer.is_some() && (durable || holder.is_none() || holder == deliverer)
        });
        self.delete(&mut tx, &rows).await?;
        tx.commit().await
    }

    async fn parked(
        &self,
        pile: Pile,
        after: i64,
        most: u32,
    ) -> Result<Vec<ParkedRow>, StoreError> {
        let (sql, format) = (include_str!("parked.sql"), i64::from(FORMAT));
        let page = self
            .table
            .run(&[statement!(sql, &*self.name, pile.name(), after, most, format)])
            .await?;
        page.iter()
            .map(|row| Ok((message(row)?, row.optional(9, seconds)?, text(row, 10)?)))
            .collect()
    }

    async fn replay(
        &self,
        [first, last]: [i64; 2],
        even_in_doubt: bool,
        most: u32,
    ) -> Result<Vec<i64>, StoreError> {
        let (mut tx, sql) = (self.begin().await?, include_str!("to_replay.sql"));
        let found =
            ids(&tx.fetch(statement!(sql, &*self.name, first, last, even_in_doubt, most)).await?)?;
        let replay =
            update!("state = 'ready', due = {now}, attempts = 0, in_doubt = 0 WHERE id IN ($1)");
        tx.change(&found, |ids| statement!(replay, ids));
        tx.commit().await.map(|()| found)
    }

    async fn discard(&self, id: i64) -> Result<bool, StoreError> {
        let parked =
            lock!("id = $2 AND outbox = $1 AND state IN ('no_effect', 'in_doubt') FOR UPDATE");
        let mut tx = self.begin().await?;
        let found = tx.fetch(statement!(parked, &*self.name, id)).await?;
        self.delete(&mut tx, &found).await?;
        tx.commit().await.map(|()| !found.is_empty())
    }

    async fn count(&self) -> Result<Vec<(String, i64, f64)>, StoreError> {
        let rows = self.table.run(&[statement!(include_str!("count.sql"), &*self.name)]).await?;
        rows.iter().map(|row| Ok((row.text(0)?.into(), row.int(1)?, seconds(row, 2)?))).collect()
    }
}
