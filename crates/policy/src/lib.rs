//! [`Policy`]: timeouts, retry or hedging, a breaker and limits, in one fixed order.
//!
//! ```
//! # use {staunch_policy::Policy, std::io};
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch_core::BoxError> {
//! let payments = Policy::standard("payments");
//! let receipt = payments.call(|| async { Ok::<_, io::Error>("paid") }).await?;
//! assert_eq!(receipt, "paid");
//! # Ok(()) }
//! ```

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
