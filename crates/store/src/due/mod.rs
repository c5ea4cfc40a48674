//! Work that is due: rows that any process claims in batches, holds under a lease, tries again on a
//! schedule, and parks when it gives up. The outbox and sagas both run on this.

mod error;
mod room;
mod schedule;
mod tenure;
mod worker;

pub use error::{Carried, WorkError};
pub use room::{Place, Places};
pub use schedule::Schedule;
pub use tenure::Tenure;
pub use worker::{Found, Pace, Worker, grace};
