//! The lazy transaction.

use std::fmt;

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{Execute, Executor, Pool};
use staunch_core::{Class, Deadline, Failure, Stop, deadline::within_current};
use staunch_store::sqlstate::is_read_only;

use crate::{
    Backend, Database, Fault,
    connection::Borrowed,
    error::{failure_before_commit, stopped},
};

/// A transaction that borrows a connection at its first statement. `&mut tx` is a sqlx executor.
///
/// Once a statement fails, or is dropped before it answers, every later one fails with
/// [`Fault::Aborted`], and so does the commit. Use a [`savepoint`](Self::savepoint) to go on.
///
/// # Cancel safety
/// Dropping it, at any await, rolls back. Its connection returns to the pool clean, or is closed.
#[must_use = "a transaction that is dropped rolls back"]
pub struct Transaction<DB: Backend> {
    pub(crate) database: Database<DB>,
    pub(crate) deadline: Deadline,
    pub(crate) borrowed: Option<Borrowed<DB>>,
    /// Set before each statement and cleared by its answer, so that a dropped one leaves it set.
    pub(crate) aborted: bool,
    /// The failure since the last statement that succeeded, which tells the runner what to do.
    pub(crate) cause: Option<Failure>,
    /// Whether the real connection has been lent since the last statement.
    lent: bool,
    pub(crate) savepoints: u64,
    /// The savepoint to roll back to before anything else is sent.
    pub(crate) rewind: Option<u64>,
    pub(crate) hooks: Vec<Hook>,
    /// Whether its ending is someone else's to report.
    pub(crate) handed_over: bool,
}

pub(crate) struct Hook {
    /// The lock is never taken. It makes the transaction `Sync`, as sqlx's own is.
    pub work: tokio::sync::Mutex<BoxFuture<'static, ()>>,
    pub even_in_doubt: bool,
}

impl<DB: Backend> Transaction<DB> {
    pub(crate) fn new(database: Database<DB>) -> Self {
        Self {
            deadline: database.timeout.map_or_else(Deadline::never, Deadline::after),
            database,
            borrowed: None,
            aborted: false,
            cause: None,
            lent: false,
            savepoints: 0,
            rewind: None,
            hooks: Vec::new(),
            handed_over: false,
        }
    }

    /// Whether it has borrowed a connection.
    pub fn has_begun(&self) -> bool {
        self.borrowed.is_some()
    }

    /// The primary's pool.
    pub fn pool(&self) -> &Pool<DB> {
        self.database.pool()
    }

    /// The real connection, inside the transaction, borrowed now if need be.
    ///
    /// The transaction does not see what you run on it. Pass its errors through
    /// [`note`](Self::note) if [`Database::run`] is to retry them.
    pub async fn connection(&mut self) -> sqlx::Result<&mut DB::Connection> {
        let deadline = self.deadline.clone();
        let ready = deadline.run(self.ready()).await.map(|ready| ready.map(drop));
        self.answered(ready)?;
        self.lent = true;
        self.borrowed.as_mut().map(Borrowed::get).ok_or_else(|| Fault::Aborted.into())
    }

    /// Runs an update that is guarded by a version, and says how many rows it changed.
    ///
    /// # Errors
    /// [`Fault::Conflict`] if it matched no row, which [`Database::run`] retries from a fresh read.
    pub async fn update_versioned<'q>(
        &mut self,
        update: impl Execute<'q, DB> + 'q,
    ) -> sqlx::Result<u64> {
        match DB::rows_affected(&self.execute(update).await?) {
            0 => Err(self.note(Fault::Conflict.into())),
            rows => Ok(rows),
        }
    }

    /// Tells [`Database::run`] of an error that the transaction did not see, and gives it back.
    pub fn note(&mut self, error: sqlx::Error) -> sqlx::Error {
        // A refusal to go on says less than the failure that caused it.
        if Fault::of(&error) != Some(Fault::Aborted) {
            self.cause = Some(failure_before_commit(&error));
        }
        if is_read_only(&error) && !self.database.mode.read_only {
            // The primary has been demoted, and a new connection may find its successor.
            self.borrowed.iter_mut().for_each(Borrowed::leave_server);
            self.cause = Some(Class::Transient.into());
        }
        error
    }

    /// Runs `hook` if the transaction commits, even if the caller has gone by then.
    ///
    /// Hooks run in order, after the connection is given back, for up to 30 s each. One that was
    /// added inside a savepoint is forgotten if that is rolled back.
    pub fn after_commit(&mut self, hook: impl Future<Output = ()> + Send + 'static) {
        self.hooks.push(Hook { work: hook.boxed().into(), even_in_doubt: false });
    }

    /// As [`after_commit`](Self::after_commit), but `hook` also runs if the commit is
    /// [`Fault::Uncertain`]. This suits work that is harmless if nothing changed.
    pub fn after_commit_or_doubt(&mut self, hook: impl Future<Output = ()> + Send + 'static) {
        self.hooks.push(Hook { work: hook.boxed().into(), even_in_doubt: true });
    }

    /// Rolls back, and waits for that within the current deadline.
    ///
    /// It never fails, because a connection that cannot roll back is closed. The `Result` matches
    /// sqlx's.
    pub async fn rollback(mut self) -> sqlx::Result<()> {
        if let Some(borrowed) = self.borrowed.take() {
            self.handed_over = true;
            self.database.report("rolled_back");
            let _ = within_current(borrowed.roll_back()).await;
        }
        Ok(())
    }

    /// Does all that must come before a statement. The transaction is then aborted until
    /// [`answered`](Self::answered). Call it under the transaction's deadline.
    pub(crate) async fn ready(&mut self) -> sqlx::Result<&mut Borrowed<DB>> {
        let mut aborted = std::mem::replace(&mut self.aborted, true);
        if let (Some(savepoint), Some(borrowed)) = (self.rewind.take(), &mut self.borrowed) {
            borrowed.forget_limit();
            let name = format!("SAVEPOINT staunch_{savepoint}");
            borrowed.send(format!("ROLLBACK TO {name}; RELEASE {name}")).await?;
            aborted = false;
        }
        if aborted || self.borrowed.as_mut().is_some_and(|borrowed| !borrowed.is_intact()) {
            return Err(Fault::Aborted.into());
        }
        match &mut self.borrowed {
            Some(borrowed) => {
                if std::mem::take(&mut self.lent) && !DB::is_still_open(borrowed.get()).await {
                    return Err(Fault::Aborted.into());
                }
                if let Some(limit) = borrowed.new_limit() {
                    borrowed.send(limit).await?;
                }
                Ok(borrowed)
            }
            none => Ok(none.insert(Borrowed::open(&self.database).await?)),
        }
    }

    /// Records how something that ran under the deadline ended.
    pub(crate) fn answered<T>(&mut self, result: Result<sqlx::Result<T>, Stop>) -> sqlx::Result<T> {
        let result = result.unwrap_or_else(|stop| Err(stopped(stop)));
        self.aborted = result.is_err();
        result.map_err(|error| self.note(error))
    }

    /// As [`answered`](Self::answered), for one of the user's own statements.
    pub(crate) fn statement_answered<T>(
        &mut self,
        result: Result<sqlx::Result<T>, Stop>,
    ) -> sqlx::Result<T> {
        let result = self.answered(result);
        self.cause.take_if(|_| result.is_ok());
        if let Some(borrowed) = &mut self.borrowed {
            borrowed.settle(self.cause);
        }
        result
    }
}

impl<DB: Backend> Drop for Transaction<DB> {
    fn drop(&mut self) {
        if !self.handed_over {
            self.database.report(if self.has_begun() { "rolled_back" } else { "unused" });
        }
    }
}

impl<DB: Backend> fmt::Debug for Transaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("has_begun", &self.has_begun()).finish_non_exhaustive()
    }
}
