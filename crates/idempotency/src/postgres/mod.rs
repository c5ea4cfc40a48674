//! The store on Postgres.

mod held;
mod shared;
mod step;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use sqlx::{PgPool, Row, postgres::PgRow};
use staunch_core::Deadline;
use staunch_store::postgres::{Joined, Schema, Table};
use staunch_store::{background::Daemon, sqlstate::has_code};

use self::held::HeldRows;
use self::shared::Batchers;
use self::step::{Session, TRIES, record};
use crate::store::{
    Action, Page, Record, RecordId, Reply, State, Step, Store, StoreError, Token, async_trait,
};
pub use transaction::{InTransaction, TransactionClaim};

const PURGE_EVERY: Duration = Duration::from_secs(60);
/// Few enough rows that one purge holds its locks for milliseconds.
const PURGE_BATCH: u32 = 5000;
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
        purge(&self.table).await
    }

    fn keep_purging(&self) {
        self.purger.keep_running(|| purge_forever(self.table.clone()));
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
        // The row cannot be read until its transaction commits, but someone is at work.
        let (owner, fingerprint, state) = (Token([0; 16]), step.fingerprint, State::Running);
        Ok(Reply::Refused(Some(Record { owner, fingerprint, state, detail: Default::default() })))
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

/// Held while a step waits to be sent. If a claim is dropped then, its owner owes no release.
#[derive(Debug)]
struct Unsent(Option<Token>);

impl Unsent {
    fn of(step: &Step) -> Self {
        Self(matches!(step.action, Action::Claim { .. }).then_some(step.owner))
    }

    fn stop_waiting(&mut self) {
        self.0 = None;
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.into_iter().for_each(Token::note_withdrawn);
    }
}

/// A claim waits to be sent for only half its time. So under overload the queue stays short enough
/// for every step that leaves it to finish, and for results to get through.
async fn patience(step: &Step) {
    if let Action::Claim { .. } = step.action {
        // A step's first poll is outside its deadline.
        tokio::task::yield_now().await;
        if let Some(left) = Deadline::current().remaining() {
            return tokio::time::sleep(left / 2).await;
        }
    }
    std::future::pending().await
}

async fn purge(table: &Table) -> Result<u64, StoreError> {
    let mut total = 0;
    loop {
        let batch = sqlx::query(include_str!("purge.sql")).bind(i64::from(PURGE_BATCH));
        let deleted = table.fetch(batch).await?.len() as u64;
        total += deleted;
        if deleted < PURGE_BATCH.into() {
            return Ok(total);
        }
    }
}

async fn purge_forever(table: Table) {
    while !table.is_closed() {
        // The limit is for a socket that has fallen silent.
        if let Ok(Err(error)) = tokio::time::timeout(PURGE_EVERY, purge(&table)).await {
            tracing::warn!(%error, "could not purge expired idempotency records");
        }
        tokio::time::sleep(PURGE_EVERY).await;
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
