//! Sagas: work across services that ends wholly done or wholly undone, even if the process dies.
//!
//! [`Saga`] has an example.

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "sql")]
pub mod barrier;
mod builder;
mod decide;
mod definition;
mod drive;
mod error;
mod held;
mod key;
mod memory;
mod operator;
mod parked;
#[cfg(feature = "postgres")]
mod postgres;
mod progress;
mod resume;
mod saga;
mod shared;
#[cfg(any(feature = "mysql", feature = "sqlite"))]
mod sql;
#[cfg(feature = "sql")]
mod start_in;
mod step;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;
mod values;
mod work;

pub use builder::SagaBuilder;
pub use error::{Error, ParkReason};
pub use key::{InvalidStepKey, StepKey};
pub use memory::MemoryStore;
pub use operator::Operator;
pub use parked::Parked;
#[cfg(feature = "postgres")]
pub use postgres::PostgresStore;
pub use saga::Saga;
#[cfg(feature = "mysql")]
pub use sql::MySqlStore;
#[cfg(any(feature = "mysql", feature = "sqlite"))]
pub use sql::SqlStore;
#[cfg(feature = "sqlite")]
pub use sql::SqliteStore;
#[cfg(feature = "sql")]
pub use start_in::Backend;
pub use staunch_store::due::WorkError as StepError;
pub use step::Context;
pub use store::Status;
pub use values::{Append, Outputs, Value};
