//! The rate limit: the generic cell rate algorithm, with a fair queue.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use staunch_core::{Deadline, Stop};
use tokio::time::{Instant, sleep};

use crate::{
    RateLimit,
    queue::{Queue, Wait},
};

/// Timers wake a millisecond or two late. A limit with no burst to absorb that would lose the time
/// at every turn, so it makes up for turns that are taken up to this late.
const TIMER_LATENESS: Duration = Duration::from_millis(4);
/// With turns this far apart the loss is under 2%, and exact spacing is worth more.
const SLOW_PERIOD: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct Rate {
    settings: RateLimit,
    turns: Turns,
    born: Instant,
    queue: Queue,
    /// Held by the waiter at the head of the queue. It is granted in order of arrival.
    head: tokio::sync::Mutex<()>,
    last_exhausted: Mutex<Option<Instant>>,
}

/// When calls may start. Times are in nanoseconds since the limit began.
#[derive(Debug)]
struct Turns {
    period: u64,
    /// How far ahead of its turn a call may start.
    earliness: u64,
    /// How far behind its turn a call may start without delaying the later turns.
    lateness: u64,
    /// The next turn, if calls are evenly spaced. It is 0 until the first call.
    next: AtomicU64,
}

impl Turns {
    fn new(period: Duration, burst: u32) -> Self {
        let earliness = period * (burst - 1);
        let makes_up = earliness < TIMER_LATENESS && period < SLOW_PERIOD;
        Self {
            period: period.as_nanos() as u64,
            earliness: earliness.as_nanos() as u64,
            lateness: if makes_up { TIMER_LATENESS.as_nanos() as u64 } else { 0 },
            next: AtomicU64::new(0),
        }
    }

    /// Takes a turn, or says how long it is until there is one.
    fn take(&self, now: u64) -> Result<(), Duration> {
        let taken = self.next.fetch_update(Relaxed, Relaxed, |next| {
            let was_quiet = next == 0 || now > next + self.lateness;
            let turn = if was_quiet { now } else { next };
            (turn <= now + self.earliness).then_some(turn + self.period)
        });
        taken.map(drop).map_err(|next| Duration::from_nanos(next - self.earliness - now))
    }
}

impl Rate {
    /// `settings` must have been checked.
    pub(crate) fn new(settings: &RateLimit) -> Self {
        Self {
            settings: settings.clone(),
            turns: Turns::new(settings.period(), settings.burst),
            born: Instant::now(),
            queue: Queue::default(),
            head: tokio::sync::Mutex::new(()),
            last_exhausted: Mutex::new(None),
        }
    }

    pub(crate) fn has(&self, settings: &RateLimit) -> bool {
        let key = |it: &RateLimit| (it.period(), it.burst, it.max_wait);
        key(&self.settings) == key(settings)
    }

    /// Takes a turn now, or gives a wait that ends with one.
    pub(crate) fn take(self: &Arc<Self>) -> Result<Option<Wait>, Stop> {
        let wait = match self.queue.len() {
            0 => match self.try_take() {
                Ok(()) => return Ok(None),
                Err(wait) => wait,
            },
            // The next turn belongs to someone who is waiting.
            ahead => self.settings.period().saturating_mul(ahead.saturating_add(1)),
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
        self.turns.take(self.born.elapsed().as_nanos() as u64)
    }

    /// Whether its allowance has had time to come back since it last ran out.
    pub(crate) fn is_rested(&self) -> bool {
        let refill = self.settings.period() * self.settings.burst;
        self.last_exhausted.lock().is_none_or(|at| at.elapsed() > refill)
    }
}
