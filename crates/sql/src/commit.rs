//! Committing, and learning the outcome when the reply is lost.
//!
//! 1. Until COMMIT is sent the work belongs to the caller, and dropping it rolls back.
//! 2. From then on it belongs to a task, which learns the outcome and runs the hooks.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use staunch_core::{
    Class, Deadline,
    deadline::within_current,
    nested::{Ending, OpenTransaction, Sign},
};
use staunch_store::{background, sqlstate::is_read_only};
use tokio::{sync::oneshot, task::JoinHandle, time::timeout};

use crate::{
    Backend, Database, Fault, Transaction, connection::Borrowed, error::leaves_doubt, failure,
    text::Effects, transaction::Hook,
};

const HOOK_LIMIT: Duration = Duration::from_secs(30);

impl<DB: Backend> Transaction<DB> {
    /// Commits, then waits for the hooks while the current deadline lasts.
    ///
    /// # Errors
    /// Only [`Fault::Uncertain`] and [`Fault::Ended`] leave any doubt. After every other error,
    /// nothing was committed.
    ///
    /// # Cancel safety
    /// If COMMIT has been sent, it and the hooks go on without the caller.
    pub async fn commit(mut self) -> sqlx::Result<()> {
        let has_written = self.borrowed.as_ref().is_some_and(|it| it.has_written);
        let sent = self.send_commit().await?;
        let mut news = ReportOnDrop(has_written.then_some(Sign::InDoubt));
        let outcome = sent.outcome().await;
        news.0 = news.0.and_then(|in_doubt| match &outcome {
            Ok(_) => Some(Sign::Succeeded),
            Err(error) => leaves_doubt(error).then_some(in_doubt),
        });
        outcome?.finished().await;
        Ok(())
    }

    /// Ends stage 1. There is no await after COMMIT is handed to its task.
    pub(crate) async fn send_commit(&mut self) -> sqlx::Result<Sent> {
        if self.has_begun() || self.aborted {
            let prepared = self.deadline.clone().run(self.prepare_commit()).await;
            self.answered(prepared)?;
        } else if self.hooks.is_empty() {
            return Ok(Sent(None));
        }
        self.handed_over = true;
        Sign::Acted.report();
        let (database, borrowed) = (self.database.clone(), self.borrowed.take());
        let (hooks, mut open) = (std::mem::take(&mut self.hooks), self.open.take());
        let (tell, outcome) = oneshot::channel();
        let task = background::spawn(async move {
            let result = match borrowed {
                Some(borrowed) => commit(&database, borrowed).await,
                None => Ok(()),
            };
            let in_doubt = result.as_ref().is_err_and(leaves_doubt);
            let committed = result.is_ok();
            database.report(match (committed, in_doubt) {
                (true, _) => "committed",
                (_, true) => "uncertain",
                _ => "rolled_back",
            });
            let _ = tell.send(result);
            if let Some(open) = open.as_mut().filter(|_| committed || in_doubt) {
                open.end(if committed { Ending::Committed } else { Ending::Unknown }).await;
            }
            for Hook { work, even_in_doubt } in hooks {
                if committed || (in_doubt && even_in_doubt) {
                    let hook = AssertUnwindSafe(work.into_inner()).catch_unwind();
                    let cause = match Deadline::after(HOOK_LIMIT).run(hook).await {
                        Ok(Ok(())) => continue,
                        Ok(Err(_)) => "the hook panicked",
                        Err(_) => "the hook ran out of time",
                    };
                    database.events.store_failed("after_commit", cause);
                }
            }
        });
        Ok(Sent(Some((outcome, task))))
    }

    async fn prepare_commit(&mut self) -> sqlx::Result<()> {
        let may_have_written = self.open.as_ref().is_some_and(OpenTransaction::may_have_written);
        let open_claims = self.open_claims;
        let borrowed = self.ready(Effects::default()).await?;
        if open_claims > 0 {
            return Err(Fault::OpenClaim.into());
        } else if may_have_written && borrowed.receipt.is_none() {
            borrowed.receipt = borrowed.ask(DB::receipt).await?;
        }
        Ok(())
    }
}

/// Keeps a policy or a key around a commit from repeating it, even if its future is dropped.
struct ReportOnDrop(Option<Sign>);

impl Drop for ReportOnDrop {
    fn drop(&mut self) {
        self.0.into_iter().for_each(Sign::report);
    }
}

/// A COMMIT that is under way, or `None` if there was nothing to do.
pub(crate) struct Sent(Option<(oneshot::Receiver<sqlx::Result<()>>, JoinHandle<()>)>);

/// The hooks of a transaction that has committed.
pub(crate) struct Hooks(Option<JoinHandle<()>>);

impl Sent {
    pub async fn outcome(self) -> sqlx::Result<Hooks> {
        let Some((outcome, task)) = self.0 else { return Ok(Hooks(None)) };
        match within_current(outcome).await {
            Ok(Ok(result)) => result.map(|()| Hooks(Some(task))),
            Ok(Err(_)) | Err(_) => Err(Fault::Uncertain.into()),
        }
    }
}

impl Hooks {
    pub async fn finished(self) {
        if let Some(task) = self.0 {
            let _ = within_current(task).await;
        }
    }
}

async fn commit<DB: Backend>(
    database: &Database<DB>,
    mut borrowed: Borrowed<DB>,
) -> sqlx::Result<()> {
    let server = &database.primary;
    if let Some(marks) = borrowed.marks.as_ref().filter(|_| borrowed.has_written) {
        server.purger.keep_running(|| DB::purge_marks(server.connections.clone(), marks.clone()));
    }
    let limit = if DB::IS_EMBEDDED { Duration::MAX } else { database.commit_timeout };
    let reply = timeout(limit, borrowed.commit()).await;
    let receipt = borrowed.receipt.take();
    match reply {
        Ok(Ok(())) => {
            borrowed.release();
            return Ok(());
        }
        Ok(Err(error)) if matches!(failure(&error).class, Class::Conflict | Class::Permanent) => {
            if is_read_only(&error) {
                borrowed.held().leave_server();
            }
            return Err(error);
        }
        // Closing frees a place in the pool to ask from, and ends a transaction that never saw COMMIT.
        failed => borrowed.close(failed.is_err()),
    }
    let committed = match &receipt {
        _ if database.mode.read_only => Some(false),
        Some(receipt) => {
            let ask = || async {
                let answer = timeout(limit, DB::committed(&server.connections, receipt)).await;
                answer.unwrap_or(Err(sqlx::Error::PoolTimedOut))
            };
            server.lost_commits.deliver(limit.saturating_mul(3), ask).await.flatten()
        }
        // With no ID it wrote no row here, but it may have sent a NOTIFY or written a foreign table.
        None => None,
    };
    match committed {
        Some(true) => Ok(()),
        Some(false) => Err(Fault::RolledBack.into()),
        None => Err(Fault::Uncertain.into()),
    }
}
