//! A shared rate limit.

use std::{sync::Arc, time::Duration};

use staunch_core::{Stop, deadline::within_current};
use staunch_redis::Script;
use staunch_store::lease::Owner;
use tokio::time::Instant;

use super::{
    account::Account,
    line::{Answer, Book, Line, Request, State},
    membership::{Allowance, RETURN_TIME},
    micros, packed,
};
use crate::{
    Limits, RateLimit,
    cost::{Meter, Receipt},
    queue::{Grant, Wait},
    sharing::Sharing,
};

/// How Redis counts one form of limit.
struct Form {
    /// No key's text can end in this, because a `%` in it is escaped.
    key_suffix: &'static str,
    take: Script,
    correct: Script,
}

macro_rules! form {
    ($name:literal) => {
        Form {
            key_suffix: concat!("%", $name),
            take: Script::new(
                2,
                concat!(include_str!(concat!($name, ".lua")), include_str!("take.lua")),
            ),
            correct: Script::new(
                2,
                concat!(include_str!(concat!($name, ".lua")), include_str!("correct.lua")),
            ),
        }
    };
}

static WINDOW: Form = form!("window");
static AVERAGE: Form = form!("average");

/// A refusal stands for at most this long, because another process may have had a refund.
const REFUSAL_STANDS: Duration = Duration::from_millis(250);
/// How often a call asks again because its grant came too late to use.
const LATE_GRANTS: usize = 4;

#[derive(Default)]
pub(super) struct Turns {
    account: Account,
    refusal: Option<Refusal>,
    /// When a call that costs more than a whole share may next go.
    next_large: Option<Instant>,
}

/// The last "no", which answers calls of this cost or more with no trip to Redis.
#[derive(Clone, Copy)]
struct Refusal {
    cost: u64,
    stands_until: Instant,
    room_at: Instant,
    is_for_want_of_redis: bool,
}

impl Refusal {
    fn reason(self, wait: Duration) -> Stop {
        if self.is_for_want_of_redis { Stop::LimitStoreAway } else { Stop::rate_limited(wait) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Offer {
    receipt: Receipt,
    asked_at: Instant,
    /// For a strict limit: a call that started later would outlast its entry.
    use_by: Option<Instant>,
}

/// The most that can pass at once, and the time that so much takes to come back.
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

    fn form(self) -> &'static Form {
        if self.margin.is_some() { &WINDOW } else { &AVERAGE }
    }

    fn numbers(self) -> [u64; 2] {
        [self.limit, micros(self.length).max(1)]
    }

    /// How long a line of this cost takes to pass, at the least.
    fn time_for(self, cost: u64) -> Duration {
        let lengths = match self.margin {
            Some(_) => (cost.saturating_sub(1) / self.limit) as f64,
            None => cost.saturating_sub(self.limit) as f64 / self.limit as f64,
        };
        self.length.mul_f64(lengths.min(1e6))
    }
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
        drop(settings);

        let (quota, mut state) = (Quota::of(&line), line.state.lock());
        let first_cost = state.waiters.first().map_or(0, |first| first.cost);
        let refusal = state.book.refusal_of(request.cost.max(first_cost), request.since);
        let mut cost = state.waiters.cost() + request.cost;
        if let (Some(refusal), None) = (refusal, quota.margin) {
            // An average has no burst left by then, beyond the call that was refused.
            cost += quota.limit.saturating_sub(refusal.cost);
        }
        let wait =
            quota.time_for(cost) + refusal.map_or(Duration::ZERO, |it| it.room_at - request.since);
        // This bounds the line.
        if wait > request.until - request.since {
            return Err(refusal.map_or(Stop::rate_limited(wait), |it| it.reason(wait)));
        }
        let answer = state.waiters.add(request);
        line.wake(state);
        Ok(Box::pin(async move { within_current(line.await_turn(request, answer)).await? }))
    }

    async fn serve(line: &Arc<Line<Self>>) -> Option<Duration> {
        let quota = Quota::of(line);
        line.send_changes(quota).await;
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
                Err(wait) => {
                    return state.refuse(least, wait, matches!(allowance, Allowance::Nothing(_)));
                }
            }
        };
        let (granted, shared_entry) = match allowance {
            Allowance::Share { redis_is_back: false, .. } => (wanted, None),
            _ => match line.ask(quota, least, wanted).await {
                Some((0, wait)) => {
                    return line.state.lock().refuse(least, Duration::from_micros(wait), false);
                }
                Some((granted, entry)) => (granted, Some(entry)),
                None => return Some(Duration::ZERO),
            },
        };
        line.hand_out(granted, shared_entry, quota, now)
    }

    fn catch_up(&mut self, settings: &RateLimit, lost_since: Option<Instant>) -> bool {
        self.refusal = None;
        lost_since.inspect(|since| self.account.lose(*since, Self::counts_for(settings)));
        self.account.has_changes()
    }

    fn own(&mut self) -> u64 {
        self.account.spent.spent(Instant::now())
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
            self.account.spent.wait(least, share, quota.length, now)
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
        Ok(share - self.account.spent.spent(now))
    }
}

impl State<Turns> {
    /// There is no room for `cost` until after `wait`. Refuses those who cannot wait so long, unless
    /// they cost less and nobody waits ahead of them.
    fn refuse(
        &mut self,
        cost: u64,
        wait: Duration,
        is_for_want_of_redis: bool,
    ) -> Option<Duration> {
        let (now, pause, mut is_blocked) = (Instant::now(), wait.min(REFUSAL_STANDS), false);
        let refusal =
            Refusal { cost, stands_until: now + pause, room_at: now + wait, is_for_want_of_redis };
        self.book.refusal = Some(refusal);
        self.waiters.refuse(|request| {
            let must_wait = is_blocked || request.cost >= cost;
            let can_wait = request.until >= now + wait;
            is_blocked |= must_wait && can_wait;
            (must_wait && !can_wait).then_some(refusal.reason(wait))
        });
        self.waiters.first().map(|first| if first.cost < cost { Duration::ZERO } else { pause })
    }
}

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
            self.clone().refund(request.cost, receipt);
            if asked >= LATE_GRANTS && Instant::now() > request.until {
                break;
            }
            let mut state = self.state.lock();
            answer = state.waiters.add(request);
            self.wake(state);
        }
        Err(Stop::rate_limited(self.fleet.slack()))
    }

    /// The reply of `take.lua`, or `None` if Redis failed.
    async fn ask(&self, quota: Quota, least: u64, wanted: u64) -> Option<(u64, u64)> {
        let (fleet, form, asked_at) = (&self.fleet, quota.form(), Instant::now());
        let (acknowledged, stamp, [limit, length]) =
            (fleet.acknowledged(), fleet.stamp(), quota.numbers());
        let margin = micros(quota.margin.unwrap_or_default());
        let numbers =
            [acknowledged, stamp, fleet.given_up_at(stamp), limit, length, least, wanted, margin];
        let step = fleet.redis.step(&form.take).arg([&self.key, form.key_suffix].concat());
        match step.arg(&fleet.own_key).arg(packed(numbers)).run().await {
            Ok(Some(reply @ (granted, _))) => {
                // Before the first heartbeat there is no key to take the stamp.
                if granted > 0 && acknowledged > 0 {
                    fleet.acknowledge(stamp);
                }
                quota.margin.inspect(|_| fleet.note_delay(asked_at.elapsed()));
                return Some(reply);
            }
            Ok(None) => fleet.lost_data(),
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
        let account = &mut state.book.account;
        let receipt = account.spend(
            granted - left_over,
            shared_entry,
            asked_at + quota.lasts(),
            quota.length,
        );
        if left_over > 0 {
            account.refund(left_over, Receipt { own_entry: None, shared_entry });
        }
        let has_more = left_over > 0 || state.waiters.first().is_some();
        drop(state);

        let offer =
            Offer { receipt, asked_at, use_by: quota.margin.map(|margin| asked_at + margin) };
        served.into_iter().for_each(|waiter| _ = waiter.reply.send(Ok(offer)));
        has_more.then_some(Duration::ZERO)
    }

    async fn send_changes(&self, quota: Quota) {
        let (fleet, form) = (&self.fleet, quota.form());
        let take = || self.state.lock().book.account.take_changes();
        let Some(changes) = (!fleet.is_away()).then(take).flatten() else { return };
        let marker = fleet.key(&["corrected", &Owner::random().to_string()]);
        let step = fleet.redis.step(&form.correct).arg([&self.key, form.key_suffix].concat());
        let step =
            step.arg(marker).arg(&quota.numbers()).arg(packed(changes.numbers(Instant::now())));
        if let Err(error) = step.run::<()>().await {
            self.state.lock().book.account.put_back(
                changes,
                error.may_have_applied(),
                quota.length,
            );
            fleet.failed(error);
        }
    }
}

impl Meter for Line<Turns> {
    fn add(self: Arc<Self>, cost: u64) {
        let (length, mut state) = (Quota::of(&self).length, self.state.lock());
        state.book.account.spend(cost, None, Instant::now() + length, length);
        self.wake(state);
    }

    fn refund(self: Arc<Self>, cost: u64, receipt: Receipt) {
        let mut state = self.state.lock();
        state.book.account.refund(cost, receipt);
        state.book.refusal = None;
        self.wake(state);
    }
}
