//! Cache-aside behind one call: this process's memory, then Redis, then your loader.
//!
//! However many callers miss a key at once, in however many processes, one of them loads it. A
//! load that an invalidation overtakes is never stored.
//!
//! [`Cache`] has an example.

#![cfg_attr(docsrs, feature(doc_cfg))]
// Only Redis implements the shared tier's trait.
#![cfg_attr(not(feature = "redis"), allow(dead_code))]

mod backlog;
mod builder;
mod cache;
mod changes;
mod doubt;
mod entry;
mod error;
mod filter;
mod filter_build;
mod hot;
mod inner;
mod invalidate;
mod lead;
mod load;
mod loader;
mod loader_permits;
mod local;
#[cfg(feature = "postgres-changes")]
mod postgres;
mod read;
#[cfg(feature = "redis")]
mod redis;
mod settings;
mod shared;
mod spawn;
mod stats;
mod warm;

pub use builder::Builder;
pub use cache::Cache;
pub use changes::Affected;
pub use error::Error;
pub use hot::HotKey;
#[cfg(feature = "postgres-changes")]
pub use postgres::{PostgresChanges, Row, decode_for_fuzzing};
pub use stats::Stats;
pub use staunch_store::StoreError;
pub use warm::Progress;

/// What a cache can hold. A hit clones the value, so keep a large one in an `Arc`.
pub trait Cacheable:
    Clone + Send + Sync + serde::Serialize + serde::de::DeserializeOwned + 'static
{
}

impl<V> Cacheable for V where
    V: Clone + Send + Sync + serde::Serialize + serde::de::DeserializeOwned + 'static
{
}
