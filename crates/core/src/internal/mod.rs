//! What only staunch's own crates use. It can change at any time.

mod alarm;
mod assemble;
mod counter;
mod per_thread;
mod timer;
mod weak_list;

use std::time::Duration;

pub use alarm::Alarm;
pub use assemble::{Assemble, Configure, StepSettings};
pub use counter::{Padded, StripedCounter};
pub use per_thread::PerThreadArc;
use tokio::time::Instant;
pub use weak_list::WeakList;

pub use crate::{deadline::ambient::with_deadline_at, lift::take_ready};

/// The earlier of two limits, where `None` is no limit.
#[inline]
pub fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}

/// `start + wait`, or `None` if that is so distant that tokio's timer could overflow.
#[inline]
pub fn later(start: Instant, wait: Duration) -> Option<Instant> {
    if wait < CENTURY { start.checked_add(wait) } else { None }
}

/// `start + wait`, with the wait cut to a century so that tokio's timer cannot overflow.
pub fn saturating_later(start: Instant, wait: Duration) -> Instant {
    start + wait.min(CENTURY)
}

const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
