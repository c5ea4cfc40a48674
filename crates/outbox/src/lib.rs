//! An outbox: messages that are written in your transaction, and delivered if it commits, through
//! crashes, deploys and outages.
//!
//! [`Outbox`] has an example.

#![cfg_attr(docsrs, feature(doc_cfg))]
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
