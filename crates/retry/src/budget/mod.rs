//! The retry budget: which retries go, and when.
//!
//! Retries help while the service works, and only add load while it does not. So a retry waits
//! until the service is seen to work, and a few scouts go ahead to look.
//!
//! `ledger` has the rules, `queue` the retries that wait, and `hints` the pause for new calls.
//! None of them reads a clock or takes a lock; `account` does that for them.

mod account;
mod hints;
mod ledger;
mod queue;

use std::{fmt, time::Duration};

pub(crate) use account::{Account, Mark, Spender};
pub(crate) use hints::Arrival;
pub(crate) use ledger::{Request, Turn};
use staunch_core::SettingError;

/// Which retries a policy sends, across all its calls.
///
/// A retry goes once an attempt that started after its failure has been answered. Until then it
/// waits, and a small reserve pays for scouts that go without that proof. So a service that is
/// down gets next to no retries, and when it is back, the calls that waited still succeed.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Budget {
    reserve: u32,
    trickle: f64,
    per_success: f64,
    decay: Duration,
    max_wait: Duration,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            // Every process of a fleet has its own, so it is what one call needs, and one more.
            reserve: 3,
            trickle: 1.0 / 30.0,
            // Enough for every retry while up to a quarter of attempts fail.
            per_success: 0.1,
            decay: Duration::from_millis(1600),
            // The standard attempt timeout: proof can take as long as an attempt.
            max_wait: Duration::from_secs(10),
        }
    }
}

impl Budget {
    /// The default budget.
    pub fn new() -> Self {
        Self::default()
    }

    /// The retries that may go in an outage, with no proof that the service works. The default is 3.
    pub fn reserve(self, reserve: u32) -> Self {
        Self { reserve, ..self }
    }

    /// The retries added to the reserve each second of an outage. The default is one in 30 s.
    pub fn trickle(self, per_second: f64) -> Self {
        Self { trickle: per_second, ..self }
    }

    /// The credit that each success earns. A hedge costs 1, and so does a retry that had its proof
    /// and still failed. The default is 0.1.
    pub fn per_success(self, per_success: f64) -> Self {
        Self { per_success, ..self }
    }

    /// The time in which credit, or debt, falls to 37%. The default is 1.6 s.
    pub fn decay(self, decay: Duration) -> Self {
        Self { decay, ..self }
    }

    /// The longest that a retry waits for the budget, after its own delay. The default is 10 s.
    /// While nothing succeeds, the wait ends 3 s into the outage.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    pub(crate) fn longest_wait(&self) -> Duration {
        self.max_wait
    }

    pub(crate) fn check(&self) -> Result<(), SettingError> {
        let amount = |setting, value: f64| {
            let fix = "it must be from 0 to a million";
            SettingError::unless((0.0..=1e6).contains(&value), setting, value, fix)
        };
        amount("per_success", self.per_success)?;
        amount("trickle", self.trickle)?;
        SettingError::if_instant("decay", self.decay)
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { reserve, trickle, per_success, decay, max_wait } = self;
        write!(f, "a reserve of {reserve}")?;
        if let Ok(each) = Duration::try_from_secs_f64(trickle.recip()) {
            write!(f, " and one more every {each:.1?}")?;
        }
        write!(f, "; {per_success} for each success, decaying in {decay:?}")?;
        write!(f, "; a retry waits up to {max_wait:?}")
    }
}
