//! Work that is due: rows that any process claims in batches, holds under a lease, tries again on a
//! schedule, and parks when it gives up. The outbox and sagas both run on this.

mod error;
mod job_lease;
mod room;
mod schedule;
mod worker;

pub use error::{Carried, WorkError};
pub use job_lease::JobLease;
pub use room::{Place, Places};
pub use schedule::Schedule;
pub use worker::{Found, Pace, Worker, grace};
