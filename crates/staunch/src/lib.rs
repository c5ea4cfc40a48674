//! A resilience toolkit for async Rust on tokio. With default settings it does not repeat an
//! effect, it does not make an outage worse, and it finishes what was committed.
//!
//! Begin with [the tutorial](manual::tutorial), which is part of [the manual](manual).
//!
//! ```
//! use staunch::{Classify, Error, Policy};
//!
//! #[derive(Debug, Classify)]
//! enum PayError {
//!     #[class(transient)]
//!     Unreachable,
//!     #[class(permanent)]
//!     Declined,
//! }
//!
//! # async fn charge() -> Result<u32, PayError> { Err(PayError::Declined) }
//! # tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
//! let payments = Policy::standard("payments");
//! match payments.call(|| charge()).await {
//!     Ok(receipt) => println!("paid: {receipt}"),
//!     Err(Error::Failed { error: PayError::Declined, .. }) => println!("declined"),
//!     Err(error) if error.may_have_taken_effect() => println!("ask the gateway"),
//!     Err(_) => println!("not charged; try later"),
//! }
//! # });
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `retry`, `breaker`, `limit`, `policy`, `idempotency` | The defaults: those parts, all in process |
//! | `anyhow`, `derive` | Also defaults: classes for anyhow's errors, and `#[derive(Classify)]` |
//! | `http` | Layers for axum and hyper, servers and clients |
//! | `reqwest` | The client's layer for reqwest and reqwest-middleware, with no server |
//! | `tonic` | gRPC, servers and clients |
//! | `lock`, `cache` | A fenced lock and a two-tier cache |
//! | `sql`, `saga` | Lazy and retried transactions on sqlx, and sagas |
//! | `outbox` | Messages that are written in a transaction, and delivered once it commits |
//! | `redis`, `postgres`, `mysql`, `sqlite` | Those stores, for each part that is on. `redis` also lets processes share limits |
//! | `postgres-changes` | Invalidation of the cache from Postgres's log |
//! | `config` | Policies from files |
//! | `metrics` | Counters for the `metrics` crate |
//! | `testing` | Fault injection, an event recorder, a check of your classes, and suites for your own stores |
//! | `backoff` | The `backoff` crate's schedules and errors |

#![cfg_attr(docsrs, feature(doc_cfg))]

/// The manual. Begin with [the tutorial](manual::tutorial), and read
/// [the checklist](manual::production) before you go live.
// `tests/docs` runs its examples, which need more crates than this one has.
#[cfg(all(doc, not(doctest)))]
pub mod manual {
    include!(concat!(env!("OUT_DIR"), "/manual.rs"));
}

#[cfg(feature = "breaker")]
#[doc(inline)]
pub use staunch_breaker::{self as breaker, Breaker, BreakerLayer, Circuit};
#[cfg(feature = "cache")]
#[doc(inline)]
pub use staunch_cache as cache;
#[cfg(feature = "anyhow")]
pub use staunch_core::Summary;
#[cfg(feature = "testing")]
pub use staunch_core::testing;
pub use staunch_core::{
    BoxError, Boxed, ByCauses, ByClass, ByError, ByReport, CancellationToken, Class, Classifier,
    Classify, Deadline, Error, Failure, Idle, KeyRefusal, Keyed, Kind, Lift, LiftFuture, LiftLayer,
    SettingError, StdErrorElseUseIntoAnyhowOrBoxed, Stop, WithText, causes, deadline, events, gate,
    known_cause,
};
#[cfg(feature = "derive")]
pub use staunch_derive::Classify;
#[cfg(any(feature = "http", feature = "reqwest"))]
#[doc(inline)]
pub use staunch_http as http;
#[cfg(feature = "idempotency")]
#[doc(inline)]
pub use staunch_idempotency::{self as idempotency, IdempotencyLayer};
#[cfg(feature = "limit")]
#[doc(inline)]
pub use staunch_limit::{self as limit, Adaptive, Bulkhead, LimitLayer, Limiter, RateLimit};
#[cfg(feature = "lock")]
#[doc(inline)]
pub use staunch_lock as lock;
#[cfg(feature = "outbox")]
#[doc(inline)]
pub use staunch_outbox as outbox;
#[cfg(feature = "config")]
pub use staunch_policy::{Policies, PolicyFile, UnknownPolicy};
#[cfg(feature = "policy")]
pub use staunch_policy::{
    Policy, PolicyBuilder, PolicyFuture, PolicyGates, PolicyLayer, PolicyService,
};
#[cfg(feature = "redis")]
#[doc(inline)]
pub use staunch_redis as redis;
#[cfg(feature = "retry")]
#[doc(inline)]
pub use staunch_retry::{
    self as retry, Attempt, Backoff, Budget, FallbackLayer, Hedge, ItemOutcome, Jitter, Refresh,
    Retrier, Retry, RetryLayer, Rule, TimeoutLayer, one_off as retry,
};
#[cfg(feature = "saga")]
#[doc(inline)]
pub use staunch_saga as saga;
#[cfg(feature = "sql")]
#[doc(inline)]
pub use staunch_sql as sql;
pub use staunch_store::{StoreError, background::shutdown};
