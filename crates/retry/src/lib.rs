//! Retry that leaves alone what may have taken effect, keeps within deadlines, and is paid for from
//! a budget so that it cannot start a storm.
//!
//! [`Retry`] holds the settings, and builds a [`Retrier`] to share between calls.
//!
//! [`Retry`] has an example.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod attempt;
mod backoff;
mod budget;
mod call;
#[cfg(feature = "backoff")]
mod compat;
mod engine;
mod fallback;
mod hedge;
pub mod layer;
mod one_off;
mod retrier;
mod settings;
mod shapes;

pub use attempt::Attempt;
pub use backoff::{Backoff, Delays, Jitter};
pub use budget::Budget;
pub use call::{Attempts, Call, Calling};
pub use engine::{Engine, Gates, Plan};
pub use fallback::{FallbackFuture, FallbackLayer, FallbackService};
pub use hedge::Hedge;
pub use layer::{RetryLayer, TimeoutLayer};
pub use one_off::one_off;
pub use retrier::Retrier;
pub use settings::{Retry, Rule};
pub use shapes::{ItemOutcome, Polling, Refresh, Refreshing, Streaming};
pub use staunch_core::{Class, Classify, Deadline, Error, LiftLayer, Stop};
