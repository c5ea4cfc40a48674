//! A lock by name, across processes on Redis or within one process.
//!
//! A process can be paused for longer than any lease, so no distributed lock can promise by itself
//! that only one holder acts. Each [`Guard`] therefore carries a fence, a number greater than every
//! earlier holder's. Give it to the resource, and have the resource refuse a lower one.
//!
//! [`Locks`] has an example.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod error;
mod guard;
mod local;
mod locks;
#[cfg(feature = "redis")]
mod remote;

pub use error::Error;
pub use guard::Guard;
pub use locks::Locks;
