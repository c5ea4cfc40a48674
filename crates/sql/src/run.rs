//! Repeating a whole transaction under a policy.

use std::{
    ops::{ControlFlow, Deref, DerefMut},
    sync::Arc,
};

use futures_util::FutureExt;
use staunch_core::{Class, Classifier, Error, Failure, NestedCalls, Stop, nested::Load};
use staunch_policy::Policy;
use staunch_store::sqlstate::is_read_only;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::{Backend, Database, Transaction, commit::Hooks, error::leaves_doubt, failure};

/// The transaction of one attempt of [`Database::run`], which will commit it. `&mut tx` is a sqlx
/// executor, and it has the methods of [`Transaction`].
#[derive(Debug)]
pub struct Lent<DB: Backend>(OwnedMutexGuard<Transaction<DB>>);

impl<DB: Backend> Database<DB> {
    /// Runs `work` in a transaction and commits it. After a conflict, a deadlock or a connection
    /// lost before COMMIT, it does it all again as `policy` allows.
    ///
    /// `work` may run many times, so it must have no effect outside the transaction: use
    /// [`after_commit`](Transaction::after_commit). Its error can be of any type, because the
    /// transaction itself knows which statement failed and how. Any other error is final.
    ///
    /// # Errors
    /// `may_have_taken_effect()` is true only if COMMIT was sent and its outcome is unknown, or if
    /// `work` ended the transaction itself. Neither is retried.
    ///
    /// # Cancel safety
    /// As for [`Transaction::commit`].
    pub fn run<T, E, F, Fut>(
        &self,
        policy: &Policy,
        work: F,
    ) -> impl Future<Output = Result<T, Error<E>>> + Send
    where
        F: FnMut(Lent<DB>) -> Fut + Send,
        Fut: Future<Output = Result<T, E>> + Send,
        T: Send,
        E: From<sqlx::Error> + Send,
    {
        self.retry(policy, false, work)
    }

    pub(crate) fn retry<T, E, Fut>(
        &self,
        policy: &Policy,
        is_idempotent: bool,
        mut work: impl FnMut(Lent<DB>) -> Fut + Send,
    ) -> impl Future<Output = Result<T, Error<E>>> + Send
    where
        Fut: Future<Output = Result<T, E>> + Send,
        T: Send,
        E: From<sqlx::Error> + Send,
    {
        let mut attempts = policy.classify(AsFound).idempotent_if(is_idempotent).attempts();
        async move {
            let mut in_doubt = false;
            let attempting = async {
                loop {
                    // Unless its type is erased, callers' futures can nest past the compiler's limit.
                    let attempt = self.attempt(&mut work, &mut in_doubt).boxed();
                    match attempts.run(attempt).await {
                        ControlFlow::Break(outcome) => break outcome,
                        ControlFlow::Continue(rest) => attempts = rest,
                    }
                }
            };
            let (outcome, nested) = NestedCalls::contain(attempting).await;
            // The policy doubts any attempt that it cut off, but only COMMIT has an effect.
            NestedCalls::report_failure(nested.gave_up, in_doubt && outcome.is_err());
            match outcome {
                Ok(Committed { value, hooks, .. }) => {
                    hooks.finished().await;
                    Ok(value)
                }
                // The policy's reason, "not marked idempotent", would point to a wrong remedy.
                Err(Error::Stopped {
                    reason: Stop::NotIdempotent,
                    last: Some((error, _)),
                    failure,
                    ..
                }) if in_doubt => Err(Error::failed(error, failure)),
                Err(mut error) => {
                    if let Error::Stopped { failure, .. } | Error::Failed { failure, .. } =
                        &mut error
                    {
                        failure.may_have_taken_effect = in_doubt;
                    }
                    Err(error.map(|(error, _)| error))
                }
            }
        }
    }

    async fn attempt<T, E: From<sqlx::Error>, Fut: Future<Output = Result<T, E>>>(
        &self,
        work: &mut impl FnMut(Lent<DB>) -> Fut,
        in_doubt: &mut bool,
    ) -> Result<Committed<T>, (E, Failure)> {
        let home = Arc::new(Mutex::new(self.begin()));
        let doubt = DoubtIfEnded { home: &home, in_doubt };
        let lent = Lent(home.clone().lock_owned().await);
        let (result, of_shared_load) = Load::catch_shared_failure(work(lent)).await;
        let permanent = Failure::from(Class::Permanent);
        let (value, mut tx) = match (result, home.try_lock()) {
            (Ok(value), Ok(tx)) => (value, tx),
            (Ok(_), Err(_)) => return Err((still_in_use().into(), permanent)),
            (Err(error), Err(_)) => return Err((error, permanent)),
            (Err(error), Ok(mut tx)) => {
                let _ = tx.deadline.clone().run(tx.check()).await;
                let unused = (!tx.has_begun()).then(|| permanent.local());
                let cause = tx.cause.or(of_shared_load).filter(|_| !tx.may_have_ended());
                return Err((error, cause.or(unused).unwrap_or(permanent)));
            }
        };
        // A conflict that `work` dealt with is no reason to repeat it.
        if !tx.aborted {
            tx.cause = None;
        }
        let begun = tx.has_begun();
        let sent = tx.send_commit().await;
        let cause = tx.cause.filter(|_| !tx.may_have_ended());
        let sent = sent.map_err(|error| (error.into(), cause.unwrap_or(permanent)))?;
        let was_in_doubt = std::mem::replace(doubt.in_doubt, true);
        let hooks = sent.outcome().await.map_err(|error| {
            *doubt.in_doubt = was_in_doubt || leaves_doubt(&error);
            // A new connection may find the successor of a primary that has been demoted.
            let failure =
                if is_read_only(&error) { Class::Transient.into() } else { failure(&error) };
            (error.into(), failure)
        })?;
        Ok(Committed { value, hooks, begun })
    }
}

pub(crate) fn still_in_use() -> sqlx::Error {
    sqlx::Error::InvalidArgument(
        "the transaction was still in use when its closure returned".into(),
    )
}

/// However an attempt ends, a COMMIT of the work's own may have taken effect.
struct DoubtIfEnded<'a, DB: Backend> {
    home: &'a Mutex<Transaction<DB>>,
    in_doubt: &'a mut bool,
}

impl<DB: Backend> Drop for DoubtIfEnded<'_, DB> {
    fn drop(&mut self) {
        *self.in_doubt |= self.home.try_lock().is_ok_and(|tx| tx.may_have_ended());
    }
}

struct Committed<T> {
    value: T,
    hooks: Hooks,
    begun: bool,
}

/// Reads what an attempt put beside its value or its error.
#[derive(Clone, Copy)]
struct AsFound;

impl<T, E> Classifier<Committed<T>, (E, Failure)> for AsFound {
    fn classify(&self, result: &Result<Committed<T>, (E, Failure)>) -> Option<Failure> {
        result.as_ref().err().map(|(_, failure)| *failure)
    }

    fn reached_service(&self, committed: &Committed<T>) -> bool {
        committed.begun
    }
}

impl<DB: Backend> Lent<DB> {
    /// Where the transaction is once this has been dropped.
    #[cfg(feature = "idempotency")]
    pub(crate) fn home(&self) -> Arc<Mutex<Transaction<DB>>> {
        OwnedMutexGuard::mutex(&self.0).clone()
    }
}

impl<DB: Backend> Deref for Lent<DB> {
    type Target = Transaction<DB>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<DB: Backend> DerefMut for Lent<DB> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
