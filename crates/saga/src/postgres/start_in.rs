//! Starting a saga inside the user's transaction.

use std::{any::Any, time::Duration};

use sqlx::Postgres;
use staunch_store::{AnyTransaction, StoreError};

use super::{
    PostgresStore,
    changes::{Change, is_applied},
    read, record,
};
use crate::{
    Error, Outputs, Saga, Value,
    saga::check_input,
    store::{Lease, Owner},
};

impl<I: Value, O: Outputs> Saga<I, O> {
    /// As [`start`](Self::start), but in your transaction, staunch's or sqlx's, so that the saga
    /// exists only if that commits. The saga needs a [`PostgresStore`] on the same database.
    pub async fn start_in(
        &self,
        transaction: &mut impl AnyTransaction<Postgres>,
        id: &str,
        input: &I,
    ) -> Result<bool, Error> {
        let (store, name): (&dyn Any, _) = (&*self.shared.store, self.shared.definition.name());
        let Some(PostgresStore { table, .. }) = store.downcast_ref() else {
            return Err(Error::Invalid("`start_in` needs a `PostgresStore`".into()));
        };
        let (new, fingerprint) = self.new_record(id, input, true)?;
        let lease = Lease { owner: Owner::random(), length: Duration::ZERO };
        let failed = |error: sqlx::Error| Error::Store(error.into());
        let rows = table.fetch_in(transaction, Change::start(name, &new, lease).alone()).await;
        if rows.and_then(|rows| is_applied(&rows)).map_err(failed)? {
            transaction.wake_at_commit(self.shared.keep_working());
            return Ok(true);
        }
        for row in table.fetch_in(transaction, read(name, id)).await.map_err(failed)? {
            let found = record(&row).map_err(|error| Error::Store(StoreError::backend(error)))?;
            check_input(&found, &fingerprint)?;
        }
        Ok(false)
    }
}
