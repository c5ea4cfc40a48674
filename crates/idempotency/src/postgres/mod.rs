//! The store on Postgres.

mod transaction;

use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::PgRow;
use sqlx::{PgConnection, PgPool, Postgres, Row};
use staunch_core::Deadline;
use staunch_store::{Connections, HeldConnection};
use staunch_store::{postgres::Schema, sqlstate::has_code};
use tokio_util::task::AbortOnDropHandle;

use crate::Fingerprint;
use crate::store::{
    Action, Page, Payload, Record, RecordId, Reply, State, Step, Store, StoreError, Token,
    async_trait,
};
pub use transaction::{InTransaction, TransactionClaim};

const PURGE_EVERY: Duration = Duration::from_secs(60);
/// Few enough rows that one purge holds its locks for milliseconds.
const PURGE_BATCH: u32 = 5000;
/// Each lost race means that someone else's write went through, so a second try nearly always
/// settles it.
const TRIES: usize = 16;
/// How long a claim holds a pooled connection while someone's open transaction has its row.
const LOCK_TIMEOUT: &str = "20ms";
const SERIALIZATION_FAILURE: &str = "40001";
const LOCK_NOT_AVAILABLE: &str = "55P03";
const SCHEMA: Schema = Schema {
    table: "staunch_idempotency",
    lock: *b"staunch1",
    versions: &[PostgresStore::MIGRATION],
};

/// Keeps records in the table `staunch_idempotency`. Clones share the pool.
///
/// While a clone lives, a task deletes expired rows once a minute. To write a record in the same
/// transaction as its effect, see [`Idempotency::claim_in`](crate::Idempotency::claim_in).
#[derive(Clone, Debug)]
pub struct PostgresStore {
    connections: Connections<Postgres>,
    _purger: Arc<AbortOnDropHandle<()>>,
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
        SCHEMA.migrate(&pool).await?;
        let connections = Connections::new(pool);
        let purger = tokio::spawn(purge_forever(connections.clone()));
        Ok(Self { connections, _purger: Arc::new(AbortOnDropHandle::new(purger)) })
    }

    /// Deletes every expired row now, in short batches, and says how many there were.
    pub async fn purge_expired(&self) -> Result<u64, StoreError> {
        purge(&self.connections).await
    }

    /// A claim waits for a connection for only half its time. So under overload the queue stays
    /// short enough for every step that leaves it to finish, and for results to get through.
    async fn connection_for(&self, step: &Step) -> Result<HeldConnection<Postgres>, StoreError> {
        let half_time = async {
            // A step's first poll is outside its deadline.
            tokio::task::yield_now().await;
            let left = Deadline::current().remaining();
            tokio::time::sleep(left.map_or(Duration::MAX, |left| left / 2)).await;
        };
        let acquired = tokio::select! {
            biased;
            acquired = self.connections.acquire() => acquired,
            () = half_time, if matches!(step.action, Action::Claim { .. }) => Err(sqlx::Error::PoolTimedOut),
        };
        acquired.map_err(StoreError::not_sent)
    }
}

async fn purge(connections: &Connections<Postgres>) -> Result<u64, StoreError> {
    let mut total = 0;
    loop {
        let batch = sqlx::query(include_str!("purge.sql")).bind(i64::from(PURGE_BATCH));
        let deleted = connections.run(async |it| batch.execute(it).await).await?.rows_affected();
        total += deleted;
        if deleted < PURGE_BATCH.into() {
            return Ok(total);
        }
    }
}

async fn purge_forever(connections: Connections<Postgres>) {
    while !connections.pool().is_closed() {
        if let Err(error) = purge(&connections).await {
            tracing::warn!(%error, "could not purge expired idempotency records");
        }
        tokio::time::sleep(PURGE_EVERY).await;
    }
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        Self::backend(error)
    }
}

fn record(row: &PgRow) -> Result<Option<Record>, StoreError> {
    match row.try_get::<Option<i16>, _>("format")? {
        None => return Ok(None),
        Some(1) => {}
        Some(_) => return Err(StoreError::Unreadable),
    }
    let state = match row.try_get("state")? {
        "pending" => Duration::try_from_secs_f64(row.try_get("age")?)
            .map_or(State::Running, |age| State::InDoubt { age }),
        "done" => State::Done(Payload::Value(row.try_get::<Vec<u8>, _>("payload")?.into())),
        "unstorable" => State::Done(Payload::Unstorable(
            String::from_utf8_lossy(row.try_get("payload")?).into(),
        )),
        _ => return Err(StoreError::Unreadable),
    };
    let fingerprint = Fingerprint::from_digest(row.try_get("fingerprint")?);
    Ok(Some(Record { owner: Token(row.try_get("owner")?), fingerprint, state }))
}

async fn read(connection: &mut PgConnection, id: &RecordId) -> Result<Reply, StoreError> {
    let query = sqlx::query(include_str!("read.sql")).bind(id.as_str());
    let row = query.fetch_optional(connection).await?;
    Ok(Reply::Refused(row.as_ref().map_or(Ok(None), record)?))
}

/// Does a step on the store's connection or on the user's.
async fn apply(
    connection: &mut PgConnection,
    id: &RecordId,
    step: &Step,
    lock_timeout: Option<&str>,
) -> Result<Reply, StoreError> {
    let pending = ("pending", &[][..]);
    let ((state, payload), lease, if_absent, replaces) = match &step.action {
        Action::Read => return read(connection, id).await,
        Action::Release => {
            let release =
                sqlx::query(include_str!("release.sql")).bind(id.as_str()).bind(step.owner.0);
            return match release.execute(&mut *connection).await?.rows_affected() {
                0 => read(connection, id).await,
                _ => Ok(Reply::Applied),
            };
        }
        Action::Claim { lease } => (pending, *lease, true, None),
        Action::Renew { lease } => (pending, *lease, false, None),
        Action::TakeOver { from, settled, lease } => {
            (pending, *lease, false, Some((from, settled)))
        }
        Action::Complete(payload) => {
            let state = if matches!(payload, Payload::Value(_)) { "done" } else { "unstorable" };
            ((state, payload.as_bytes()), Duration::ZERO, true, None)
        }
    };
    let write = |sql: &'static str| {
        let query = sqlx::query(sql).bind(id.as_str()).bind(step.owner.0);
        let query = query.bind(step.fingerprint.digest()).bind(state).bind(payload);
        query.bind(lease.as_secs_f64()).bind(step.window.as_secs_f64())
    };
    let mut expects_record = !matches!(step.action, Action::Claim { .. });
    for _ in 0..TRIES {
        if expects_record {
            let update = write(include_str!("update.sql"))
                .bind(replaces.map(|(from, _)| from.0))
                .bind(replaces.map(|(_, settled)| settled.as_secs_f64()));
            if update.execute(&mut *connection).await?.rows_affected() > 0 {
                return Ok(Reply::Applied);
            } else if !if_absent {
                return read(connection, id).await;
            }
        }
        let row = write(include_str!("create.sql"))
            .bind(lock_timeout)
            .fetch_one(&mut *connection)
            .await?;
        if row.try_get("created")? {
            return Ok(Reply::Applied);
        }
        let Some(record) = record(&row)? else { continue };
        match (record.owner == step.owner, &record.state, &step.action) {
            (false, ..) | (_, State::Done(_), Action::Claim { .. }) => {
                return Ok(Reply::Refused(Some(record)));
            }
            // This token made the record, so the step is a repeat.
            (true, State::Done(_), _) => return Ok(Reply::Applied),
            (true, ..) => expects_record = true,
        }
    }
    Err(StoreError::backend("the record changed under each of many tries to write it"))
}

fn from_sqlx(error: &StoreError) -> Option<&sqlx::Error> {
    let StoreError::Backend(error) = error else { return None };
    error.downcast_ref()
}

#[async_trait]
impl Store for PostgresStore {
    async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        let mut connection = self.connection_for(step).await?;
        let lock_timeout = matches!(step.action, Action::Claim { .. }).then_some(LOCK_TIMEOUT);
        let mut tries = 1..TRIES;
        loop {
            let reply = apply(&mut connection, id, step, lock_timeout).await;
            let Some(error) = reply.as_ref().err().and_then(from_sqlx) else { return reply };
            if connection.leave_if_read_only(error) {
                return Err(StoreError::not_sent(error.to_string()));
            }
            // The row cannot be read until its transaction commits, but someone is at work.
            if lock_timeout.is_some() && has_code(error, LOCK_NOT_AVAILABLE) {
                let (owner, fingerprint) = (Token([0; 16]), step.fingerprint);
                let unseen = Record { owner, fingerprint, state: State::Running };
                return Ok(Reply::Refused(Some(unseen)));
            }
            // A lost race, where the default isolation is stricter than READ COMMITTED.
            if !has_code(error, SERIALIZATION_FAILURE) || tries.next().is_none() {
                return reply;
            }
        }
    }

    fn is_postgres(&self) -> bool {
        true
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
        let rows = self.connections.run(async |it| query.fetch_all(it).await).await?;
        let item = |row: &PgRow| {
            Ok((row.try_get::<&str, _>("id")?.into(), record(row)?.ok_or(StoreError::Unreadable)?))
        };
        Ok(Page::in_order(rows.iter().map(item).collect::<Result<_, StoreError>>()?, limit))
    }
}
