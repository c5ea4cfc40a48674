//! The rate limit: the generic cell rate algorithm, with a fair queue.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use staunch_core::{Deadline, Stop};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use crate::{
    RateLimit,
    queue::{Queue, Wait},
};

/// Timers wake a millisecond or two late. A limit with no burst to absorb that would lose the time
/// at every turn, so it makes up for turns that are taken up to this late.
const TIMER_LATENESS: Duration = Duration::from_millis(4);
/// With turns this far apart the loss is under 2%, and exact spacing is worth more.
const SLOW_PERIOD: Duration = Duration::from_millis(100);

/// New settings replace only the turns, so calls that are waiting stay in the one queue.
#[derive(Debug, Default)]
pub(crate) struct Rate {
    /// `None` while there is no limit.
    turns: RwLock<Option<Turns>>,
    changed: Notify,
    queue: Queue,
    /// Held by the waiter at the head of the queue. It is granted in order of arrival.
    head: tokio::sync::Mutex<()>,
    last_exhausted: Mutex<Option<Instant>>,
}

/// When calls may start. Times are in nanoseconds since the limit began.
#[derive(Debug)]
struct Turns {
    settings: RateLimit,
    born: Instant,
    period: u64,
    /// How far ahead of its turn a call may start.
    earliness: u64,
    /// How far behind its turn a call may start without delaying the later turns.
    lateness: u64,
    /// The next turn, if calls are evenly spaced. It is 0 until the first call.
    next: AtomicU64,
}

impl Turns {
    fn new(settings: &RateLimit) -> Self {
        let period = settings.period();
        let earliness = period * (settings.burst - 1);
        let makes_up = earliness < TIMER_LATENESS && period < SLOW_PERIOD;
        Self {
            settings: settings.clone(),
            born: Instant::now(),
            period: period.as_nanos() as u64,
            earliness: earliness.as_nanos() as u64,
            lateness: if makes_up { TIMER_LATENESS.as_nanos() as u64 } else { 0 },
            next: AtomicU64::new(0),
        }
    }

    /// Takes a turn, or says how long it is until there is one.
    fn take(&self) -> Result<(), Duration> {
        let now = self.born.elapsed().as_nanos() as u64;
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
    pub(crate) fn configure(&self, settings: Option<&RateLimit>) {
        let key = |it: &RateLimit| (it.period(), it.burst, it.max_wait);
        let mut turns = self.turns.write();
        if turns.as_ref().map(|turns| key(&turns.settings)) != settings.map(key) {
            *turns = settings.map(Turns::new);
            self.changed.notify_waiters();
        }
    }

    /// Takes a turn now, or gives a wait that ends with one.
    pub(crate) fn take(self: &Arc<Self>) -> Result<Option<Wait>, Stop> {
        let Some(turns) = &*self.turns.read() else { return Ok(None) };
        let wait = match self.queue.len() {
            0 => match turns.take() {
                Ok(()) => return Ok(None),
                Err(wait) => wait,
            },
            // The next turn belongs to someone who is waiting.
            ahead => turns.settings.period().saturating_mul(ahead.saturating_add(1)),
        };
        *self.last_exhausted.lock() = Some(Instant::now());

        let (max_wait, refusal) = (turns.settings.max_wait, Stop::rate_limited(wait));
        if wait > max_wait || Deadline::current().remaining().is_some_and(|left| wait >= left) {
            return Err(refusal);
        }
        // The check of `wait` bounds the queue.
        self.queue.join(u32::MAX, max_wait, refusal, self.clone().wait_for_turn()).map(Some)
    }

    async fn wait_for_turn(self: Arc<Self>) {
        let _head = self.head.lock().await;
        loop {
            let changed = self.changed.notified();
            let Some(Err(wait)) = self.turns.read().as_ref().map(Turns::take) else { return };
            let _ = timeout(wait, changed).await;
        }
    }

    /// Whether its allowance has had time to come back since it last ran out.
    pub(crate) fn is_rested(&self) -> bool {
        let Some(Turns { settings, .. }) = &*self.turns.read() else { return true };
        let refill = settings.period() * settings.burst;
        self.last_exhausted.lock().is_none_or(|at| at.elapsed() > refill)
    }
}
