//! The store on Postgres.

mod changes;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use changes::{Change, Start, Write, is_applied};
use sqlx::{FromRow, PgPool, Postgres, postgres::PgRow, query};
use staunch_core::BoxError;
use staunch_store::{
    AnyTransaction, StoreError,
    postgres::{Batcher, Query, Schema, Table},
    sqlstate::has_code,
};

use crate::{
    start_in::Log,
    store::{Claim, Entry, Lease, Owner, Record, Status, Store, async_trait},
};

const SCHEMA: Schema =
    Schema { table: "staunch_sagas", lock: *b"staunch2", versions: &[PostgresStore::MIGRATION] };

/// Logs sagas in the table `staunch_sagas`. Clones share the pool.
#[derive(Clone, Debug)]
pub struct PostgresStore {
    table: Table,
    starts: Arc<Batcher<Change<Start>>>,
    writes: Arc<Batcher<Change<Write>>>,
}

impl PostgresStore {
    /// The SQL that creates the table, for your own migration tool.
    pub const MIGRATION: &str = include_str!("migration.sql");

    /// [`new`](Self::new) on a pool with sqlx's default settings.
    pub async fn connect(url: impl AsRef<str>) -> sqlx::Result<Self> {
        Self::new(PgPool::connect(url.as_ref()).await?).await
    }

    /// Creates the table if it is missing, or upgrades it. If it is up to date, the role needs
    /// only to read and write it.
    pub async fn new(pool: PgPool) -> sqlx::Result<Self> {
        let table = Table::open(pool, &SCHEMA).await?;
        Ok(Self {
            starts: Change::batcher(&table),
            writes: Change::batcher(&table.urgent()),
            table,
        })
    }
}

fn read(saga: &str, id: &str) -> Query<'static> {
    query(include_str!("read.sql")).bind(saga).bind(id)
}

fn record(row: &PgRow) -> Result<Record, BoxError> {
    let (id, status, input, progress, reason, parked_at): (_, &str, _, _, _, Option<f64>) =
        FromRow::from_row(row)?;
    let status = Status::named(status).ok_or("the saga has an unknown status")?;
    let parked_at = parked_at.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let parked_at = parked_at.map(|since_1970| SystemTime::UNIX_EPOCH + since_1970);
    Ok(Record { id, status, input, progress, reason, parked_at })
}

#[async_trait]
impl Store for PostgresStore {
    async fn create(&self, saga: &str, record: &Record, lease: Lease) -> Result<bool, BoxError> {
        match Change::start(saga, record, lease).send(&self.table, &self.starts).await {
            Ok(created) => Ok(created),
            Err(error) if lost_race(&error) && self.read(saga, &record.id).await?.is_some() => {
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn read(&self, saga: &str, id: &str) -> Result<Option<Record>, BoxError> {
        self.table.fetch(read(saga, id)).await?.first().map(record).transpose()
    }

    async fn write(
        &self,
        saga: &str,
        id: &str,
        owner: Owner,
        entry: Entry<'_>,
    ) -> Result<bool, BoxError> {
        Ok(Change::write(saga, id, owner, entry).send(&self.table.urgent(), &self.writes).await?)
    }

    async fn renew(&self, saga: &str, id: &str, lease: Lease) -> Result<bool, BoxError> {
        let renew = query(include_str!("renew.sql")).bind(saga).bind(id).bind(lease.owner.0);
        Ok(!self.table.urgent().fetch(renew.bind(lease.length.as_secs_f64())).await?.is_empty())
    }

    async fn claim(
        &self,
        saga: &str,
        which: Claim<'_>,
        lease: Lease,
    ) -> Result<Vec<Record>, BoxError> {
        let claim = |sql: &'static str| {
            query(sql).bind(saga).bind(lease.owner.0).bind(lease.length.as_secs_f64())
        };
        let one =
            |id, status: Status| claim(include_str!("claim.sql")).bind(id).bind(status.name());
        let claim = match which {
            Claim::Due { most, mark, others_after } => claim(include_str!("claim_due.sql"))
                .bind(i64::from(most))
                .bind(mark)
                .bind(others_after.as_secs_f64()),
            Claim::IfDue(id) => one(id, Status::Active),
            Claim::Parked(id) => one(id, Status::Parked),
        };
        match self.table.fetch(claim).await {
            Err(error) if lost_race(&error) => Ok(Vec::new()),
            rows => rows?.iter().map(record).collect(),
        }
    }

    async fn parked(&self, saga: &str, after: &str, limit: u32) -> Result<Vec<Record>, BoxError> {
        let page = query(include_str!("parked.sql")).bind(saga).bind(after);
        let page = page.bind(i64::from(limit));
        self.table.fetch(page).await?.iter().map(record).collect()
    }

    async fn purge(&self, saga: &str, limit: u32) -> Result<u64, BoxError> {
        let purge = query(include_str!("purge.sql")).bind(saga).bind(i64::from(limit));
        Ok(self.table.fetch(purge).await?.len() as u64)
    }
}

#[async_trait]
impl Log for Postgres {
    type Store = PostgresStore;

    async fn create_in(
        store: &PostgresStore,
        transaction: &mut dyn AnyTransaction<Database = Self>,
        (saga, record, lease): (&str, &Record, Lease),
    ) -> Result<bool, BoxError> {
        let create = Change::start(saga, record, lease).alone();
        Ok(is_applied(&store.table.fetch_in(transaction, create).await?)?)
    }

    async fn read_in(
        store: &PostgresStore,
        transaction: &mut dyn AnyTransaction<Database = Self>,
        saga: &str,
        id: &str,
    ) -> Result<Option<Record>, BoxError> {
        store.table.fetch_in(transaction, read(saga, id)).await?.first().map(record).transpose()
    }
}

/// Where the default isolation is stricter than READ COMMITTED, the loser of a race gets an error.
fn lost_race(error: &StoreError) -> bool {
    error.downcast_ref().is_some_and(|error| has_code(error, "40001"))
}
