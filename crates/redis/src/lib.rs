//! One handle to Redis or Valkey for staunch's idempotency store, lock, cache and shared limits.
//!
//! [`Redis`] hides the topology (one node, Sentinel or Cluster), reconnects by itself and bounds
//! every wait. Its unit of work is the [`Step`]: one atomic run of a Lua function. Steps that wait
//! at the same moment share a script call.
//!
//! [`Redis`] has an example.

mod batch;
mod builder;
mod connect;
mod connection;
mod durability;
mod error;
mod evaluate;
mod eviction;
mod handle;
mod key;
mod link;
mod node;
mod pending;
mod pubsub;
mod scan;
mod script;
mod step;
mod topology;
mod wire;

pub use builder::Builder;
pub use durability::Forgetful;
pub use error::{Error, ErrorKind};
pub use eviction::EvictionWatch;
pub use handle::Redis;
pub use key::{key, key_parts};
pub use pubsub::{Notice, Subscription};
/// The client library underneath, for building commands and reading replies.
pub use redis as driver;
pub use scan::{Page, starts_with};
pub use script::Script;
pub use step::Step;
