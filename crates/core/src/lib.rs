//! The vocabulary that every part of staunch shares.
//!
//! - [`Class`] says what a failure means, and a [`Classifier`] finds it in a call's result.
//! - [`Error`] is the one flat error, and [`Stop`] is why staunch ended a call.
//! - [`Deadline`] says how long the caller will wait.
//! - [`events`] tells listeners, `tracing` and `metrics` what happened.
//!
//! Applications depend on the `staunch` crate, which re-exports these. What is hidden from this
//! documentation is shared workings of the other staunch crates, and can change at any time.

mod class;
mod classifier;
pub mod deadline;
mod error;
pub mod events;
mod keyed;
#[doc(hidden)]
pub mod lease;
mod lift;
#[cfg(feature = "http")]
#[doc(hidden)]
pub mod problem;
mod setting;
#[cfg(feature = "tonic")]
mod status;
mod stop;
#[doc(hidden)]
pub mod stripe;
#[doc(hidden)]
pub mod tally;
#[cfg(feature = "testing")]
pub mod testing;
mod verdict;
#[doc(hidden)]
pub mod wait;

pub use class::{Class, Classify, Failure, Kind};
pub use classifier::{ByClass, ByError, Classifier, WithText};
pub use deadline::Deadline;
pub use error::{BoxError, Boxed, Error};
pub use keyed::{Idle, Keyed};
#[doc(hidden)]
pub use lift::take_ready;
pub use lift::{Lift, LiftFuture, LiftLayer};
pub use setting::SettingError;
pub use stop::{KeyRefusal, Stop};
pub use tokio_util::sync::CancellationToken;
#[doc(hidden)]
pub use verdict::Verdict;
