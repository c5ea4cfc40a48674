//! The rate limit of one process, with a fair queue. An average is kept by the generic cell rate
//! algorithm, and a strict limit by a [`Window`].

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
    cost::{Meter, Receipt},
    queue::{Grant, Queue, Wait},
    window::Window,
};

/// Timers wake a millisecond or two late. A limit with no burst to absorb that would lose the time
/// at every turn, so it makes up for turns that are taken up to this late.
const TIMER_LATENESS: Duration = Duration::from_millis(4);
/// With turns this far apart the loss is under 2%, and exact spacing is worth more.
const SLOW_PERIOD: Duration = Duration::from_millis(100);
/// A century, in nanoseconds. No debt puts the next turn later, so sums cannot overflow.
const LAST_TURN: u64 = 100 * 365 * 86_400 * 1_000_000_000;

/// New settings replace only the turns, so calls that are waiting stay in the one queue.
#[derive(Debug, Default)]
pub(crate) struct Rate {
    /// `None` while there is no limit.
    turns: RwLock<Option<Turns>>,
    /// What a strict limit has let through.
    window: Mutex<Window>,
    changed: Notify,
    queue: Queue,
    /// Held by the waiter at the head of the queue. It is granted in order of arrival.
    head: tokio::sync::Mutex<()>,
    last_exhausted: Mutex<Option<Instant>>,
}

pub(crate) enum Turn {
    Now(Receipt),
    Later(Wait),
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

    fn now(&self) -> u64 {
        self.born.elapsed().as_nanos() as u64
    }

    /// Takes `cost` turns, or says how long it is until there are so many.
    fn take(&self, cost: u32) -> Result<(), Duration> {
        let (now, span) = (self.now(), self.period * u64::from(cost));
        let latest_end = now + self.earliness + self.period;
        let taken = self.next.fetch_update(Relaxed, Relaxed, |next| {
            let was_quiet = next == 0 || now > next + self.lateness;
            Some(if was_quiet { now } else { next } + span).filter(|end| *end <= latest_end)
        });
        taken.map(drop).map_err(|next| Duration::from_nanos(next + span - latest_end))
    }
}

impl Rate {
    /// `settings` must have been checked.
    pub(crate) fn configure(&self, settings: Option<&RateLimit>) {
        let key = |it: &RateLimit| (it.calls, it.per, it.burst, it.max_wait, it.strict);
        let mut turns = self.turns.write();
        if turns.as_ref().map(|turns| key(&turns.settings)) != settings.map(key) {
            if let Some((old, new)) = turns.as_ref().zip(settings) {
                self.window.lock().change_length(old.settings.per, new.per, Instant::now());
            }
            *turns = settings.map(Turns::new);
            self.changed.notify_waiters();
        }
    }

    pub(crate) fn take(self: &Arc<Self>, cost: u32) -> Result<Turn, Stop> {
        let Some(turns) = &*self.turns.read() else { return Ok(Turn::Now(Receipt::default())) };
        let settings = &turns.settings;
        settings.check_cost(cost)?;
        let wait = match self.queue.cost() {
            0 => match self.try_take(turns, cost) {
                Ok(receipt) => return Ok(Turn::Now(receipt)),
                Err(wait) => wait,
            },
            // The next turn belongs to someone who is waiting.
            ahead => self.wait_for(settings, ahead + u64::from(cost)),
        };
        *self.last_exhausted.lock() = Some(Instant::now());

        let (max_wait, refusal) = (settings.max_wait, Stop::rate_limited(wait));
        if wait > max_wait || Deadline::current().remaining().is_some_and(|left| wait >= left) {
            return Err(refusal);
        }
        // The check of `wait` bounds the queue.
        let turn = self.clone().wait_for_turn(cost);
        self.queue.join((cost.into(), u64::MAX), max_wait, refusal, turn).map(Turn::Later)
    }

    #[inline]
    fn try_take(&self, turns: &Turns, cost: u32) -> Result<Receipt, Duration> {
        let RateLimit { strict, calls, per, .. } = turns.settings;
        if !strict {
            return turns.take(cost).map(|()| Receipt::default());
        }
        let (mut window, now) = (self.window.lock(), Instant::now());
        match window.wait(cost.into(), calls.into(), per, now) {
            Duration::ZERO => Ok(Receipt::own(window.add(cost.into(), now + per, per))),
            wait => Err(wait),
        }
    }

    /// About how long a queue of this cost takes to pass.
    fn wait_for(&self, settings: &RateLimit, cost: u64) -> Duration {
        match settings.strict {
            true => {
                self.window.lock().wait(cost, settings.calls.into(), settings.per, Instant::now())
            }
            false => settings.period().saturating_mul(cost.try_into().unwrap_or(u32::MAX)),
        }
    }

    async fn wait_for_turn(self: Arc<Self>, cost: u32) -> Result<Grant, Stop> {
        let _head = self.head.lock().await;
        loop {
            let changed = self.changed.notified();
            let taken = match &*self.turns.read() {
                Some(turns) => {
                    turns.settings.check_cost(cost).map(|()| self.try_take(turns, cost))?
                }
                None => Ok(Receipt::default()),
            };
            match taken {
                Ok(receipt) => return Ok(Grant::Turn(self.clone(), receipt)),
                Err(wait) => _ = timeout(wait, changed).await,
            }
        }
    }

    /// Whether a fresh limit would let through much the same.
    pub(crate) fn is_rested(&self) -> bool {
        let Some(Turns { settings, .. }) = &*self.turns.read() else { return true };
        let refill = settings.period() * settings.burst;
        self.window.lock().spent(Instant::now()) == 0
            && self.last_exhausted.lock().is_none_or(|at| at.elapsed() > refill)
    }
}

impl Meter for Rate {
    fn add(self: Arc<Self>, cost: u64) {
        let Some(turns) = &*self.turns.read() else { return };
        let RateLimit { strict, per, .. } = turns.settings;
        if strict {
            self.window.lock().add(cost, Instant::now() + per, per);
        } else {
            let (now, span) = (turns.now(), turns.period.saturating_mul(cost));
            let later = |next: u64| next.max(now).saturating_add(span).min(LAST_TURN);
            let _ = turns.next.fetch_update(Relaxed, Relaxed, |next| Some(later(next)));
        }
    }

    fn refund(self: Arc<Self>, cost: u64, receipt: Receipt) {
        if let Some(entry) = receipt.own_entry {
            self.window.lock().refund(cost, entry);
        } else if let Some(turns) = &*self.turns.read() {
            let span = turns.period.saturating_mul(cost);
            let _ =
                turns.next.fetch_update(Relaxed, Relaxed, |next| Some(next.saturating_sub(span)));
        }
        self.changed.notify_waiters();
    }
}
