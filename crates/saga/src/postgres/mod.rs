//! The store on Postgres.

use sqlx::{PgPool, Postgres, postgres::PgArguments, query, query::Query, query_as};
use staunch_core::BoxError;
use staunch_store::{Connections, postgres::Schema, sqlstate::has_code};

use crate::store::{Claim, Entry, Lease, Owner, Record, Status, Store, async_trait};

const SCHEMA: Schema =
    Schema { table: "staunch_sagas", lock: *b"staunch2", versions: &[PostgresStore::MIGRATION] };

/// Logs sagas in the table `staunch_sagas`. Clones share the pool.
#[derive(Clone, Debug)]
pub struct PostgresStore {
    connections: Connections<Postgres>,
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
        SCHEMA.migrate(&pool).await?;
        Ok(Self { connections: Connections::new(pool) })
    }

    /// Runs a statement, and says how many rows it changed.
    async fn change(&self, query: Query<'_, Postgres, PgArguments>) -> sqlx::Result<u64> {
        Ok(self.connections.run(async |it| query.execute(it).await).await?.rows_affected())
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
        match self.change(create.bind(&record.input).bind(&record.progress)).await {
            Ok(created) => Ok(created > 0),
            Err(error) if lost_race(&error) && self.read(saga, &record.id).await?.is_some() => {
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn read(&self, saga: &str, id: &str) -> Result<Option<Record>, BoxError> {
        let read = query_as(include_str!("read.sql")).bind(saga).bind(id);
        self.connections
            .run(async |it| read.fetch_optional(it).await)
            .await?
            .map(record)
            .transpose()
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
            query_as(sql).bind(saga).bind(lease.owner.0).bind(lease.length.as_secs_f64())
        };
        let one =
            |id, status: Status| claim(include_str!("claim.sql")).bind(id).bind(status.name());
        let claim = match which {
            Claim::AnyAbandoned => claim(include_str!("claim_any.sql")),
            Claim::Abandoned(id) => one(id, Status::Active),
            Claim::Parked(id) => one(id, Status::Parked),
        };
        match self.connections.run(async |it| claim.fetch_optional(it).await).await {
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
        let page = page.bind(i64::from(limit));
        Ok(self.connections.run(async |it| page.fetch_all(it).await).await?)
    }

    async fn purge(&self, saga: &str, limit: u32) -> Result<u64, BoxError> {
        let purge = query(include_str!("purge.sql")).bind(saga).bind(i64::from(limit));
        Ok(self.change(purge).await?)
    }
}

/// Where the default isolation is stricter than READ COMMITTED, the loser of a race gets an error.
fn lost_race(error: &sqlx::Error) -> bool {
    has_code(error, "40001")
}
