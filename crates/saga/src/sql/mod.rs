//! The store on MySQL, MariaDB and SQLite.
//!
//! MySQL cannot return what a statement changed, so each change is followed by a read.

use std::{fmt, marker::PhantomData, time::SystemTime};

use sqlx::Pool;
use staunch_core::BoxError;
use staunch_store::{
    AnyTransaction,
    portable::{Dialect, InTransaction, Migration, Row, Session, Statement, Table, Value},
    statement,
};

use crate::{
    start_in::Log,
    store::{Claim, Entry, Lease, Owner, Record, Status, Store, async_trait},
};

macro_rules! records_where {
    ($rest:literal) => {
        concat!("SELECT id, status, input, progress, reason, due FROM staunch_sagas WHERE saga = $1 AND ", $rest)
    };
}

macro_rules! one_where {
    ($rest:literal) => {
        concat!("SELECT 1 FROM staunch_sagas WHERE saga = $1 AND id = $2 AND ", $rest)
    };
}

/// The store on MySQL or MariaDB.
#[cfg(feature = "mysql")]
pub type MySqlStore = SqlStore<sqlx::MySql>;
/// The store on SQLite, which makes one process durable with no server.
#[cfg(feature = "sqlite")]
pub type SqliteStore = SqlStore<sqlx::Sqlite>;

pub trait SagaTable: Dialect {
    const MIGRATION: &str;
}

#[cfg(feature = "mysql")]
impl SagaTable for sqlx::MySql {
    const MIGRATION: &str = include_str!("mysql.sql");
}

#[cfg(feature = "sqlite")]
impl SagaTable for sqlx::Sqlite {
    const MIGRATION: &str = include_str!("sqlite.sql");
}

/// Logs sagas in the table `staunch_sagas` of MySQL, MariaDB or SQLite. Clones share their connections.
pub struct SqlStore<DB> {
    table: Table,
    database: PhantomData<fn(DB)>,
}

impl<DB: SagaTable> SqlStore<DB> {
    /// The SQL that creates the table, for your own migration tool.
    pub const MIGRATION: &str = DB::MIGRATION;

    /// [`new`](Self::new) on a pool with sqlx's default settings.
    pub async fn connect(url: impl AsRef<str>) -> sqlx::Result<Self> {
        Self::new(Pool::connect(url.as_ref()).await?).await
    }

    /// Creates the table if it is missing. If it is there, the user needs only to read and write it.
    pub async fn new(pool: Pool<DB>) -> sqlx::Result<Self> {
        let table =
            DB::open(pool, Migration { table: "staunch_sagas", sql: DB::MIGRATION }).await?;
        Ok(Self { table, database: PhantomData })
    }

    async fn records(&self, statements: &[Statement]) -> Result<Vec<Record>, BoxError> {
        self.table.run(statements).await?.iter().map(record).collect()
    }
}

fn record(row: &Row) -> Result<Record, BoxError> {
    let status = Status::named(row.text(1)?).ok_or("the saga has an unknown status")?;
    Ok(Record {
        id: row.text(0)?.into(),
        status,
        input: row.bytes(2)?.into(),
        // Damaged progress must park its own saga, and not fail the others' claim.
        progress: String::from_utf8_lossy(row.bytes(3)?).into(),
        reason: row.optional(4, Row::text)?.map(Into::into),
        parked_at: (status == Status::Parked).then_some(SystemTime::UNIX_EPOCH + row.time(5)?),
    })
}

async fn create(
    session: &mut dyn Session,
    (saga, record, lease): (&str, &Record, Lease),
) -> Result<bool, BoxError> {
    let (id, stamp, due) = (&*record.id, Value::new_stamp(), Value::after(lease.length));
    for sql in [include_str!("create.sql"), include_str!("replace.sql")] {
        let (input, progress) = (&record.input[..], &*record.progress);
        let write = statement!(sql, saga, id, input, progress, lease.owner, due.clone(), stamp);
        let is_written = statement!(one_where!("stamp = $3 {for_update}"), saga, id, stamp);
        if !session.run(&[write, is_written]).await?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn read(session: &mut dyn Session, saga: &str, id: &str) -> Result<Option<Record>, BoxError> {
    let rows = session.run(&[statement!(records_where!("id = $2 {for_update}"), saga, id)]).await?;
    rows.first().map(record).transpose()
}

#[async_trait]
impl<DB: SagaTable> Store for SqlStore<DB> {
    async fn create(&self, saga: &str, record: &Record, lease: Lease) -> Result<bool, BoxError> {
        create(&mut *self.table.session().await?, (saga, record, lease)).await
    }

    async fn read(&self, saga: &str, id: &str) -> Result<Option<Record>, BoxError> {
        read(&mut *self.table.session().await?, saga, id).await
    }

    async fn write(
        &self,
        saga: &str,
        id: &str,
        owner: Owner,
        entry: Entry<'_>,
    ) -> Result<bool, BoxError> {
        let Entry { number, status, progress, reason, due_in } = entry;
        let (sql, due) = (include_str!("write.sql"), due_in.map(Value::after));
        let write = statement!(sql, saga, id, owner, number, status.name(), progress, reason, due);
        let is_written =
            statement!(one_where!("owner = $3 AND entries = $4"), saga, id, owner, number);
        Ok(!self.table.run(&[write, is_written]).await?.is_empty())
    }

    async fn renew(&self, saga: &str, id: &str, lease: Lease) -> Result<bool, BoxError> {
        let renew = statement!(
            include_str!("renew.sql"),
            saga,
            id,
            lease.owner,
            Value::after(lease.length)
        );
        let is_owner = statement!(one_where!("owner = $3"), saga, id, lease.owner);
        Ok(!self.table.run(&[renew, is_owner]).await?.is_empty())
    }

    async fn claim(
        &self,
        saga: &str,
        which: Claim<'_>,
        lease: Lease,
    ) -> Result<Vec<Record>, BoxError> {
        let (ids, status) = match which {
            Claim::IfDue(id) => (Value::list([id]), Status::Active),
            Claim::Parked(id) => (Value::list([id]), Status::Parked),
            Claim::Due { most, mark, others_after } => {
                let due = statement!(include_str!("due.sql"), saga, most, mark, others_after);
                let Some(ids) = Value::ids(&self.table.run(&[due]).await?)? else {
                    return Ok(Vec::new());
                };
                (ids, Status::Active)
            }
        };
        let (sql, due, stamp) =
            (include_str!("claim.sql"), Value::after(lease.length), Value::new_stamp());
        let claim = statement!(sql, saga, ids.clone(), status.name(), lease.owner, due, stamp);
        self.records(&[
            claim,
            statement!(records_where!("id IN ($2) AND stamp = $3"), saga, ids, stamp),
        ])
        .await
    }

    async fn parked(&self, saga: &str, after: &str, limit: u32) -> Result<Vec<Record>, BoxError> {
        let page = records_where!("status = 'parked' AND id > $2 ORDER BY id LIMIT $3");
        self.records(&[statement!(page, saga, after, limit)]).await
    }

    async fn purge(&self, saga: &str, limit: u32) -> Result<u64, BoxError> {
        let find = statement!(include_str!("expired.sql"), saga, limit);
        Ok(self
            .table
            .delete_found(find, |ids| statement!(include_str!("purge.sql"), saga, ids))
            .await?)
    }
}

#[async_trait]
impl<DB: SagaTable> Log for DB {
    type Store = SqlStore<DB>;

    async fn create_in(
        _: &Self::Store,
        transaction: &mut dyn AnyTransaction<Database = Self>,
        new: (&str, &Record, Lease),
    ) -> Result<bool, BoxError> {
        create(&mut InTransaction(transaction), new).await
    }

    async fn read_in(
        _: &Self::Store,
        transaction: &mut dyn AnyTransaction<Database = Self>,
        saga: &str,
        id: &str,
    ) -> Result<Option<Record>, BoxError> {
        read(&mut InTransaction(transaction), saga, id).await
    }
}

impl<DB> Clone for SqlStore<DB> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), database: PhantomData }
    }
}

impl<DB: SagaTable> fmt::Debug for SqlStore<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlStore").field(&DB::NAME).finish()
    }
}
