//! Limits on how many calls run at once, and on how often they start.
//!
//! [`Bulkhead`], [`Adaptive`] and [`RateLimit`] are settings. Each builds a [`Limiter`].
//!
//! ```
//! # use {staunch_limit::{RateLimit, Stop}, std::{io, time::Duration}};
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), staunch_core::BoxError> {
//! let texts = RateLimit::per_second(1).build("sms")?;
//! let send = || async { Ok::<_, io::Error>(()) };
//! texts.call(send).await?;
//! let refused = texts.call(send).await.unwrap_err();
//! assert_eq!(refused.retry_after(), Some(Duration::from_secs(1)));
//! # Ok(()) }
//! ```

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
