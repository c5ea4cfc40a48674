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
mod policy;

pub use builder::PolicyBuilder;
#[cfg(feature = "config")]
pub use config::{Policies, PolicyFile, UnknownPolicy};
pub use policy::Policy;
use staunch_core::ByClass;
use staunch_retry::layer::{AttemptLayer, Cloned, Lifting};

/// A [`Policy`] as tower middleware: `PolicyLayer::new(policy)`.
///
/// It turns the service's error `E` into `Error<E>`. Above other staunch layers, which have done
/// that already, add [`stacked`](AttemptLayer::stacked).
pub type PolicyLayer<C = ByClass, Q = Cloned> = AttemptLayer<Policy, Lifting, C, Q>;
