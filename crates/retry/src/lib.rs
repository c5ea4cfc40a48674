//! Retry that leaves alone what may have taken effect, keeps within deadlines, and is paid for from
//! a budget so that it cannot start a storm.
//!
//! [`Retry`] holds the settings, and builds a [`Retrier`] to share between calls.
//!
//! ```
//! # use {staunch_retry::Retry, std::io};
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), staunch_core::BoxError> {
//! let retrier = Retry::new().max_attempts(5).build("inventory")?;
//! let answer = retrier.call_with(|attempt| async move {
//!     match attempt.number() {
//!         1 => Err(io::Error::from(io::ErrorKind::ConnectionRefused)),
//!         number => Ok(number),
//!     }
//! });
//! assert_eq!(answer.await?, 2);
//! # Ok(()) }
//! ```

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
