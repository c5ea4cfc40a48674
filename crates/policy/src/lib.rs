//! [`Policy`]: timeouts, retry or hedging, a breaker and limits, in one fixed order.
//!
//! [`Policy`] has an example.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod builder;
#[cfg(feature = "config")]
mod config;
mod explain;
mod layer;
mod policy;

pub use builder::PolicyBuilder;
#[cfg(feature = "config")]
pub use config::{Policies, PolicyFile, UnknownPolicy};
pub use layer::{PolicyFuture, PolicyLayer, PolicyService};
pub use policy::{Policy, PolicyGates};
