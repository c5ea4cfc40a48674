//! The store on Postgres.

mod held;
mod shared;
mod step;

use std::sync::Arc;

use sqlx::{PgPool, Postgres, Row, postgres::PgRow};
use staunch_store::{
    AnyTransaction,
    background::Daemon,
    batch::Joined,
    postgres::{Schema, Table},
    sqlstate::has_code,
};

use self::{
    held::HeldRows,
    shared::Batchers,
    step::{Session, record},
};
use crate::{
    sql::{Records, TRIES, Unsent, downcast, held_by_another, patience, purge},
    store::{Action, Page, Record, RecordId, Reply, Step, Store, StoreError, async_trait},
};

/// How long a step holds a pooled connection while someone's transaction has its row: at first, and
/// then each time that it has its turn among the steps for such rows.
const FIRST_LOCK_TIMEOUT: &str = "2ms";
const LATER_LOCK_TIMEOUT: &str = "20ms";
const SERIALIZATION_FAILURE: &str = "40001";
const LOCK_NOT_AVAILABLE: &str = "55P03";
const SCHEMA: Schema = Schema {
    table: "staunch_idempotency",
    lock: *b"staunch1",
    versions: &[PostgresStore::MIGRATION],
};

/// Keeps records in the table `staunch_idempotency`. Clones share the pool, and claims or results
/// that wait at the same moment share a statement.
///
/// While a clone lives, a task deletes expired rows once a minute. To write a record in the same
/// transaction as its effect, see [`Idempotency::claim_in`](crate::Idempotency::claim_in).
#[derive(Clone, Debug)]
pub struct PostgresStore {
    table: Table,
    batchers: Arc<Batchers>,
    held: Arc<HeldRows>,
    purger: Arc<Daemon>,
}

impl PostgresStore {
    /// The SQL that creates the table, for your own migration tool.
    pub const MIGRATION: &str = include_str!("migration.sql");

    /// [`new`](Self::new) on a pool with sqlx's default settings.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, StoreError> {
        Self::new(PgPool::connect(url.as_ref()).await?).await
    }

    /// Creates the table if it is missing, or upgrades it. If it is up to date, the role needs
    /// only to read and write it.
    pub async fn new(pool: PgPool) -> Result<Self, StoreError> {
        let table = Table::open(pool, &SCHEMA).await?;
        let batchers = Arc::new(Batchers::new(&table));
        let store = Self { table, batchers, held: Arc::default(), purger: Arc::default() };
        store.keep_purging();
        Ok(store)
    }

    /// Deletes every expired row now, in short batches, and says how many there were.
    pub async fn purge_expired(&self) -> Result<u64, StoreError> {
        purge::all(|| purge_batch(self.table.clone())).await
    }

    fn keep_purging(&self) {
        self.purger.keep_running(|| {
            let table = self.table.clone();
            purge::forever(move || (!table.is_closed()).then(|| purge_batch(table.clone())))
        });
    }

    async fn apply_alone(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        if !self.held.contains(id)
            && let Some(reply) = self.send(id, step, FIRST_LOCK_TIMEOUT).await?
        {
            return Ok(reply);
        }
        self.held.insert(id);
        loop {
            let mut unsent = Unsent::of(step);
            let turn = tokio::select! {
                biased;
                turn = self.held.turn() => Some(turn),
                () = patience(step) => None,
            };
            unsent.stop_waiting();
            let Some(_turn) = turn else { break };
            if let Some(reply) = self.send(id, step, LATER_LOCK_TIMEOUT).await? {
                self.held.remove(id);
                return Ok(reply);
            } else if let Action::Claim { .. } = step.action {
                break;
            }
        }
        Ok(held_by_another(step))
    }

    /// Gives `None` if a transaction held the row for `lock_timeout`.
    async fn send(
        &self,
        id: &RecordId,
        step: &Step,
        lock_timeout: &str,
    ) -> Result<Option<Reply>, StoreError> {
        let mut unsent = Unsent::of(step);
        let is_urgent = matches!(step.action, Action::Renew { .. } | Action::Complete(_));
        let table = if is_urgent { self.table.urgent() } else { self.table.clone() };
        let mut connection = tokio::select! {
            biased;
            connection = table.connection() => connection?,
            () = patience(step) => return Err(StoreError::not_sent(sqlx::Error::PoolTimedOut)),
        };
        unsent.stop_waiting();
        let mut tries = 1..TRIES;
        loop {
            let mut session = Session::Own(&mut connection, self.table.statements());
            let error = match session.apply(id, step, Some(lock_timeout)).await {
                Ok(reply) => return Ok(Some(reply)),
                Err(error) => connection.failed(error),
            };
            let is = |code| error.downcast_ref().is_some_and(|error| has_code(error, code));
            if is(LOCK_NOT_AVAILABLE) {
                return Ok(None);
            }
            // A lost race, where the default isolation is stricter than READ COMMITTED.
            if !is(SERIALIZATION_FAILURE) || tries.next().is_none() {
                return Err(error);
            }
        }
    }
}

async fn purge_batch(table: Table) -> Result<u64, StoreError> {
    let batch = sqlx::query(include_str!("purge.sql")).bind(i64::from(purge::BATCH));
    Ok(table.fetch(batch).await?.len() as u64)
}

#[async_trait]
impl Records for Postgres {
    fn is_store(store: &dyn Store) -> bool {
        downcast::<PostgresStore>(store).is_some()
    }

    async fn apply_in(
        store: &dyn Store,
        transaction: &mut dyn AnyTransaction<Database = Self>,
        id: &RecordId,
        step: &Step,
    ) -> Result<Reply, StoreError> {
        let store = downcast::<PostgresStore>(store).ok_or(StoreError::Unreadable)?;
        Session::Users(transaction, store.table.statements()).write_first(id, step).await
    }
}

#[async_trait]
impl Store for PostgresStore {
    async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        self.keep_purging();
        let alone = || Box::pin(self.apply_alone(id, step));
        let batcher = self.batchers.for_step(step).filter(|_| !self.held.contains(id));
        let Some(batcher) = batcher else { return alone().await };
        match batcher.join(|| (id.clone(), step.clone(), Unsent::of(step)), patience(step)).await? {
            Joined::First(turn) => turn.during(alone()).await,
            Joined::Answered(row) if let Some(reply) = shared::reply(&row, step)? => Ok(reply),
            Joined::Answered(_) | Joined::Refused => alone().await,
        }
    }

    async fn in_doubt(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<(RecordId, Record)>, StoreError> {
        let query =
            sqlx::query(include_str!("in_doubt.sql")).bind(prefix).bind(cursor.unwrap_or(""));
        let query = query.bind(i64::try_from(limit).unwrap_or(i64::MAX));
        let rows = self.table.fetch(query).await?;
        let item = |row: &PgRow| {
            Ok((row.try_get::<&str, _>("id")?.into(), record(row)?.ok_or(StoreError::Unreadable)?))
        };
        Ok(Page::in_order(rows.iter().map(item).collect::<Result<_, StoreError>>()?, limit))
    }
}
