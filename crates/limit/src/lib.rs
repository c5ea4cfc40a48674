//! Limits on how many calls run at once, and on how often they start.
//!
//! [`Bulkhead`], [`Adaptive`] and [`RateLimit`] are settings. Each builds a [`Limiter`].
//!
//! [`RateLimit`] has an example.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod adaptive;
mod cost;
mod gate;
mod layer;
mod limiter;
mod queue;
mod rate;
mod settings;
#[cfg(feature = "redis")]
mod shared;
mod sharing;
mod slots;
mod window;

pub use cost::Costing;
pub use gate::LimitPass;
pub use layer::{LimitFuture, LimitLayer, LimitService};
pub use limiter::Limiter;
pub use settings::{Adaptive, Bulkhead, Limits, RateLimit};
pub use sharing::LimitStore;
pub use staunch_core::{Class, Classify, Error, Stop};

/// Leave for one call, from [`Limiter::acquire`]. Dropping it frees the slot.
pub type Permit = staunch_core::gate::Permit<Limiter>;
