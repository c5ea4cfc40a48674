//! What the stores on SQL databases share, and the one store for MySQL and SQLite.

pub(crate) mod purge;
mod queueing;
mod rows;
mod states;
mod store;
mod transaction;

use std::{any::Any, sync::Arc, time::Duration};

pub(crate) use queueing::{Unsent, held_by_another, patience};
pub use states::SqlStates;
#[cfg(feature = "mysql")]
pub use store::MySqlStore;
pub use store::SqlStore;
#[cfg(feature = "sqlite")]
pub use store::SqliteStore;
#[cfg(feature = "postgres")]
pub(crate) use transaction::Records;
pub use transaction::{Backend, InTransaction, TransactionClaim};

use crate::{Store, StoreError};

/// Each lost race means that someone else's write went through, so a second try nearly always
/// settles it.
pub(crate) const TRIES: usize = 16;
/// A release that finds no record leaves a row that has already expired. That stops a claim which
/// the server began earlier and has yet to finish. The purge spares it for this long.
pub(crate) const RELEASED_FOR: Duration = Duration::from_secs(15 * 60);
/// A larger result gains nothing from company, and would hold its neighbours up.
pub(crate) const LARGEST_SHARED: usize = 16 << 10;

pub(crate) fn keeps_changing() -> StoreError {
    StoreError::backend("the row changed under each of many tries to write it")
}

/// The store as an `S`, by itself or in an `Arc`.
pub(crate) fn downcast<S: Store>(store: &dyn Store) -> Option<&S> {
    let store: &dyn Any = store;
    let shared = || store.downcast_ref().map(Arc::<S>::as_ref);
    let erased = || downcast(store.downcast_ref::<Arc<dyn Store>>()?.as_ref());
    store.downcast_ref().or_else(shared).or_else(erased)
}
