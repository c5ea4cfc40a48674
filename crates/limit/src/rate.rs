//! The rate limit: governor's algorithm on tokio's clock, with a fair queue.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};
use parking_lot::Mutex;
use staunch_core::{Deadline, Stop};
use tokio::time::{Instant, sleep};

use crate::{
    RateLimit,
    queue::{Queue, Wait},
};

#[derive(Debug)]
pub(crate) struct Rate {
    settings: RateLimit,
    governor: RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<Duration>>,
    queue: Queue,
    /// Held by the waiter at the head of the queue. It is granted in order of arrival.
    head: tokio::sync::Mutex<()>,
    last_exhausted: Mutex<Option<Instant>>,
}

#[derive(Debug)]
struct TokioClock(Instant);

impl Clock for TokioClock {
    type Instant = Duration;

    fn now(&self) -> Duration {
        self.0.elapsed()
    }
}

impl Rate {
    pub(crate) fn new(settings: &RateLimit) -> Option<Self> {
        let quota = Quota::with_period(settings.period())?;
        let quota = quota.allow_burst(NonZeroU32::new(settings.burst)?);
        let governor = RateLimiter::direct_with_clock(quota, TokioClock(Instant::now()));
        let (queue, head, last_exhausted) = Default::default();
        Some(Self { settings: settings.clone(), governor, queue, head, last_exhausted })
    }

    pub(crate) fn has(&self, settings: &RateLimit) -> bool {
        let key = |it: &RateLimit| (it.period(), it.burst, it.max_wait);
        key(&self.settings) == key(settings)
    }

    /// Takes a turn now, or gives a wait that ends with one.
    pub(crate) fn take(self: &Arc<Self>) -> Result<Option<Wait>, Stop> {
        let (ahead, period) = (self.queue.len(), self.settings.period());
        let wait = match ahead {
            0 => match self.try_take() {
                Ok(()) => return Ok(None),
                Err(wait) => wait,
            },
            // Asking governor would take the turn of someone who is waiting.
            _ => period.saturating_mul(ahead.saturating_add(1)),
        };
        *self.last_exhausted.lock() = Some(Instant::now());

        let (max_wait, refusal) = (self.settings.max_wait, Stop::rate_limited(wait));
        if wait > max_wait || Deadline::current().remaining().is_some_and(|left| wait >= left) {
            return Err(refusal);
        }
        let rate = self.clone();
        let turn = async move {
            let _head = rate.head.lock().await;
            while let Err(wait) = rate.try_take() {
                sleep(wait).await;
            }
        };
        // The check of `wait` bounds the queue.
        self.queue.join(u32::MAX, max_wait, refusal, turn).map(Some)
    }

    fn try_take(&self) -> Result<(), Duration> {
        self.governor.check().map_err(|later| later.wait_time_from(self.governor.clock().now()))
    }

    /// Whether its allowance has had time to come back since it last ran out.
    pub(crate) fn is_rested(&self) -> bool {
        let refill = self.settings.period() * self.settings.burst;
        self.last_exhausted.lock().is_none_or(|at| at.elapsed() > refill)
    }
}
