//! What every part of staunch that talks to a server needs, written once.
//!
//! Users of staunch need only [`background::shutdown`], which is `staunch::shutdown`.

pub mod background;
mod backlog;
#[cfg(feature = "sql")]
mod connections;
pub mod lease;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "sql")]
pub mod sqlstate;
pub mod wait;

pub use backlog::Backlog;
#[cfg(feature = "sql")]
pub use connections::{Connections, HeldConnection};
