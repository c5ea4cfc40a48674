//! Polling a store for what another process will change.

use std::time::Duration;

use staunch_core::{Deadline, Stop, deadline::within_current};
use tokio::time::sleep;

/// Pauses between looks at something that another process will change. They grow by half each
/// time, with jitter, so a short wait ends promptly and a long one adds little load.
#[derive(Debug)]
pub struct Pauses {
    next: Duration,
    longest: Duration,
    end: Deadline,
}

impl Pauses {
    /// Pauses that grow from `first` to `longest`, for `limit` in all.
    pub fn new(first: Duration, longest: Duration, limit: Duration) -> Self {
        Self { next: first.min(longest), longest, end: Deadline::after(limit) }
    }

    /// Sleeps until the next look and returns `true`, or returns `false` if the limit has passed.
    /// The last pause ends at the limit, which leaves one more look.
    ///
    /// # Errors
    /// The current [`Deadline`] ended.
    pub async fn pause(&mut self) -> Result<bool, Stop> {
        let left = self.end.remaining().unwrap_or(Duration::MAX);
        if left.is_zero() {
            return Ok(false);
        }
        let pause = rand::random_range(self.next / 2..=self.next).min(left);
        self.next = self.next.saturating_add(self.next / 2).min(self.longest);
        within_current(sleep(pause)).await?;
        Ok(true)
    }
}
