//! A circuit breaker: it stops calls to a service that is down, and probes for its return.
//!
//! [`Breaker`] holds the settings, and builds a [`Circuit`], which is the running breaker.
//!
//! [`Breaker`] has an example.

mod circuit;
mod latency;
mod layer;
mod machine;
mod runs;
mod settings;
mod sync;
mod window;

pub use circuit::{Circuit, CircuitPass};
pub use layer::{BreakerFuture, BreakerLayer, BreakerService};
pub use settings::Breaker;
pub use staunch_core::{Class, Classify, Error, Stop, events::State};

/// Leave for one call, from [`Circuit::permit`].
pub type Permit = staunch_core::gate::Permit<Circuit>;
