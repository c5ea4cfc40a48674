//! Transactions on sqlx that borrow a connection only when they need one, and a runner that repeats
//! them only when they are known not to have committed.
//!
//! ```
//! # #[cfg(feature = "postgres")]
//! # async fn sell(pool: sqlx::PgPool) -> Result<(), staunch_core::BoxError> {
//! use {staunch_policy::Policy, staunch_sql::Database};
//!
//! let db = Database::new(pool);
//! let mut tx = db.begin(); // borrows no connection yet
//! sqlx::query("UPDATE stock SET units = units - 1").execute(&mut tx).await?;
//! tx.commit().await?;
//!
//! let policy = Policy::standard("stock");
//! let restocked = db.run(&policy, |mut tx| async move {
//!     sqlx::query("UPDATE stock SET units = units + 1").execute(&mut tx).await
//! });
//! restocked.await?;
//! # Ok(()) }
//! ```
//!
//! Every error is an `sqlx::Error`. [`Errors`] classes it, and [`Fault::of`] finds what staunch
//! itself had to say.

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
