//! The store on MySQL, MariaDB and SQLite.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use sqlx::Pool;
use staunch_core::{Class, Classify};
use staunch_store::{
    AnyTransaction,
    background::Daemon,
    batch::{Batcher, Carrier, Joined},
    portable::{InTransaction, Session, Table},
    statement,
};

use super::{
    LARGEST_SHARED, TRIES, Unsent, downcast, held_by_another, keeps_changing, patience, purge,
    rows::{self, Found, RecordTable, Write},
    transaction::Records,
};
use crate::store::{Action, Page, Record, RecordId, Reply, Step, Store, StoreError, async_trait};

/// The pauses of a claim whose row is held, in milliseconds. Another step holds it only briefly.
const WAITS_FOR_HOLDER: [u64; 3] = [2, 8, 20];

/// The store on MySQL or MariaDB.
#[cfg(feature = "mysql")]
pub type MySqlStore = SqlStore<sqlx::MySql>;
/// The store on SQLite, which makes one process durable with no server.
#[cfg(feature = "sqlite")]
pub type SqliteStore = SqlStore<sqlx::Sqlite>;

/// Keeps records in the table `staunch_idempotency` of MySQL, MariaDB or SQLite. Clones share their
/// connections, and steps that wait at the same moment share a statement.
///
/// While a clone lives, a task deletes expired rows once a minute. To write a record in the same
/// transaction as its effect, see [`Idempotency::claim_in`](crate::Idempotency::claim_in).
pub struct SqlStore<DB: RecordTable> {
    table: Table,
    reads: Arc<Batcher<Reads<DB>>>,
    writes: Arc<Batcher<Writes<DB>>>,
    purger: Arc<Daemon>,
}

impl<DB: RecordTable> SqlStore<DB> {
    /// The SQL that creates the table, for your own migration tool.
    pub const MIGRATION: &str = DB::MIGRATION;

    /// [`new`](Self::new) on a pool with sqlx's default settings.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, StoreError> {
        Self::new(Pool::connect(url.as_ref()).await?).await
    }

    /// Creates the table if it is missing. If it is there, the user needs only to read and write it.
    pub async fn new(pool: Pool<DB>) -> Result<Self, StoreError> {
        let table = DB::open(pool, DB::migration()).await?;
        let reads = Batcher::new(Reads(table.clone(), PhantomData));
        let writes = Batcher::new(Writes(table.clone(), PhantomData));
        let store = Self { table, reads, writes, purger: Arc::default() };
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

    async fn read(&self, id: &RecordId, step: &Step) -> Result<Found, StoreError> {
        let mut unsent = Unsent::of(step);
        // No transaction writes a record that is running under another owner.
        let may_be_held =
            !matches!(step.action, Action::Read | Action::Renew { .. } | Action::Complete(_));
        let found = send(&self.reads, || (id.clone(), may_be_held), step, true).await;
        unsent.stop_waiting();
        found.map_err(|error| match error {
            StoreError::Backend(cause) => StoreError::NotSent(cause),
            error => error,
        })?
    }
}

async fn purge_batch(table: Table) -> Result<u64, StoreError> {
    let find = "SELECT id FROM staunch_idempotency WHERE expires <= {now} LIMIT $1";
    let delete = "DELETE FROM staunch_idempotency WHERE id IN ($1) AND expires + 0 <= {now}";
    table.delete_found(statement!(find, purge::BATCH), |ids| statement!(delete, ids)).await
}

/// Sends one request for `step`, in company if it may have any.
async fn send<C: Carrier>(
    batcher: &Arc<Batcher<C>>,
    request: impl Fn() -> C::Step,
    step: &Step,
    may_share: bool,
) -> Result<C::Answer, StoreError> {
    let alone = || async {
        let (request, carrier) = (request(), batcher.carrier());
        let connection = tokio::select! {
            biased;
            connection = carrier.connection() => connection?,
            () = patience(step) => return Err(StoreError::not_sent(sqlx::Error::PoolTimedOut)),
        };
        let answer = carrier.send(connection, vec![request]).await?.and_then(|mut it| it.pop());
        answer.ok_or_else(|| StoreError::not_sent("another transaction holds the record"))
    };
    if !may_share {
        return alone().await;
    }
    match batcher.join(&request, patience(step)).await? {
        Joined::First(turn) => turn.during(alone()).await,
        Joined::Answered(answer) => Ok(answer),
        Joined::Refused => alone().await,
    }
}

struct Reads<DB>(Table, PhantomData<fn(DB)>);

impl<DB: RecordTable> Carrier for Reads<DB> {
    type Step = (RecordId, bool);
    type Answer = Result<Found, StoreError>;
    type Connection = Box<dyn Session>;

    async fn connection(&self) -> Result<Self::Connection, StoreError> {
        self.0.session().await
    }

    async fn send(
        &self,
        mut session: Self::Connection,
        ids: Vec<Self::Step>,
    ) -> Result<Option<Vec<Self::Answer>>, StoreError> {
        rows::read::<DB>(&mut *session, &ids).await.map(Some)
    }
}

struct Writes<DB>(Table, PhantomData<fn(DB)>);

impl<DB: RecordTable> Carrier for Writes<DB> {
    type Step = (Write, Unsent);
    type Answer = bool;
    type Connection = Box<dyn Session>;

    async fn connection(&self) -> Result<Self::Connection, StoreError> {
        self.0.session().await
    }

    async fn send(
        &self,
        mut session: Self::Connection,
        steps: Vec<Self::Step>,
    ) -> Result<Option<Vec<bool>>, StoreError> {
        let sent = |(write, mut unsent): Self::Step| {
            unsent.stop_waiting();
            write
        };
        let is_conflict = |error: &sqlx::Error| error.class() == Class::Conflict;
        match rows::write::<DB>(&mut *session, steps.into_iter().map(sent).collect()).await {
            // On SQLite the write is a statement of its own, and may have been made before the error.
            Err(error)
                if DB::READ_UNCOMMITTED.is_some()
                    && error.downcast_ref().is_some_and(is_conflict) =>
            {
                Ok(None)
            }
            written => written.map(Some),
        }
    }
}

#[async_trait]
impl<DB: RecordTable> Store for SqlStore<DB> {
    async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        self.keep_purging();
        let mut pauses = WAITS_FOR_HOLDER.into_iter();
        for _ in 0..TRIES {
            let found = self.read(id, step).await?;
            let (write, reply) = found.advance(id, step);
            let Some(write) = write else { return Ok(reply) };
            if found.is_held
                && let Action::Claim { .. } = step.action
            {
                let Some(pause) = pauses.next() else { return Ok(held_by_another(step)) };
                tokio::time::sleep(Duration::from_millis(pause)).await;
                continue;
            }
            let may_share = write.bytes <= LARGEST_SHARED && !found.is_held;
            if send(&self.writes, || (write.clone(), Unsent::of(step)), step, may_share).await? {
                return Ok(reply);
            }
        }
        Err(keeps_changing())
    }

    async fn in_doubt(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<(RecordId, Record)>, StoreError> {
        // IDs are ASCII below DEL.
        let (end, most) = (format!("{prefix}\x7f"), i64::try_from(limit).unwrap_or(i64::MAX));
        let page =
            statement!(include_str!("in_doubt.sql"), prefix, &*end, cursor.unwrap_or(""), most);
        let mut items = Vec::new();
        for row in self.table.run(&[page]).await? {
            let Found { entry, now, .. } = Found::of(&row)?;
            items.push((row.text(0)?.into(), entry.ok_or(StoreError::Unreadable)?.at(now)));
        }
        Ok(Page::in_order(items, limit))
    }
}

#[async_trait]
impl<DB: RecordTable> Records for DB {
    fn is_store(store: &dyn Store) -> bool {
        downcast::<SqlStore<DB>>(store).is_some()
    }

    async fn apply_in(
        _: &dyn Store,
        transaction: &mut dyn AnyTransaction<Database = Self>,
        id: &RecordId,
        step: &Step,
    ) -> Result<Reply, StoreError> {
        let session = &mut InTransaction(transaction);
        // A claim writes first. A locking read of a missing row would lock its neighbours' gap too.
        let mut guess = matches!(step.action, Action::Claim { .. }).then(Found::default);
        for _ in 0..TRIES {
            let found = match guess.take() {
                Some(no_row) => no_row,
                None => rows::read::<DB>(session, &[(id.clone(), false)]).await?.remove(0)?,
            };
            let (write, reply) = found.advance(id, step);
            let Some(write) = write else { return Ok(reply) };
            if rows::write::<DB>(session, vec![write]).await? == [true] {
                return Ok(reply);
            }
        }
        Err(keeps_changing())
    }
}

impl<DB: RecordTable> Clone for SqlStore<DB> {
    fn clone(&self) -> Self {
        let (reads, writes) = (self.reads.clone(), self.writes.clone());
        Self { table: self.table.clone(), reads, writes, purger: self.purger.clone() }
    }
}

impl<DB: RecordTable> fmt::Debug for SqlStore<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlStore").field(&DB::NAME).finish()
    }
}
