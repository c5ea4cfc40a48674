//! Schedules written for the `backoff` crate.

use ::backoff::{ExponentialBackoff, backoff::Backoff as Foreign};

use crate::{Backoff, Retry};

impl Backoff {
    /// The delays of one of the `backoff` crate's backoffs. Each call resets a copy of it at its
    /// first failure.
    pub fn from_backoff(foreign: impl Foreign + Clone + Send + Sync + 'static) -> Self {
        Self::from_fn(move || {
            let mut foreign = foreign.clone();
            foreign.reset();
            std::iter::from_fn(move || foreign.next_backoff())
        })
    }
}

/// Retries for as long as the backoff gives delays, as that crate does, but within the budget.
impl From<ExponentialBackoff> for Retry {
    fn from(foreign: ExponentialBackoff) -> Self {
        Self::new().max_attempts(u32::MAX).backoff(Backoff::from_backoff(foreign))
    }
}
