//! Starting a saga inside the user's transaction.

use std::{any::Any, time::Duration};

use staunch_core::BoxError;
use staunch_store::{AnyTransaction, StoreError};

use crate::{
    Error, Outputs, Saga, Value,
    saga::check_input,
    store::{Lease, Owner, Record, async_trait},
};

/// A database whose transactions can start a saga: `sqlx::Postgres`, `sqlx::MySql` or `sqlx::Sqlite`.
pub trait Backend: Log {}

impl<DB: Log> Backend for DB {}

#[async_trait]
pub trait Log: sqlx::Database {
    /// The store on this kind of database.
    type Store: Any + Sync;

    /// As [`Store::create`](crate::store::Store::create).
    async fn create_in(
        store: &Self::Store,
        transaction: &mut dyn AnyTransaction<Database = Self>,
        new: (&str, &Record, Lease),
    ) -> Result<bool, BoxError>;

    async fn read_in(
        store: &Self::Store,
        transaction: &mut dyn AnyTransaction<Database = Self>,
        saga: &str,
        id: &str,
    ) -> Result<Option<Record>, BoxError>;
}

impl<I: Value, O: Outputs> Saga<I, O> {
    /// As [`start`](Self::start), but in your transaction, staunch's or sqlx's, so that the saga
    /// exists only if that commits. The saga needs a store on the same database.
    pub async fn start_in<DB: Backend>(
        &self,
        transaction: &mut impl AnyTransaction<Database = DB>,
        id: &str,
        input: &I,
    ) -> Result<bool, Error> {
        let (store, name): (&dyn Any, _) = (&*self.shared.store, self.shared.definition.name());
        let Some(store) = store.downcast_ref() else {
            return Err(Error::Invalid(
                "`start_in` needs a store on the transaction's database".into(),
            ));
        };
        let (new, fingerprint) = self.new_record(id, input, true)?;
        let lease = Lease { owner: Owner::random(), length: Duration::ZERO };
        let failed = |error| Error::Store(StoreError::backend(error));
        if DB::create_in(store, transaction, (name, &new, lease)).await.map_err(failed)? {
            transaction.wake_at_commit(self.shared.keep_working());
            return Ok(true);
        }
        if let Some(found) = DB::read_in(store, transaction, name, id).await.map_err(failed)? {
            check_input(&found, &fingerprint)?;
        }
        Ok(false)
    }
}
