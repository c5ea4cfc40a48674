//! Borrowing a connection, and giving it back clean or not at all.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, Connection, Executor, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use staunch_breaker::Permit;
use staunch_core::{
    Deadline, Failure,
    nested::{OpenTransaction, View},
};
use staunch_store::{HeldConnection, background};
use tokio::time::timeout;

use crate::{
    Backend, Database, Isolation, backend::Mode, database::Server, limit::StatementLimit, replica,
    text::Effects,
};

/// A connection inside a transaction. Dropping it rolls back in the background.
pub(crate) struct Borrowed<DB: Backend> {
    dirty: Dirty<DB>,
    pub limit: StatementLimit,
    pub receipt: Option<DB::Receipt>,
    /// The table in which it can leave a mark.
    pub marks: Option<Arc<str>>,
    /// Whether a statement's own words say that it may have written.
    pub has_written: bool,
    /// How deep sqlx takes the transaction to be. One that began by hand is unknown to sqlx until its
    /// connection is lent.
    depth: usize,
    /// A call through the replica's breaker, which the first statement finishes.
    pub permit: Option<Permit>,
}

/// A connection that is closed if dropped, so that the pool never sees it in mid-transaction.
struct Dirty<DB: Backend> {
    connection: Option<HeldConnection<DB>>,
    began_by_hand: bool,
    reset: Option<&'static str>,
}

impl<DB: Backend> Borrowed<DB> {
    /// Borrows a connection and begins, for a first statement with these effects.
    /// It expects to be cut off when the current deadline ends.
    pub async fn open(
        database: &Database<DB>,
        first: Effects,
    ) -> sqlx::Result<(Self, OpenTransaction)> {
        let (borrowed, view) = match replica::open(database).await {
            Some(on_replica) => on_replica,
            None => {
                let connection = database.primary.connections.acquire().await?;
                Self::begin(&database.primary, connection, database.mode, first).await?
            }
        };
        Ok((borrowed, OpenTransaction::begin(view)))
    }

    pub async fn begin(
        server: &Server<DB>,
        connection: HeldConnection<DB>,
        mode: Mode,
        first: Effects,
    ) -> sqlx::Result<(Self, View)> {
        let by_hand = DB::begins_by_hand(first.begins_with_write && !mode.read_only);
        let (silence, reset) =
            (connection.silence(), DB::AFTER_READ_ONLY.filter(|_| mode.read_only));
        let dirty = Dirty { connection: Some(connection), began_by_hand: by_hand, reset };
        let (limit, depth) = (StatementLimit::new(None), usize::from(!by_hand));
        let mut this = Self {
            dirty,
            limit,
            receipt: None,
            marks: None,
            has_written: false,
            depth,
            permit: None,
        };
        let begin = async {
            // Not `get_or_try_init`, under which one stalled connection would hold up all the others.
            let defaults = match server.defaults.get() {
                Some(known) => known,
                None => {
                    let learnt = DB::defaults(this.get(), server.is_replica).await?;
                    server.defaults.get_or_init(|| learnt)
                }
            };
            this.marks = defaults.marks.clone().filter(|_| !mode.read_only);
            this.limit = StatementLimit::new(defaults.limit);
            let mut sql = DB::begin(mode, defaults);
            sql.extend(this.new_limit().map(|limit| format!("; {limit}")));
            if by_hand {
                this.receipt = DB::begin_by_hand(this.held(), sql).await?;
            } else {
                DB::TransactionManager::begin(this.get(), Some(AssertSqlSafe(sql).into_sql_str()))
                    .await?;
            }
            Ok(mode.isolation.unwrap_or(defaults.isolation))
        };
        let isolation = unless_silent(silence, begin).await?;
        this.held().note_begun();
        // SQLite's writer has the only lock, so nothing can commit meanwhile.
        let is_latest =
            if DB::IS_EMBEDDED { !mode.read_only } else { isolation == Isolation::ReadCommitted };
        Ok((this, if is_latest { View::Latest } else { View::Snapshot }))
    }

    pub fn held(&mut self) -> &mut HeldConnection<DB> {
        self.dirty.connection.as_mut().expect("only a method that consumes `self` takes it")
    }

    pub fn get(&mut self) -> &mut DB::Connection {
        self.held()
    }

    /// Makes a request, and fails if the connection turns out to be silent.
    pub fn ask<'a, T, F: Future<Output = sqlx::Result<T>>>(
        &'a mut self,
        request: impl FnOnce(&'a mut DB::Connection) -> F,
    ) -> impl Future<Output = sqlx::Result<T>> {
        unless_silent(self.held().silence(), request(self.get()))
    }

    pub async fn send(&mut self, sql: String) -> sqlx::Result<()> {
        self.ask(|it| DB::executor(it).execute(AssertSqlSafe(sql))).await.map(drop)
    }

    /// The SQL that brings the server's limit in line with the current deadline, if it has drifted.
    pub fn new_limit(&mut self) -> Option<String> {
        self.limit.update(Deadline::current().remaining().filter(|_| DB::LIMITS_STATEMENTS))
    }

    /// Makes sure that sqlx knows of the transaction, so that one nested in it is a savepoint.
    pub async fn prepare_to_lend(&mut self) -> sqlx::Result<()> {
        if std::mem::replace(&mut self.depth, 1) == 0 {
            self.ask(|it| DB::TransactionManager::begin(it, Some(DB::NOTHING.into_sql_str())))
                .await?;
        }
        Ok(())
    }

    /// Prepares for statements that are not seen.
    pub async fn guard(&mut self) -> sqlx::Result<()> {
        let Some(sql) = DB::guard(self.marks.as_deref()) else { return Ok(()) };
        self.dirty.reset = DB::AFTER_GUARD;
        self.send(sql).await
    }

    /// Whether sqlx has this transaction, and no other, open. A nested sqlx transaction that is
    /// dropped while it begins rolls back the outer one too.
    pub fn is_intact(&mut self) -> bool {
        DB::TransactionManager::get_transaction_depth(self.get()) == self.depth
    }

    /// Tells the replica's breaker how the first statement went.
    pub fn settle(&mut self, failure: Option<Failure>) {
        if let Some(mut permit) = self.permit.take() {
            permit.conclude(failure);
        }
    }

    /// Commits. If that gives it a receipt, it has that before anything is sent.
    pub async fn commit(&mut self) -> sqlx::Result<()> {
        if let Some((sql, receipt)) = DB::commit(self.marks.clone().filter(|_| self.has_written)) {
            self.receipt = receipt;
            let committed = DB::executor(self.get()).execute(AssertSqlSafe(sql)).await;
            return committed.map(drop).map_err(DB::commit_failed);
        }
        match self.depth {
            0 => DB::executor(self.get()).execute("COMMIT").await.map(drop),
            _ => DB::TransactionManager::commit(self.get()).await,
        }
    }

    /// Gives back a connection whose transaction has committed.
    pub fn release(mut self) {
        if self.dirty.reset.is_none() {
            self.dirty.connection = None;
        }
    }

    /// Closes the connection, which ends its transaction as soon as the server notices.
    pub fn close(mut self, is_unanswered: bool) {
        let close = if is_unanswered { HeldConnection::abandon } else { HeldConnection::close };
        self.dirty.connection.take().into_iter().for_each(close);
    }

    /// Starts the rollback. The future only waits for it.
    pub fn roll_back(mut self) -> impl Future<Output = ()> + use<DB> {
        let task = background::spawn(self.take().clean());
        async { drop(task.await) }
    }

    fn take(&mut self) -> Dirty<DB> {
        Dirty { connection: self.dirty.connection.take(), ..self.dirty }
    }
}

pub(crate) async fn unless_silent<T>(
    silence: impl Future<Output = sqlx::Error>,
    reply: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    tokio::select! {
        biased;
        reply = reply => reply,
        error = silence => Err(error),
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
            if roll_back::<DB>(connection, self.began_by_hand).await.is_err() {
                roll_back::<DB>(connection, self.began_by_hand).await?;
            }
            if let Some(reset) = self.reset {
                DB::executor(connection).execute(reset).await?;
            }
            DB::confirm_in_step(connection).await
        };
        match timeout(DB::CLEAN_UP, cleaning).await {
            Ok(Ok(())) => self.connection = None,
            Ok(Err(_)) => {}
            Err(_) => self.connection.take().into_iter().for_each(HeldConnection::abandon),
        }
    }
}

async fn roll_back<DB: Backend>(
    connection: &mut DB::Connection,
    by_hand: bool,
) -> sqlx::Result<()> {
    // Waits out whatever was dropped in flight, which may be the BEGIN itself.
    connection.ping().await?;
    if connection.is_in_transaction() {
        DB::reopen_if_ended(connection).await;
    } else if by_hand {
        DB::executor(connection).execute(DB::ROLLBACK).await?;
    }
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
