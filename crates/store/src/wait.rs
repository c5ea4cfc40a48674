//! Waiting on a store: for another owner to finish, or for the store to come back.

use std::time::Duration;

use staunch_core::{Deadline, Stop, deadline::within_current};
use tokio::time::{Instant, sleep, timeout};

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

/// Repeats bookkeeping, such as recording a result or releasing a lease, until it succeeds or
/// `limit` passes. It ignores the caller's deadline. `step` must be safe to repeat.
///
/// # Errors
/// The last error, or `None` if no try ended in time.
pub async fn persist<T, E, F>(limit: Duration, mut step: impl FnMut() -> F) -> Result<T, Option<E>>
where
    F: Future<Output = Result<T, E>>,
{
    let started = Instant::now();
    let mut pauses = Pauses::new(Duration::from_millis(50), Duration::from_secs(2), limit);
    let mut last = None;
    let tries = async {
        loop {
            match timeout(limit.saturating_sub(started.elapsed()), step()).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => last = Some(error),
                Err(_) => {}
            }
            if pauses.pause().await != Ok(true) {
                return Err(last.take());
            }
        }
    };
    Deadline::never().detach(tries).await
}
