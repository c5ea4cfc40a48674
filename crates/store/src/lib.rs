//! What every part of staunch that talks to a server needs, written once.
//!
//! `staunch` re-exports the few items that its users need.

#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod background;
mod backlog;
#[cfg(feature = "sql")]
pub mod batch;
#[cfg(feature = "values")]
pub mod codec;
#[cfg(feature = "sql")]
#[cfg_attr(not(all(feature = "mysql", feature = "postgres")), allow(dead_code))]
mod connections;
#[cfg(feature = "due")]
pub mod due;
mod error;
#[cfg(feature = "values")]
pub mod fingerprint;
pub mod lease;
#[cfg(feature = "sql")]
pub mod portable;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "sql")]
pub mod sqlstate;
#[cfg(feature = "tls")]
pub mod tls;
#[cfg(feature = "sql")]
mod transaction;
pub mod wait;
#[cfg(feature = "values")]
pub mod watch;

pub use backlog::Backlog;
#[cfg(feature = "sql")]
pub use connections::{Connections, HeldConnection, MySqlSession, SilenceWatch};
pub use error::StoreError;
#[cfg(feature = "sql")]
pub use transaction::{AnyTransaction, Rows};
