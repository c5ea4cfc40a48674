//! The store on Postgres.

use sqlx::{FromRow, PgPool, postgres::PgRow, query};
use staunch_core::BoxError;
use staunch_store::{
    StoreError,
    postgres::{Query, Schema, Table},
    sqlstate::has_code,
};

use crate::store::{Claim, Entry, Lease, Owner, Record, Status, Store, async_trait};

const SCHEMA: Schema =
    Schema { table: "staunch_sagas", lock: *b"staunch2", versions: &[PostgresStore::MIGRATION] };

/// Logs sagas in the table `staunch_sagas`. Clones share the pool.
#[derive(Clone, Debug)]
pub struct PostgresStore {
    table: Table,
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
        Ok(Self { table: Table::open(pool, &SCHEMA).await? })
    }

    /// Runs a statement that gives a row for each that it changed, and says how many there were.
    async fn change(&self, query: Query<'_>) -> Result<u64, StoreError> {
        Ok(self.table.fetch(query).await?.len() as u64)
    }
}

fn record(row: &PgRow) -> Result<Record, BoxError> {
    let (id, status, input, progress, reason): (_, &str, _, _, _) = FromRow::from_row(row)?;
    let known = [Status::Active, Status::Parked, Status::Done, Status::Undone];
    let status = known.into_iter().find(|known| known.name() == status);
    Ok(Record {
        id,
        status: status.ok_or("the saga has an unknown status")?,
        input,
        progress,
        reason,
    })
}

#[async_trait]
impl Store for PostgresStore {
    async fn create(&self, saga: &str, record: &Record, lease: Lease) -> Result<bool, BoxError> {
        let create = query(include_str!("create.sql")).bind(saga).bind(&record.id);
        let create = create.bind(lease.owner.0).bind(lease.length.as_secs_f64());
        match self.change(create.bind(&record.input).bind(&record.progress)).await {
            Ok(created) => Ok(created > 0),
            Err(error) if lost_race(&error) && self.read(saga, &record.id).await?.is_some() => {
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn read(&self, saga: &str, id: &str) -> Result<Option<Record>, BoxError> {
        let read = query(include_str!("read.sql")).bind(saga).bind(id);
        self.table.fetch(read).await?.first().map(record).transpose()
    }

    async fn write(
        &self,
        saga: &str,
        id: &str,
        owner: Owner,
        entry: Entry<'_>,
    ) -> Result<bool, BoxError> {
        let write = query(include_str!("write.sql")).bind(saga).bind(id).bind(owner.0);
        let write = write.bind(i64::from(entry.number)).bind(entry.status.name());
        let write = write.bind(entry.progress).bind(entry.reason).bind(entry.window.as_secs_f64());
        Ok(self.change(write).await? > 0)
    }

    async fn renew(&self, saga: &str, id: &str, lease: Lease) -> Result<bool, BoxError> {
        let renew = query(include_str!("renew.sql")).bind(saga).bind(id).bind(lease.owner.0);
        Ok(self.change(renew.bind(lease.length.as_secs_f64())).await? > 0)
    }

    async fn claim(
        &self,
        saga: &str,
        which: Claim<'_>,
        lease: Lease,
    ) -> Result<Option<Record>, BoxError> {
        let claim = |sql: &'static str| {
            query(sql).bind(saga).bind(lease.owner.0).bind(lease.length.as_secs_f64())
        };
        let one =
            |id, status: Status| claim(include_str!("claim.sql")).bind(id).bind(status.name());
        let claim = match which {
            Claim::AnyAbandoned => claim(include_str!("claim_any.sql")),
            Claim::Abandoned(id) => one(id, Status::Active),
            Claim::Parked(id) => one(id, Status::Parked),
        };
        match self.table.fetch(claim).await {
            Err(error) if lost_race(&error) => Ok(None),
            rows => rows?.first().map(record).transpose(),
        }
    }

    async fn parked(
        &self,
        saga: &str,
        after: &str,
        limit: u32,
    ) -> Result<Vec<(String, Option<String>)>, BoxError> {
        let page = query(include_str!("parked.sql")).bind(saga).bind(after);
        let page = page.bind(i64::from(limit));
        Ok(self.table.fetch(page).await?.iter().map(FromRow::from_row).collect::<Result<_, _>>()?)
    }

    async fn purge(&self, saga: &str, limit: u32) -> Result<u64, BoxError> {
        let purge = query(include_str!("purge.sql")).bind(saga).bind(i64::from(limit));
        Ok(self.change(purge).await?)
    }
}

/// Where the default isolation is stricter than READ COMMITTED, the loser of a race gets an error.
fn lost_race(error: &StoreError) -> bool {
    error.downcast_ref().is_some_and(|error| has_code(error, "40001"))
}
