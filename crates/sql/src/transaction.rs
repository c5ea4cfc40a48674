//! The lazy transaction.

use std::{fmt, mem::replace};

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{Execute, Executor, Pool};
use staunch_core::{
    Class, Deadline, Failure, Stop,
    deadline::within_current,
    nested::{Ending, Load, OpenTransaction, SideWork},
};
use staunch_store::{
    background,
    sqlstate::{has_code, is_read_only},
};

use crate::{
    Backend, Database, Fault,
    backend::Checked,
    connection::Borrowed,
    error::{failure_before_commit, stopped},
    text::Effects,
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
    /// How caches see it, once it has begun.
    pub(crate) open: Option<OpenTransaction>,
    /// Whether a statement of the user's has ended it, or is about to.
    pub(crate) ended: bool,
    /// Whether something has run that only the server can tell of, as on a connection that was lent.
    needs_check: bool,
    /// Whether the server has answered that it has rolled the whole transaction back.
    met_deadlock: bool,
    /// Whether its isolation level is the one that it asked for, or has been read from the server.
    knows_isolation: bool,
    made_in: SideWork,
    pub(crate) open_claims: i32,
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
    const IS_GUARDED: bool = DB::AFTER_GUARD.is_some();

    pub(crate) fn new(database: Database<DB>) -> Self {
        Self {
            deadline: database.timeout.map_or_else(Deadline::never, Deadline::after),
            knows_isolation: database.mode.isolation.is_some() || DB::IS_EMBEDDED,
            made_in: SideWork::current(),
            database,
            borrowed: None,
            aborted: false,
            cause: None,
            open: None,
            ended: false,
            needs_check: false,
            met_deadlock: false,
            open_claims: 0,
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
        let ready =
            deadline.run(async { self.ready(Effects::UNSEEN).await?.prepare_to_lend().await });
        let ready = ready.await;
        self.answered(ready)?;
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
        self.met_deadlock |= has_code(&error, "40001");
        if is_read_only(&error) && !self.database.mode.read_only {
            // The primary has been demoted, and a new connection may find its successor.
            self.borrowed.iter_mut().for_each(|it| it.held().leave_server());
            self.cause = Some(Class::Transient.into());
        }
        // staunch's own faults are about this transaction, and not about the database.
        let failure = failure_before_commit(&error);
        Load::note_statement(Some(if Fault::of(&error).is_some() {
            failure.local()
        } else {
            failure
        }));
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
            self.database.report(if self.ended { "uncertain" } else { "rolled_back" });
            let _ = within_current(borrowed.roll_back()).await;
        }
        Ok(())
    }

    /// Does all that must come before a statement with these effects. The transaction is then aborted
    /// until [`answered`](Self::answered). Call it under the transaction's deadline.
    pub(crate) async fn ready(&mut self, next: Effects) -> sqlx::Result<&mut Borrowed<DB>> {
        self.made_in.end_any_other().await;
        let mut aborted = replace(&mut self.aborted, true);
        // A rewind would take the guard with it.
        if Self::IS_GUARDED {
            self.check().await?;
        }
        if !self.ended && self.rewind_if_due().await? {
            aborted = false;
        }
        aborted |= self.borrowed.as_mut().is_some_and(|borrowed| !borrowed.is_intact());
        if !aborted {
            self.check().await?;
        }
        if self.ended {
            return Err(Fault::Ended.into());
        } else if aborted {
            return Err(Fault::Aborted.into());
        } else if next.commits_implicitly {
            return Err(Fault::WouldCommit.into());
        }
        let borrowed = match &mut self.borrowed {
            Some(borrowed) => {
                if let Some(limit) = borrowed.new_limit() {
                    borrowed.send(limit).await?;
                }
                borrowed
            }
            none => {
                let (borrowed, open) = Borrowed::open(&self.database, next).await?;
                self.open = Some(open);
                none.insert(borrowed)
            }
        };
        if next.needs_check {
            borrowed.guard().await?;
        }
        borrowed.has_written |= next.may_write;
        (self.ended, self.needs_check) = (next.ends_transaction, next.needs_check);
        if let Some(open) = &mut self.open {
            // The session's default may have changed since it was read.
            let must_ask = open.is_older_than_load() && !replace(&mut self.knows_isolation, true);
            if next.may_set_isolation || (must_ask && borrowed.ask(DB::keeps_snapshot).await?) {
                open.keep_snapshot();
            }
            if next.may_rewind {
                open.note_rewind();
            }
            let may_write = next.may_write || (next.calls_function && !DB::IS_EMBEDDED);
            open.note_use(may_write && !self.database.mode.read_only, next == Effects::UNSEEN);
        }
        Ok(borrowed)
    }

    /// Goes back to the savepoint that was left last, if there is one.
    async fn rewind_if_due(&mut self) -> sqlx::Result<bool> {
        let (Some(savepoint), Some(borrowed)) = (self.rewind.take(), &mut self.borrowed) else {
            return Ok(false);
        };
        borrowed.limit.forget();
        let name = format!("SAVEPOINT staunch_{savepoint}");
        match borrowed.send(format!("ROLLBACK TO {name}; RELEASE {name}")).await {
            // A deadlock has taken the whole transaction, so no earlier savepoint can help.
            Err(_) if Self::IS_GUARDED => {
                self.borrowed = None;
                Err(Fault::Aborted.into())
            }
            rewound => rewound.map(|()| true),
        }
    }

    /// Asks the server what the statements that were not seen have done, if there were any.
    pub(crate) async fn check(&mut self) -> sqlx::Result<()> {
        let (true, false, Some(borrowed)) = (self.needs_check, self.ended, &mut self.borrowed)
        else {
            return Ok(());
        };
        let marks = borrowed.marks.clone();
        match borrowed.ask(|connection| DB::check(connection, marks)).await {
            Ok(Checked::Open(limit)) => borrowed.limit.found(limit),
            Ok(Checked::RolledBack) if self.met_deadlock => {
                (self.needs_check, self.cause) = (false, Some(Class::Conflict.into()));
                return Err(Fault::Aborted.into());
            }
            Ok(Checked::RolledBack | Checked::Ended) => self.ended = true,
            // The guard may have gone by now, so it is no use asking again.
            Err(_) if Self::IS_GUARDED => self.ended = true,
            Err(error) => return Err(error),
        }
        self.needs_check = false;
        Ok(())
    }

    /// Whether part of it may have been committed. Only where guards are needed does a statement
    /// that was not seen count as that until the server says otherwise.
    pub(crate) fn may_have_ended(&self) -> bool {
        self.ended || (self.needs_check && Self::IS_GUARDED)
    }

    /// A cache may share what its loader has read only if the transaction has not written.
    pub(crate) async fn learn_whether_written(&mut self) -> sqlx::Result<()> {
        if let (Some(open), Some(borrowed)) = (&mut self.open, &mut self.borrowed)
            && DB::GIVES_RECEIPTS
            && borrowed.receipt.is_none()
            && Load::is_running()
            && open.may_have_written()
        {
            borrowed.receipt = borrowed.ask(DB::receipt).await?;
            if borrowed.receipt.is_none() && !self.ended {
                open.note_nothing_written();
            }
        }
        Ok(())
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
        if result.is_ok() {
            self.cause = None;
            Load::note_statement(None);
        }
        if let Some(borrowed) = &mut self.borrowed {
            borrowed.settle(self.cause);
        }
        result
    }
}

impl<DB: Backend> Drop for Transaction<DB> {
    fn drop(&mut self) {
        if !self.handed_over {
            self.database.report(match (self.ended, self.has_begun()) {
                (true, _) => "uncertain",
                (_, true) => "rolled_back",
                _ => "unused",
            });
        }
        // A statement may have committed it, so the caches that wait for that must hear.
        if (self.ended || self.needs_check)
            && let (Some(mut open), Ok(runtime)) =
                (self.open.take(), tokio::runtime::Handle::try_current())
        {
            background::spawn_on(&runtime, async move { open.end(Ending::Unknown).await });
        }
    }
}

impl<DB: Backend> fmt::Debug for Transaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("has_begun", &self.has_begun()).finish_non_exhaustive()
    }
}
