//! Idempotency keys: work runs at most once, and its duplicates get the first result.
//! [`Idempotency`] has an example.
//!
//! A record is running, done or in doubt. It is in doubt when its work failed, panicked, was
//! dropped or died, and nothing says that the effect did not happen. Nothing then runs again until
//! a [`recover`](Call::recover) hook or an operator's [`resolve`](Idempotency::resolve) settles it.
//! [`reconcile`](Call::reconcile) asks the hook in the background.
//!
//! | Feature | Adds |
//! |---|---|
//! | `redis` | `RedisStore`, for Redis and Valkey |
//! | `postgres`, `mysql`, `sqlite` | `PostgresStore`, `MySqlStore` and `SqliteStore`; `SqlStates`; and records and moves inside your own transaction |
//! | `testing` | the module `testing`, a suite for those who write a store |

#![cfg_attr(docsrs, feature(doc_cfg))]

mod admission;
mod background;
mod call;
mod claim;
mod detail;
mod error;
mod idempotency;
mod key;
mod layer;
pub mod machine;
mod memory;
mod operator;
mod ownership;
#[cfg(feature = "postgres")]
mod postgres;
mod reconcile;
mod record;
mod recovery;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "http")]
mod response;
mod settings;
#[cfg(feature = "sql")]
#[cfg_attr(not(any(feature = "mysql", feature = "sqlite")), allow(dead_code))]
mod sql;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;
mod waiting;

pub use call::{Call, Classified, Outcome, Unclassified};
pub use claim::{Claim, MAX_NOTE_LEN};
pub use detail::DoubtCause;
pub use error::Error;
pub use idempotency::Idempotency;
pub use key::{Key, MAX_ID_LEN, MAX_NAME_LEN, MAX_SCOPE_LEN};
pub use layer::{IdempotencyLayer, IdempotencyService, RecoverRequest};
pub use machine::{MachineError, Move, StateMachine};
pub use memory::MemoryStore;
pub use operator::{Inspection, Status};
#[cfg(feature = "postgres")]
pub use postgres::PostgresStore;
pub use recovery::{Doubt, NoRecovery, Recover, Recovery};
#[cfg(feature = "redis")]
pub use redis::{RedisConnectError, RedisStore};
#[cfg(feature = "mysql")]
pub use sql::MySqlStore;
#[cfg(feature = "sqlite")]
pub use sql::SqliteStore;
#[cfg(feature = "sql")]
pub use sql::{Backend, InTransaction, SqlStates, SqlStore, TransactionClaim};
pub use staunch_store::{
    codec,
    fingerprint::{Fingerprint, Fingerprinter, KeyError, as_set},
};
pub use store::{Store, StoreError};
