//! A transaction that commits exactly once for each key.

use std::sync::Mutex;

use staunch_core::Error;
use staunch_idempotency::{self as idempotency, Idempotency, InTransaction, Key, Outcome};
use staunch_policy::Policy;

use crate::{Backend, Database, Fault, Lent, run::still_in_use};

enum Failed<E> {
    Work(E),
    Key(idempotency::Error),
}

impl<E: From<sqlx::Error>> From<sqlx::Error> for Failed<E> {
    fn from(error: sqlx::Error) -> Self {
        Self::Work(error.into())
    }
}

impl<DB: Backend + idempotency::Backend> Database<DB> {
    /// As [`run`](Self::run), with the record of `key` in the same transaction. So `work` commits
    /// exactly once, however often this is called, and duplicates get its result.
    ///
    /// `records` needs a store on this database. A commit whose outcome is unknown is
    /// retried too, since the record tells whether it took effect.
    ///
    /// # Errors
    /// Those of `run`, and [`Stop::Idempotency`](staunch_core::Stop::Idempotency) if the key is
    /// refused.
    pub async fn run_once<T, E, Fut>(
        &self,
        policy: &Policy,
        records: &Idempotency,
        key: &Key,
        work: impl FnMut(Lent<DB>) -> Fut + Send,
    ) -> Result<Outcome<T>, Error<E>>
    where
        Fut: Future<Output = Result<T, E>> + Send,
        T: serde::Serialize + serde::de::DeserializeOwned + Send,
        E: From<sqlx::Error> + Send,
    {
        // No two attempts overlap, but the compiler cannot know that.
        let work = &Mutex::new(work);
        let attempt = |mut tx: Lent<DB>| async move {
            let claim = match records.claim_in(&mut tx, key).await.map_err(Failed::Key)? {
                InTransaction::Replayed(value) => return Ok(Outcome::replayed(value)),
                InTransaction::First(claim) => claim,
            };
            let home = tx.home();
            let running = work.lock().unwrap_or_else(|it| it.into_inner())(tx);
            let value = running.await.map_err(Failed::Work)?;
            let mut tx = home.try_lock().map_err(|_| still_in_use())?;
            match claim.finish(&mut *tx, value).await {
                Err(_) if tx.may_have_ended() => Err(sqlx::Error::from(Fault::Ended).into()),
                finished => finished.map_err(Failed::Key),
            }
        };
        self.retry(policy, true, attempt).await.map_err(flatten)
    }
}

fn flatten<E>(error: Error<Failed<E>>) -> Error<E> {
    let (reason, failure) = (error.reason(), staunch_core::Classify::failure(&error));
    let last = match error.into_last() {
        Some(Failed::Key(refusal)) => {
            let flat = refusal.map(|never| -> Error<E> { match never {} }).flatten();
            return flat.also_in_doubt(failure.may_have_taken_effect);
        }
        Some(Failed::Work(error)) => Some(error),
        None => None,
    };
    match (reason, last) {
        (None, Some(error)) => Error::failed(error, failure),
        (reason, last) => {
            Error::stopped(reason.unwrap_or(staunch_core::Stop::Cancelled), last, failure)
        }
    }
}
