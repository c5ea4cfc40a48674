//! When to try a job again, and when to give up.

use std::time::Duration;

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(3600);
/// The delay that follows this many failures is the last one under [`LONGEST`].
const DOUBLINGS: u32 = 12;
/// A longer hint is more likely a mistake than a plan.
const LONGEST_HINT: Duration = Duration::from_secs(86_400);

/// Delays that double from 1 s to an hour, until they add up to `limit`.
///
/// It counts failures and not the time that has passed, so a job loses nothing while no worker runs.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// How long to keep trying.
    pub limit: Duration,
}

impl Schedule {
    /// The delay after a job's `failures`-th failure, or `None` if it is time to give up.
    pub fn delay(self, failures: u32, hint: Option<Duration>) -> Option<Duration> {
        let earlier = failures.saturating_sub(1);
        let (doubled, level) = (earlier.min(DOUBLINGS), earlier.saturating_sub(DOUBLINGS));
        let next = FIRST * (1 << doubled);
        let left = self.limit.saturating_sub(next - FIRST + LONGEST * level);
        let delay = next.min(LONGEST).min(left).mul_f64(rand::random_range(0.75..1.25));
        (!left.is_zero()).then(|| hint.map_or(delay, |hint| delay.max(Self::after_hint(hint))))
    }

    /// The delay for a job that was told to wait. Jobs that were told together come back apart.
    pub fn after_hint(hint: Duration) -> Duration {
        hint.clamp(FIRST, LONGEST_HINT).mul_f64(rand::random_range(1.0..1.1))
    }
}
