//! A shared rate limit: a window in Redis, and this process's own calls in another.

use std::{sync::Arc, time::Duration};

use staunch_core::{Stop, deadline::within_current};
use staunch_redis::Script;
use staunch_store::{background, lease::Owner};
use tokio::{task::JoinHandle, time::Instant};

use super::{
    fleet::LOST_DATA,
    line::{Answer, Book, Line, Request, State},
    membership::{Allowance, RETURN_TIME},
    packed,
};
use crate::{
    Limits, RateLimit,
    cost::{Meter, Receipt},
    queue::{Grant, Wait},
    sharing::Sharing,
    window::{ENTRIES, Window},
};

static TAKE: Script = Script::new(2, include_str!("take_turns.lua"));
static CORRECT: Script = Script::new(2, include_str!("correct.lua"));

/// A refusal stands for at most this long, because another process may have had a refund.
const REFUSAL_STANDS: Duration = Duration::from_millis(250);
/// How often a call asks again because its grant came too late to use.
const LATE_GRANTS: usize = 4;

#[derive(Default)]
pub(super) struct Turns {
    own: Window,
    refusal: Option<Refusal>,
    /// Redis may not know of the own entries that expire from this time on.
    unreported: Option<Instant>,
    /// When a call that costs more than a whole share may next go.
    next_large: Option<Instant>,
}

/// The last "no", which answers calls of this cost or more with no trip to Redis.
#[derive(Clone, Copy)]
struct Refusal {
    cost: u64,
    stands_until: Instant,
    room_at: Instant,
}

#[derive(Clone, Copy)]
pub(super) struct Offer {
    receipt: Receipt,
    asked_at: Instant,
    /// For a strict limit: a call that started later would outlast its entry.
    use_by: Option<Instant>,
}

/// The limit as a window. An average with a burst is `burst` in the time that so many take.
#[derive(Clone, Copy)]
struct Quota {
    limit: u64,
    length: Duration,
    /// For a strict limit: how long a grant is good for, and so how much longer it counts.
    margin: Option<Duration>,
}

impl Quota {
    fn of(line: &Line<Turns>) -> Self {
        let settings = line.fleet.settings.read();
        let length = Turns::counts_for(&settings);
        let margin = || (length / 64).min(Duration::from_millis(250)).max(line.fleet.slack());
        Self { limit: settings.burst.into(), length, margin: settings.strict.then(margin) }
    }

    fn lasts(self) -> Duration {
        self.length + self.margin.unwrap_or_default()
    }

    fn step(self) -> u64 {
        micros(self.length / ENTRIES).max(1)
    }
}

fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}

impl Book for Turns {
    const KIND: &str = "rate";
    type Settings = RateLimit;
    type Offer = Offer;

    fn settings(limits: &Limits) -> Option<&RateLimit> {
        limits.rate_limit.as_ref()
    }

    fn sharing(settings: &RateLimit) -> &Sharing {
        &settings.sharing
    }

    fn counts_for(settings: &RateLimit) -> Duration {
        if settings.burst == settings.calls {
            settings.per
        } else {
            settings.period() * settings.burst
        }
    }

    fn join(line: Arc<Line<Self>>, cost: u32) -> Result<Wait, Stop> {
        let settings = line.fleet.settings.read();
        settings.check_cost(cost)?;
        let request = Request::new(cost, settings.max_wait);
        let (limit, length) = (u64::from(settings.burst), Self::counts_for(&settings));
        drop(settings);

        let mut state = line.state.lock();
        let first_cost = state.waiters.first().map_or(0, |first| first.cost);
        let refusal = state.book.refusal_of(request.cost.max(first_cost), request.since);
        let full_windows = (state.waiters.cost() + request.cost - 1) / limit;
        let wait = (length.saturating_mul(full_windows.try_into().unwrap_or(u32::MAX)))
            .saturating_add(refusal.map_or(Duration::ZERO, |it| it.room_at - request.since));
        // This bounds the line.
        if wait > request.until - request.since {
            return Err(Stop::rate_limited(wait));
        }
        let answer = state.waiters.add(request);
        line.wake(state);
        Ok(Box::pin(async move { within_current(line.await_turn(request, answer)).await? }))
    }

    async fn serve(line: &Arc<Line<Self>>) -> Option<Duration> {
        let quota = Quota::of(line);
        line.report(quota).await;
        let now = Instant::now();
        // Another process's margin may be wider than this one's.
        let others_count_for = quota.margin.map(|margin| quota.lasts() + margin + REFUSAL_STANDS);
        let allowance = line.fleet.allowance(others_count_for, now);
        let (least, wanted) = {
            let mut state = line.state.lock();
            state.waiters.tidy();
            let least = state.waiters.first()?.cost;
            if let Some(refusal) = state.book.refusal_of(least, now) {
                return Some(refusal.stands_until - now);
            }
            match state.book.room(least, allowance, quota, now) {
                Ok(room) => (least, room.min(state.waiters.cost())),
                Err(wait) => return state.refuse(least, wait),
            }
        };
        let (granted, shared_entry) = match allowance {
            Allowance::Share { redis_is_back: false, .. } => (wanted, None),
            _ => match line.ask(quota, least, wanted).await {
                Some((0, wait)) => {
                    return line.state.lock().refuse(least, Duration::from_micros(wait));
                }
                Some((granted, entry)) => (granted, Some(entry)),
                None => return Some(Duration::ZERO),
            },
        };
        line.hand_out(granted, shared_entry, quota, now)
    }

    fn report_again(&mut self, settings: &RateLimit, since: Instant) -> bool {
        let from = since + Self::counts_for(settings);
        self.refusal = None;
        if self.own() > 0 {
            self.unreported = Some(self.unreported.map_or(from, |earlier| earlier.min(from)));
        }
        self.unreported.is_some()
    }

    fn own(&mut self) -> u64 {
        self.own.spent(Instant::now())
    }
}

impl Turns {
    fn refusal_of(&self, cost: u64, now: Instant) -> Option<Refusal> {
        self.refusal.filter(|refusal| cost >= refusal.cost && now < refusal.stands_until)
    }

    /// The most that this process may take now, or the wait until it may take `least`.
    fn room(
        &mut self,
        least: u64,
        allowance: Allowance,
        quota: Quota,
        now: Instant,
    ) -> Result<u64, Duration> {
        let processes = match allowance {
            Allowance::Whole => return Ok(quota.limit.max(least)),
            Allowance::Nothing(wait) => return Err(wait),
            Allowance::Share { processes, .. } => processes,
        };
        let share = quota.limit / u64::from(processes);
        let wait = if least <= share {
            self.own.wait(least, share, quota.length, now)
        } else if quota.margin.is_some() {
            RETURN_TIME
        } else {
            self.next_large.map_or(Duration::ZERO, |at| at - now)
        };
        if !wait.is_zero() {
            // Redis may be back well before a long window has passed.
            return Err(wait.min(RETURN_TIME));
        }
        if least > share {
            let windows = least as f64 * f64::from(processes) / quota.limit as f64;
            self.next_large = now.checked_add(quota.length.mul_f64(windows.min(1e6)));
            return Ok(least);
        }
        Ok(share - self.own.spent(now))
    }
}

impl State<Turns> {
    /// There is no room for `cost` until after `wait`. Refuses those who cannot wait so long, unless
    /// they cost less and nobody waits ahead of them.
    fn refuse(&mut self, cost: u64, wait: Duration) -> Option<Duration> {
        let (now, pause, mut is_blocked) = (Instant::now(), wait.min(REFUSAL_STANDS), false);
        self.book.refusal = Some(Refusal { cost, stands_until: now + pause, room_at: now + wait });
        self.waiters.refuse(|request| {
            let must_wait = is_blocked || request.cost >= cost;
            let can_wait = request.until >= now + wait;
            is_blocked |= must_wait && can_wait;
            (must_wait && !can_wait).then_some(Stop::rate_limited(wait))
        });
        self.waiters.first().map(|first| if first.cost < cost { Duration::ZERO } else { pause })
    }
}

/// A change to the window in Redis, as `correct.lua` takes it.
type Change = [u64; 3];

impl Line<Turns> {
    async fn await_turn(
        self: Arc<Self>,
        request: Request,
        mut answer: Answer<Offer>,
    ) -> Result<Grant, Stop> {
        for asked in 1.. {
            let Offer { receipt, asked_at, use_by } =
                answer.await.map_err(|_| Stop::Cancelled)??;
            if use_by.is_none_or(|use_by| Instant::now() <= use_by) {
                return Ok(Grant::Turn(self, receipt));
            }
            self.fleet.note_delay(asked_at.elapsed());
            // The call asks again only once Redis has its refund, which may be all the room there is.
            let refund = self.refund_here(request.cost, receipt);
            let _ = self.clone().correct_in_background(refund).await;
            if asked >= LATE_GRANTS && Instant::now() > request.until {
                break;
            }
            let mut state = self.state.lock();
            answer = state.waiters.add(request);
            self.wake(state);
        }
        Err(Stop::rate_limited(self.fleet.slack()))
    }

    /// The reply of `take_turns.lua`, or `None` if Redis failed.
    async fn ask(&self, quota: Quota, least: u64, wanted: u64) -> Option<(u64, u64)> {
        let (fleet, lasts, asked_at) = (&self.fleet, micros(quota.lasts()), Instant::now());
        let numbers =
            packed([fleet.acknowledged(), quota.limit, least, wanted, lasts, quota.step()]);
        match fleet.redis.step(&TAKE).arg(&self.key).arg(&fleet.own_key).arg(numbers).run().await {
            Ok(Some(reply)) => {
                quota.margin.inspect(|_| fleet.note_delay(asked_at.elapsed()));
                return Some(reply);
            }
            Ok(None) => fleet.failed(LOST_DATA),
            Err(error) => fleet.failed(error),
        }
        None
    }

    fn hand_out(
        self: &Arc<Self>,
        granted: u64,
        shared_entry: Option<u64>,
        quota: Quota,
        asked_at: Instant,
    ) -> Option<Duration> {
        let (mut state, mut left_over) = (self.state.lock(), granted);
        let served = state.waiters.take(&mut left_over);
        let own = &mut state.book.own;
        own.spent(asked_at);
        let own_entry = own.add(granted - left_over, asked_at + quota.lasts(), quota.length);
        let pause = state.waiters.first().map(|_| Duration::ZERO);
        drop(state);

        let receipt = Receipt { own_entry: Some(own_entry), shared_entry };
        let offer =
            Offer { receipt, asked_at, use_by: quota.margin.map(|margin| asked_at + margin) };
        served.into_iter().for_each(|waiter| _ = waiter.reply.send(Ok(offer)));
        if left_over > 0 {
            self.clone().refund(left_over, Receipt { own_entry: None, shared_entry });
        }
        pause
    }

    /// Tells Redis of the calls that it has missed or lost.
    async fn report(&self, quota: Quota) {
        let (from, changes) = {
            let book = &mut self.state.lock().book;
            let Some(from) = book.unreported.take() else { return };
            let now = Instant::now();
            let entries = book.own.entries().filter(|(_, expires)| *expires >= from.max(now));
            let lasts = |expires: Instant| micros(expires - now + quota.margin.unwrap_or_default());
            (from, Vec::from_iter(entries.map(|(cost, expires)| [0, lasts(expires), cost])))
        };
        if !self.correct(&changes).await {
            let unreported = &mut self.state.lock().book.unreported;
            *unreported = Some(unreported.map_or(from, |other| other.min(from)));
        }
    }

    /// Returns whether Redis has the changes.
    async fn correct(&self, changes: &[Change]) -> bool {
        let fleet = &self.fleet;
        if changes.is_empty() || fleet.is_away() {
            return changes.is_empty();
        }
        let marker = fleet.key(&["corrected", &Owner::random().to_string()]);
        let step =
            fleet.redis.step(&CORRECT).arg(&self.key).arg(marker).arg(Quota::of(self).step());
        let done = step.arg(packed(changes.iter().flatten().copied())).run::<()>().await;
        done.map_err(|error| fleet.failed(error)).is_ok()
    }

    /// Takes `cost` off this process's window, and gives the change that Redis needs.
    fn refund_here(&self, cost: u64, receipt: Receipt) -> Option<Change> {
        receipt.own_entry.inspect(|entry| self.state.lock().book.own.refund(cost, *entry));
        receipt.shared_entry.map(|entry| [entry, 0, cost])
    }

    fn correct_in_background(self: Arc<Self>, change: Option<Change>) -> JoinHandle<()> {
        background::spawn_on(&self.fleet.redis.runtime(), async move {
            self.correct(change.as_slice()).await;
            let mut state = self.state.lock();
            state.book.refusal = None;
            self.wake(state);
        })
    }
}

impl Meter for Line<Turns> {
    fn add(self: Arc<Self>, cost: u64) {
        let length = Quota::of(&self).length;
        self.state.lock().book.own.add(cost, Instant::now() + length, length);
        self.correct_in_background(Some([0, micros(length), cost]));
    }

    fn refund(self: Arc<Self>, cost: u64, receipt: Receipt) {
        let change = self.refund_here(cost, receipt);
        self.correct_in_background(change);
    }
}
