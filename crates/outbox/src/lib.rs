//! An outbox: messages that are written in your transaction, and delivered if it commits, through
//! crashes, deploys and outages.
//!
//! ```no_run
//! use {staunch_outbox::Outbox, staunch_policy::Policy};
//!
//! # async fn publish(_: &str, _: &u64) -> std::io::Result<()> { Ok(()) }
//! # async fn ship(pool: sqlx::PgPool) -> Result<(), staunch_core::BoxError> {
//! let shipped = Outbox::<u64, _>::new("shipped", pool.clone()).await?;
//! let courier = shipped.deliver(&Policy::standard("broker"), |delivery| async move {
//!     Ok(publish(delivery.key(), delivery.message()).await?)
//! });
//! tokio::spawn(courier.idempotent().run()?);
//!
//! let mut tx = pool.begin().await?;
//! sqlx::query("UPDATE orders SET shipped = true WHERE id = 17").execute(&mut *tx).await?;
//! shipped.enqueue(&mut tx, &17).await?;
//! tx.commit().await?;
//! # Ok(()) }
//! ```

#![cfg_attr(not(feature = "postgres"), allow(dead_code))]

mod claims;
mod courier;
mod cursor;
mod decide;
mod delivery;
#[cfg(feature = "mysql")]
mod mysql;
mod outbox;
mod parked;
#[cfg(feature = "postgres")]
mod postgres;
mod recorder;
#[cfg(feature = "sqlite")]
mod sqlite;
mod storage;

pub use courier::Courier;
pub use delivery::{Delivery, Recovery};
#[cfg(feature = "mysql")]
pub use mysql::MIGRATION as MYSQL_MIGRATION;
pub use outbox::{Enqueue, Outbox};
pub use parked::{Counts, Parked, Pile};
#[cfg(feature = "postgres")]
pub use postgres::MIGRATION as POSTGRES_MIGRATION;
#[cfg(feature = "sqlite")]
pub use sqlite::MIGRATION as SQLITE_MIGRATION;
pub use staunch_store::{AnyTransaction, due::WorkError as DeliveryError};
pub use storage::Backend;

/// What an outbox can carry.
pub trait Message: serde::Serialize + serde::de::DeserializeOwned + Send + Sync + 'static {}

impl<T: serde::Serialize + serde::de::DeserializeOwned + Send + Sync + 'static> Message for T {}
