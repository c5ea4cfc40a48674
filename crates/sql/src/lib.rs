//! Transactions on sqlx that borrow a connection only when they need one, and a runner that repeats
//! them only when they are known not to have committed.
//!
//! Every error is an `sqlx::Error`. [`Errors`] classes it, and [`Fault::of`] finds what staunch
//! itself had to say.
//!
//! [`Database`] has an example.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod backend;
mod commit;
mod connection;
mod database;
mod error;
mod executor;
mod limit;
#[cfg(feature = "idempotency")]
mod once;
mod replica;
mod run;
mod savepoint;
mod text;
mod transaction;

pub use backend::Backend;
#[cfg(feature = "mysql")]
pub use backend::mysql::MIGRATION as MYSQL_MIGRATION;
pub use database::{Database, Isolation};
pub use error::{Errors, Fault, failure};
pub use run::Lent;
pub use savepoint::Savepoint;
pub use staunch_store::AnyTransaction;
pub use transaction::Transaction;
