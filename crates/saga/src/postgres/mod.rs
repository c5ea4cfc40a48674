//! The store on Postgres.

use sqlx::{PgPool, query, query_as};
use staunch_core::BoxError;

use crate::store::{Claim, Entry, Lease, Owner, Record, Status, Store, async_trait};

/// The key of the advisory lock that lets one process at a time migrate.
const MIGRATION_LOCK: i64 = i64::from_be_bytes(*b"staunch2");

/// Logs sagas in the table `staunch_sagas`. Clones share the pool.
#[derive(Clone, Debug)]
pub struct PostgresStore {
    pool: PgPool,
}

impl PostgresStore {
    /// The SQL that creates the table, for your own migration tool.
    pub const MIGRATION: &str = include_str!("migration.sql");

    /// [`new`](Self::new) on a pool with sqlx's default settings.
    pub async fn connect(url: impl AsRef<str>) -> sqlx::Result<Self> {
        Self::new(PgPool::connect(url.as_ref()).await?).await
    }

    /// Runs [`MIGRATION`](Self::MIGRATION) if the table is missing. If it is there, the role needs
    /// only to read and write it.
    pub async fn new(pool: PgPool) -> sqlx::Result<Self> {
        let missing = sqlx::query_scalar("SELECT to_regclass('staunch_sagas') IS NULL");
        if missing.fetch_one(&pool).await? {
            let mut tx = pool.begin().await?;
            query("SELECT pg_advisory_xact_lock($1)")
                .bind(MIGRATION_LOCK)
                .execute(&mut *tx)
                .await?;
            sqlx::Executor::execute(&mut *tx, Self::MIGRATION).await?;
            tx.commit().await?;
        }
        Ok(Self { pool })
    }
}

type Row = (String, String, Vec<u8>, String, Option<String>);

fn record((id, status, input, progress, reason): Row) -> Result<Record, BoxError> {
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
        match create.bind(&record.input).bind(&record.progress).execute(&self.pool).await {
            Ok(created) => Ok(created.rows_affected() > 0),
            Err(error) if lost_race(&error) && self.read(saga, &record.id).await?.is_some() => {
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn read(&self, saga: &str, id: &str) -> Result<Option<Record>, BoxError> {
        let read = query_as(include_str!("read.sql")).bind(saga).bind(id);
        read.fetch_optional(&self.pool).await?.map(record).transpose()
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
        Ok(write.execute(&self.pool).await?.rows_affected() > 0)
    }

    async fn renew(&self, saga: &str, id: &str, lease: Lease) -> Result<bool, BoxError> {
        let renew = query(include_str!("renew.sql")).bind(saga).bind(id).bind(lease.owner.0);
        Ok(renew.bind(lease.length.as_secs_f64()).execute(&self.pool).await?.rows_affected() > 0)
    }

    async fn claim(
        &self,
        saga: &str,
        which: Claim<'_>,
        lease: Lease,
    ) -> Result<Option<Record>, BoxError> {
        let claim = |sql: &'static str| {
            query_as(sql).bind(saga).bind(lease.owner.0).bind(lease.length.as_secs_f64())
        };
        let one =
            |id, status: Status| claim(include_str!("claim.sql")).bind(id).bind(status.name());
        let claim = match which {
            Claim::AnyAbandoned => claim(include_str!("claim_any.sql")),
            Claim::Abandoned(id) => one(id, Status::Active),
            Claim::Parked(id) => one(id, Status::Parked),
        };
        match claim.fetch_optional(&self.pool).await {
            Err(error) if lost_race(&error) => Ok(None),
            row => row?.map(record).transpose(),
        }
    }

    async fn parked(
        &self,
        saga: &str,
        after: &str,
        limit: u32,
    ) -> Result<Vec<(String, Option<String>)>, BoxError> {
        let page = query_as(include_str!("parked.sql")).bind(saga).bind(after);
        Ok(page.bind(i64::from(limit)).fetch_all(&self.pool).await?)
    }

    async fn purge(&self, saga: &str, limit: u32) -> Result<u64, BoxError> {
        let purge = query(include_str!("purge.sql")).bind(saga).bind(i64::from(limit));
        Ok(purge.execute(&self.pool).await?.rows_affected())
    }
}

/// Where the default isolation is stricter than READ COMMITTED, the loser of a race gets an error.
fn lost_race(error: &sqlx::Error) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == "40001")
}
