//! A lock by name, across processes on Redis or within one process.
//!
//! A process can be paused for longer than any lease, so no distributed lock can promise by itself
//! that only one holder acts. Each [`Guard`] therefore carries a fence, a number greater than every
//! earlier holder's. Give it to the resource, and have the resource refuse a lower one.
//!
//! ```
//! # use std::time::Duration;
//! use staunch_lock::{Error, Locks};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Error> {
//! let locks = Locks::in_process(); // or Locks::new(redis)
//! let guard = locks.acquire("store-42", Duration::from_secs(3)).await?;
//! assert!(matches!(locks.try_acquire("store-42").await, Err(Error::Busy)));
//! let fence = guard.fence();
//! guard.release().await?;
//! assert!(locks.try_acquire("store-42").await?.fence() > fence);
//! # Ok(()) }
//! ```

mod error;
mod guard;
mod local;
mod locks;
#[cfg(feature = "redis")]
mod remote;

pub use error::Error;
pub use guard::Guard;
pub use locks::Locks;
