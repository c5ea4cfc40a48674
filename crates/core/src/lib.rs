//! The vocabulary that every part of staunch shares.
//!
//! - [`Class`] says what a failure means, and a [`Classifier`] finds it in a call's result.
//! - [`Error`] is the one flat error, and [`Stop`] is why staunch ended a call.
//! - [`Deadline`] says how long the caller will wait.
//! - A [`gate`] lets attempts in or refuses them, as a breaker or a limit does.
//! - [`events`] tells listeners, `tracing` and `metrics` what happened.
//!
//! Applications depend on the `staunch` crate, which re-exports these. What is hidden from this
//! documentation is shared workings of the other staunch crates, and can change at any time.

#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod causes;
mod class;
mod classifier;
pub mod deadline;
mod error;
pub mod events;
pub mod gate;
pub mod integrations;
#[doc(hidden)]
pub mod internal;
mod keyed;
mod lift;
pub mod nested;
mod setting;
mod stop;
#[cfg(feature = "testing")]
pub mod testing;

pub use causes::{ByCauses, ByReport};
pub use class::{Class, Classify, Failure, Kind};
pub use classifier::{ByClass, ByError, Classifier, WithText};
pub use deadline::Deadline;
pub use error::{BoxError, Boxed, Error, StdErrorElseUseIntoAnyhowOrBoxed};
#[cfg(feature = "anyhow")]
pub use integrations::anyhow::Summary;
#[cfg(feature = "http")]
pub use integrations::problem;
pub use keyed::{Idle, Keyed};
pub use lift::{Lift, LiftFuture, LiftLayer};
pub use nested::NestedCalls;
pub use setting::SettingError;
pub use stop::{KeyRefusal, Stop};
pub use tokio_util::sync::CancellationToken;
