//! What one attempt shows of a service's health.

use crate::{Class, Deadline, Failure};

/// What one attempt shows of a service's health. Breakers and adaptive limits learn from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The service answered, if only to refuse.
    Healthy,
    /// The service failed.
    Unhealthy,
    /// The caller left first. Only the time that it had waited shows anything.
    Abandoned,
    /// The attempt never left this process.
    Unsent,
}

impl Verdict {
    /// The verdict on an attempt that returned. Call it under the caller's deadline.
    #[inline]
    pub fn of(failure: Option<Failure>) -> Self {
        failure.map_or(Self::Healthy, Self::of_failure)
    }

    fn of_failure(failure: Failure) -> Self {
        // Work that obeys the caller's deadline reports it as a timeout of its own.
        if failure.class == Class::Uncertain && Deadline::current().check().is_err() {
            if failure.may_have_taken_effect { Self::Abandoned } else { Self::Unsent }
        } else if failure.local {
            Self::Unsent
        } else if failure.class.counts_against_breaker() {
            Self::Unhealthy
        } else {
            Self::Healthy
        }
    }
}
