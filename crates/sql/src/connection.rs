//! Borrowing a connection, and giving it back clean or not at all.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, Executor, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use staunch_breaker::Permit;
use staunch_core::{Deadline, Failure, gate::Verdict};
use staunch_store::{HeldConnection, background};
use tokio::time::timeout;

use crate::{
    Backend, Database, Isolation,
    backend::{Mode, limit_statements},
    database::Server,
};

/// How long a rollback may take before its connection is closed instead.
const CLEAN_UP: Duration = Duration::from_secs(5);
/// How long a replica has to give a connection before the primary is asked.
const REPLICA_WAIT: Duration = Duration::from_secs(1);
/// A statement may outlive its deadline on the server by this, or by a tenth of the time left.
const SLACK: Duration = Duration::from_millis(20);

/// A connection inside a transaction. Dropping it rolls back in the background.
pub(crate) struct Borrowed<DB: Backend> {
    dirty: Dirty<DB>,
    /// What the server was last told, where `Some(None)` is no limit and `None` is not known.
    limit: Option<Option<Duration>>,
    /// Whether the transaction has ever replaced the server's own limit.
    limited: bool,
    own_limit: Option<Duration>,
    /// A call through the replica's breaker, which the first statement finishes.
    permit: Option<Permit>,
}

/// A connection that is closed if dropped, so that the pool never sees it in mid-transaction.
struct Dirty<DB: Backend> {
    connection: Option<HeldConnection<DB>>,
    reset: Option<&'static str>,
}

impl<DB: Backend> Borrowed<DB> {
    /// Borrows a connection and begins, from the replica if it suits and answers.
    /// It expects to be cut off when the current deadline ends.
    pub async fn open(database: &Database<DB>) -> sqlx::Result<Self> {
        let mode = database.mode;
        // A standby refuses serialisable transactions.
        if mode.read_only
            && mode.isolation != Some(Isolation::Serializable)
            && let Some((replica, circuit)) = &database.replica
            && let Ok(mut permit) = circuit.permit()
        {
            let half = Deadline::current().remaining().map_or(REPLICA_WAIT, |left| left / 2);
            if let Ok(Ok(mut open)) = timeout(half.min(REPLICA_WAIT), Self::on(replica, mode)).await
            {
                open.permit = Some(permit);
                return Ok(open);
            }
            permit.finish(Verdict::Unhealthy);
        }
        Self::on(&database.primary, mode).await
    }

    async fn on(server: &Server<DB>, mode: Mode) -> sqlx::Result<Self> {
        let connection = Some(server.connections.acquire().await?);
        let dirty = Dirty { connection, reset: DB::AFTER_READ_ONLY.filter(|_| mode.read_only) };
        let mut this = Self { dirty, limit: None, limited: false, own_limit: None, permit: None };
        // Not `get_or_try_init`, under which one stalled connection would hold up all the others.
        this.own_limit = match server.own_limit.get() {
            Some(known) => *known,
            None => {
                let learnt = DB::own_limit(this.get()).await?;
                let _ = server.own_limit.set(learnt);
                learnt
            }
        };
        let mut sql = DB::begin(mode);
        if let Some(limit) = this.new_limit() {
            sql = format!("{sql}; {limit}");
        }
        DB::TransactionManager::begin(this.get(), Some(AssertSqlSafe(sql).into_sql_str())).await?;
        Ok(this)
    }

    pub fn get(&mut self) -> &mut DB::Connection {
        self.dirty.connection.as_mut().expect("only a method that consumes `self` takes it")
    }

    pub async fn send(&mut self, sql: String) -> sqlx::Result<()> {
        DB::executor(self.get()).execute(AssertSqlSafe(sql)).await.map(drop)
    }

    /// The SQL that brings the server's limit in line with the current deadline, if it has drifted.
    /// The server counts from the start of each statement, so an old limit grows too long.
    pub fn new_limit(&mut self) -> Option<String> {
        let left = Deadline::current().remaining().filter(|_| DB::LIMITS_STATEMENTS);
        let wanted = [left, self.own_limit].into_iter().flatten().min();
        let told = if self.limited { self.limit } else { Some(self.own_limit) };
        let serves = match (told, wanted) {
            (Some(Some(told)), Some(wanted)) => {
                told >= wanted && told - wanted <= SLACK.max(wanted / 10)
            }
            (told, wanted) => told == Some(wanted),
        };
        if serves {
            return None;
        }
        (self.limit, self.limited) = (Some(wanted), true);
        Some(limit_statements(wanted))
    }

    /// Rolling back to a savepoint also undoes the limits that were set after it.
    pub fn forget_limit(&mut self) {
        self.limit = None;
    }

    /// Whether sqlx has this transaction, and no other, open. A nested sqlx transaction that is
    /// dropped while it begins rolls back the outer one too.
    pub fn is_intact(&mut self) -> bool {
        DB::TransactionManager::get_transaction_depth(self.get()) == 1
    }

    /// Tells the replica's breaker how the first statement went.
    pub fn settle(&mut self, failure: Option<Failure>) {
        if let Some(mut permit) = self.permit.take() {
            permit.finish(Verdict::of(failure));
        }
    }

    pub async fn commit(&mut self) -> sqlx::Result<()> {
        DB::TransactionManager::commit(self.get()).await
    }

    /// Gives back a connection whose transaction has committed.
    pub fn release(mut self) {
        if self.dirty.reset.is_none() {
            self.dirty.connection = None;
        }
    }

    /// The server is no longer the primary, so the pool is to make new connections.
    pub fn leave_server(&mut self) {
        self.dirty.connection.iter_mut().for_each(HeldConnection::leave_server);
    }

    /// Closes the connection, which ends its transaction as soon as the server notices.
    pub fn close(mut self) {
        drop(self.take());
    }

    /// Starts the rollback. The future only waits for it.
    pub fn roll_back(mut self) -> impl Future<Output = ()> + use<DB> {
        let task = background::spawn(self.take().clean());
        async { drop(task.await) }
    }

    fn take(&mut self) -> Dirty<DB> {
        Dirty { connection: self.dirty.connection.take(), reset: self.dirty.reset }
    }
}

impl<DB: Backend> Drop for Borrowed<DB> {
    fn drop(&mut self) {
        if self.dirty.connection.is_some()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            background::spawn_on(&runtime, self.take().clean());
        }
    }
}

impl<DB: Backend> Dirty<DB> {
    async fn clean(mut self) {
        let Some(connection) = &mut self.connection else { return };
        let cleaning = async {
            // The first try may only read the error of a statement that was dropped.
            if roll_back::<DB>(connection).await.is_err() {
                roll_back::<DB>(connection).await?;
            }
            if let Some(reset) = self.reset {
                DB::executor(connection).execute(reset).await?;
            }
            Ok::<_, sqlx::Error>(())
        };
        if let Ok(Ok(())) = timeout(CLEAN_UP, cleaning).await {
            self.connection = None;
        }
    }
}

async fn roll_back<DB: Backend>(connection: &mut DB::Connection) -> sqlx::Result<()> {
    // Waits out whatever was dropped in flight, which may be the BEGIN itself.
    connection.ping().await?;
    while connection.is_in_transaction() {
        DB::TransactionManager::rollback(connection).await?;
    }
    Ok(())
}

impl<DB: Backend> Drop for Dirty<DB> {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close();
        }
    }
}
