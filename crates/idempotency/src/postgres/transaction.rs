//! A record written in the user's own transaction, which makes the effect happen exactly once.

use std::{any::Any, marker::PhantomData, sync::Arc};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Postgres;
use staunch_core::{SettingError, deadline::within_current};
use staunch_store::{AnyTransaction, postgres::Statements};

use super::{PostgresStore, step::Session};
use crate::codec::Serde;
use crate::store::{Action, Payload, RecordId, Reply, State, Step, Token};
use crate::{Error, Idempotency, Key, Outcome, Store, StoreError};

/// What [`Idempotency::claim_in`] found.
#[derive(Debug)]
#[must_use]
pub enum InTransaction<T> {
    /// This transaction owns the key: do the work in it, complete the claim, and commit.
    First(TransactionClaim<T>),
    /// An earlier transaction committed this result.
    Replayed(T),
}

/// The claim of a transaction that has yet to store its result.
#[derive(Debug)]
#[must_use = "without `complete`, staunch's transaction cannot commit, and sqlx's leaves doubt"]
pub struct TransactionClaim<T> {
    idempotency: Idempotency,
    id: RecordId,
    claim: Step,
    statements: Statements,
    result: PhantomData<fn(&T)>,
}

impl Idempotency {
    /// Claims a key inside your own transaction, staunch's or sqlx's, so that the record and the effect commit or roll
    /// back together. The record goes to the [`PostgresStore`](crate::PostgresStore) table of the
    /// transaction's database, so give this `Idempotency` a store on that database.
    ///
    /// A duplicate waits on the first transaction's row, for at most
    /// [`max_wait`](Self::max_wait) or the store's timeout if that is longer. After any error,
    /// roll back.
    ///
    /// ```no_run
    /// # use staunch_idempotency::{Idempotency, InTransaction, Key};
    /// # async fn pay(pool: sqlx::PgPool, payouts: Idempotency, key: Key) -> Result<i64, Box<dyn std::error::Error>> {
    /// let mut tx = pool.begin().await?;
    /// let balance = match payouts.claim_in(&mut tx, &key).await? {
    ///     InTransaction::Replayed(balance) => balance,
    ///     InTransaction::First(claim) => {
    ///         let debit = "UPDATE account SET cents = cents - 250 WHERE id = 9 RETURNING cents";
    ///         let balance: i64 = sqlx::query_scalar(debit).fetch_one(&mut *tx).await?;
    ///         claim.complete(&mut tx, balance).await?
    ///     }
    /// };
    /// tx.commit().await?;
    /// # Ok(balance) }
    /// ```
    pub async fn claim_in<T: Serialize + DeserializeOwned>(
        &self,
        transaction: &mut impl AnyTransaction<Postgres>,
        key: &Key,
    ) -> Result<InTransaction<T>, Error> {
        let Some(store) = as_postgres(&*self.0.store) else {
            let fix =
                "`claim_in` needs a `PostgresStore`, or other calls would not see its records";
            let error = SettingError::new("store", format_args!("another kind"), fix);
            return Err(Error::Setting(error.of(self.name())));
        };
        let statements = store.table.statements();
        let (id, settings) = (self.record_id(key)?, &self.0.settings);
        let claim = Action::Claim { lease: settings.lease };
        let claim = Step::new(Token::random(), key.fingerprint(), settings.doubt_window(), claim);
        let limit = settings.max_wait.max(settings.store_timeout);
        let mut session = Session::Users(transaction, statements);
        let reply = tokio::time::timeout(limit, session.write_first(&id, &claim));
        let reply = within_current(reply).await.map_err(Error::Stopped)?;
        let record = match reply.map_err(|_| Error::InProgress)?? {
            Reply::Refused(record) => record.ok_or(StoreError::Unreadable)?,
            Reply::Applied => {
                transaction.note_claim(false);
                let idempotency = self.clone();
                return Ok(InTransaction::First(TransactionClaim {
                    idempotency,
                    id,
                    claim,
                    statements,
                    result: PhantomData,
                }));
            }
        };
        match record.state {
            _ if record.fingerprint != key.fingerprint() => Err(Error::Mismatch),
            State::Running => Err(Error::InProgress),
            State::InDoubt { .. } => Err(Error::InDoubt),
            State::Done(payload) => self.replay(&id, &Serde, payload).map(InTransaction::Replayed),
        }
    }
}

impl<T: Serialize + DeserializeOwned> TransactionClaim<T> {
    /// Writes the result in the transaction that made the claim, and hands it back.
    pub async fn complete(
        self,
        transaction: &mut impl AnyTransaction<Postgres>,
        value: T,
    ) -> Result<T, Error> {
        Ok(self.finish(transaction, value).await?.value)
    }

    /// As [`complete`](Self::complete), and says whether duplicates can get the result.
    pub async fn finish(
        self,
        transaction: &mut impl AnyTransaction<Postgres>,
        value: T,
    ) -> Result<Outcome<T>, Error> {
        let payload = self.idempotency.encode(&self.id, &Serde, &value);
        let (recorded, window) =
            (matches!(payload, Payload::Value(_)), self.idempotency.0.settings.window);
        let complete = Step { action: Action::Complete(payload), window, ..self.claim };
        match Session::Users(transaction, self.statements).write_first(&self.id, &complete).await? {
            Reply::Applied => {
                transaction.note_claim(true);
                Ok(Outcome { value, replayed: false, recorded })
            }
            // The claim was rolled back or never in a transaction, and someone else has the key.
            Reply::Refused(_) => Err(Error::InProgress),
        }
    }
}

fn as_postgres(store: &dyn Store) -> Option<&PostgresStore> {
    let store: &dyn Any = store;
    let shared = || store.downcast_ref().map(Arc::<PostgresStore>::as_ref);
    let erased = || as_postgres(store.downcast_ref::<Arc<dyn Store>>()?.as_ref());
    store.downcast_ref().or_else(shared).or_else(erased)
}
