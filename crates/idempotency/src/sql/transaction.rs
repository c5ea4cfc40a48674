//! A record written in the user's own transaction, which makes the effect happen exactly once.

use std::marker::PhantomData;

use serde::{Serialize, de::DeserializeOwned};
use staunch_core::{SettingError, deadline::within_current};
use staunch_store::AnyTransaction;

use crate::{
    Error, Idempotency, Key, Outcome, Store, StoreError,
    codec::Serde,
    store::{Action, Payload, RecordId, Reply, State, Step, Token, async_trait},
};

/// A database whose transactions can hold a record: `sqlx::Postgres`, `sqlx::MySql` or `sqlx::Sqlite`.
pub trait Backend: Records {}

impl<DB: Records> Backend for DB {}

#[async_trait]
pub trait Records: sqlx::Database {
    /// Whether `store` keeps its records in this kind of database.
    fn is_store(store: &dyn Store) -> bool;

    /// Applies a claim or a result in the user's transaction. It waits for one that holds the row.
    async fn apply_in(
        store: &dyn Store,
        transaction: &mut dyn AnyTransaction<Database = Self>,
        id: &RecordId,
        step: &Step,
    ) -> Result<Reply, StoreError>;
}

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
    result: PhantomData<fn(&T)>,
}

impl Idempotency {
    /// Claims a key inside your own transaction, staunch's or sqlx's, so that the record and the
    /// effect commit or roll back together. The record goes to the transaction's database, so give
    /// this `Idempotency` a store on that database.
    ///
    /// A duplicate waits on the first transaction's row, for at most
    /// [`max_wait`](Self::max_wait) or the store's timeout if that is longer. After any error,
    /// roll back.
    ///
    /// ```no_run
    /// use staunch::idempotency::{Idempotency, InTransaction, Key};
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
        transaction: &mut impl AnyTransaction<Database: Backend>,
        key: &Key,
    ) -> Result<InTransaction<T>, Error> {
        let (id, settings) = (self.record_id(key)?, &self.0.settings);
        let claim = Action::Claim { lease: settings.lease };
        let claim = Step::new(Token::random(), key.fingerprint(), settings.doubt_window(), claim);
        let limit = settings.max_wait.max(settings.store_timeout);
        let reply = tokio::time::timeout(limit, self.apply_in(transaction, &id, &claim));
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

    async fn apply_in<DB: Backend>(
        &self,
        transaction: &mut impl AnyTransaction<Database = DB>,
        id: &RecordId,
        step: &Step,
    ) -> Result<Reply, Error> {
        if !DB::is_store(&*self.0.store) {
            let fix = "`claim_in` needs a store on the transaction's database, or other calls \
                       would not see its records";
            let error = SettingError::new("store", format_args!("another kind"), fix);
            return Err(Error::Setting(error.of(self.name())));
        }
        Ok(DB::apply_in(&*self.0.store, transaction, id, step).await?)
    }
}

impl<T: Serialize + DeserializeOwned> TransactionClaim<T> {
    /// Writes the result in the transaction that made the claim, and hands it back.
    pub async fn complete(
        self,
        transaction: &mut impl AnyTransaction<Database: Backend>,
        value: T,
    ) -> Result<T, Error> {
        Ok(self.finish(transaction, value).await?.value)
    }

    /// As [`complete`](Self::complete), and says whether duplicates can get the result.
    pub async fn finish(
        self,
        transaction: &mut impl AnyTransaction<Database: Backend>,
        value: T,
    ) -> Result<Outcome<T>, Error> {
        let payload = self.idempotency.encode(&self.id, &Serde, &value);
        let (recorded, window) =
            (matches!(payload, Payload::Value(_)), self.idempotency.0.settings.window);
        let complete = Step { action: Action::Complete(payload), window, ..self.claim };
        match self.idempotency.apply_in(transaction, &self.id, &complete).await? {
            Reply::Applied => {
                transaction.note_claim(true);
                Ok(Outcome { value, replayed: false, recorded })
            }
            // The claim was rolled back or never in a transaction, and someone else has the key.
            Reply::Refused(_) => Err(Error::InProgress),
        }
    }
}
