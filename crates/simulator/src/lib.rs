//! Callers and a service in virtual time.
//!
//! A [`Scenario`] says how calls arrive and how the service behaves. [`simulate`] runs a [`Client`]
//! through it, with the real policy, and gives a [`Report`]. [`grid`] draws scenarios at random and
//! holds reports to the standard policy's promises.

mod client;
pub mod grid;
mod report;
mod scenario;
mod server;
mod traffic;

pub use client::Client;
pub use report::{Process, Report};
pub use scenario::{Arrivals, Capacity, Fault, Outage, Scenario};
pub use traffic::simulate;
