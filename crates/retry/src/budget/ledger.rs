//! The budget's rules. Nothing here reads a clock or takes a lock.
//!
//! Failures are numbered, and each attempt notes how many there had been when it started. So an
//! answer proves the service to work since exactly those failures. A retry goes in one of two ways:
//!
//! 1. With proof, while there is credit. Those that fail anyway use the credit up.
//! 2. With none, as a scout. Only scouts go in an outage, and they are bounded by the reserve, its
//!    trickle, and [`SCOUTS_PER_FAILURE`].

use std::{task::Waker, time::Duration};

use staunch_core::internal::saturating_later;
use tokio::time::Instant;

use super::{
    Budget,
    hints::{Arrival, Hints, Sample, Sampled},
    queue::{Cause, Joined, Queue, Standing, Waiter},
};

/// How long an outage is waited out. Once it has lasted longer, calls fail promptly.
const BLIP: Duration = Duration::from_secs(3);
/// A failure after so long with none begins a new outage, even if nothing succeeded in between.
const NEW_OUTAGE_AFTER: Duration = Duration::from_secs(10);
/// What each call that fails in a blip adds to the reserve, so that a batch can scout often.
const SCOUTS_PER_FAILURE: f64 = 0.02;
/// This many failures close together are an outage, and fewer are strays.
const STRAYS: u32 = 5;
/// How much of a failure each success offsets. Failures pile up once they are over 43% of attempts.
const OFFSET_PER_SUCCESS: f64 = 0.75;
/// The backlog of an outage goes at this share of the traffic. A service that has just come back
/// may have little to spare.
const BACKLOG_PER_SUCCESS: f64 = 0.04;
/// With no new call for so long, the whole backlog has room, and no proof is on its way.
const LULL: Duration = Duration::from_millis(500);
/// How long the right to retry outside the budget must lie unused before a waiter may take it. A
/// waiter has served its delay, so a queue of them would otherwise pass it on without a pause.
const HANDOVER: Duration = Duration::from_secs(1);
/// How often a waiter that would give up looks whether the scouts are back.
const SCOUT_CHECK: Duration = Duration::from_millis(250);
/// Past this many waiters, a retry that cannot go when it is due gives up.
const MOST_WAITERS: usize = 250_000;

#[derive(Debug)]
pub(super) struct Ledger {
    pub settings: Budget,
    as_of: Instant,
    /// Retries go until it is as far below zero as the reserve is large.
    credit: f64,
    /// The failures so far, and how many of them the service has answered since.
    pub failures: u64,
    pub proven: u64,
    trouble: Trouble,
    scouts: Scouts,
    pub queue: Queue,
    hints: Hints,
    /// The new calls seen while the queue needed to know, and when the latest came.
    arrivals: u64,
    last_arrival: Instant,
    /// How much of the next turn of the backlog has been earned.
    backlog_turn: f64,
}

/// The recent failures, in the order in which they ended.
#[derive(Debug, Default)]
struct Trouble {
    in_a_row: u32,
    /// The failures that successes have not offset. Unlike `in_a_row`, it grows at the start of an
    /// outage while slow successes from before it are still coming in.
    excess: f64,
    /// The first and the latest failure since the last answer.
    span: Option<(Instant, Instant)>,
    last_answer: Option<Instant>,
}

#[derive(Debug, Default)]
struct Scouts {
    /// How far the reserve is below full.
    drawn: f64,
    /// All that time and successes have ever put back.
    repaid: f64,
    /// What failures have added to the reserve since the last proof.
    extra: f64,
    last_sent: Option<Instant>,
    running: u32,
    /// Whether a call holds the right to retry outside the budget, and when one last gave it back.
    free_is_taken: bool,
    free_since: Option<Instant>,
}

/// What one call has in the ledger.
#[derive(Debug, Default)]
pub(super) struct Share {
    waiter: Option<u64>,
    joined: Option<Joined>,
    /// Whether it holds the right to retry outside the budget, which it keeps until it ends.
    is_free: bool,
    /// What [`Scouts::repaid`] will be once its scouts have been put back in the reserve.
    repaid_at: f64,
    /// How the attempt under way was let through.
    payment: Option<Payment>,
    /// When it will be sent, if it was let through ahead of its delay.
    sent_at: Option<Instant>,
    pub sample: Option<Sample>,
    /// If it gives up, it is not to return before this. A pool's worker would only take its next
    /// job, and so send the whole queue before the sample had ended.
    pub stays_until: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Payment {
    Credit,
    Reserve,
    Free,
}

/// A call's request to wait for a turn.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    /// Its own delay, which is never cut short for a retry.
    pub delay: Duration,
    /// When the call must end.
    pub end: Option<Instant>,
    /// Whether the server asked for the delay, and so is expected back only after it.
    pub hinted: bool,
    /// Whether the call is held before its first attempt.
    pub held: bool,
    /// Whether its settings ask for more attempts than the default. One such call at a time
    /// retries outside the budget.
    pub persistent: bool,
}

/// The answer to a waiter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Turn {
    Go,
    /// It is to ask again at this time, or when it is woken.
    Wait(Instant),
    /// It has waited as long as the budget allows. If it stays, it is to ask again as for `Wait`.
    Overdue(Option<Instant>),
}

impl Ledger {
    pub(super) fn new(settings: Budget, now: Instant) -> Self {
        Self {
            settings,
            as_of: now,
            credit: 0.0,
            failures: 0,
            proven: 0,
            trouble: Trouble::default(),
            scouts: Scouts::default(),
            queue: Queue::default(),
            hints: Hints::default(),
            arrivals: 0,
            last_arrival: now,
            backlog_turn: 0.0,
        }
    }

    /// Moves on to `now`, with the answers that have come since the last time.
    pub(super) fn advance(&mut self, answers: u64, now: Instant) {
        let Budget { reserve, per_success, decay, trickle, .. } = self.settings;
        let passed = now - self.as_of;
        self.as_of = self.as_of.max(now);
        let (age, count) = (passed.div_duration_f64(decay), answers as f64);
        // The answers are taken to have come evenly, so the credit of the early ones has decayed.
        let lost = -(-age).exp_m1();
        let kept = if age > 0.0 { lost / age } else { 1.0 };
        let (earned, trickled) = (count * per_success, trickle * passed.as_secs_f64());
        // A debt within the reserve must be earned back. If it faded, a fleet of quiet processes
        // could keep a service overloaded with retries that each of them can afford.
        let lasting = self.credit.clamp(-f64::from(reserve), 0.0);
        self.credit = (self.credit - lasting) * (1.0 - lost) + (lasting + trickled).min(0.0);
        self.credit +=
            if self.credit < 0.0 { earned.min(earned * kept - self.credit) } else { earned * kept };
        // Slow answers from before an outage must not pay for scouts in it.
        let repaid = trickled + if self.proven == self.failures { earned } else { 0.0 };
        let repaid = repaid.min(self.scouts.drawn);
        self.scouts.drawn -= repaid;
        self.scouts.repaid += repaid;
        self.hints.expire(now);

        if answers > 0 {
            let excess = (self.trouble.excess - count * OFFSET_PER_SUCCESS).max(0.0);
            self.trouble = Trouble { in_a_row: 0, excess, span: None, last_answer: Some(now) };
            self.backlog_turn += count * BACKLOG_PER_SUCCESS;
            while self.backlog_turn >= 1.0 {
                let cleared = self.queue.clear_one();
                self.backlog_turn = if cleared { self.backlog_turn - 1.0 } else { 0.0 };
            }
        }
    }

    /// Whether new calls must tell [`arrive`](Self::arrive).
    pub(super) fn needs_arrivals(&self) -> bool {
        self.queue.needs_arrivals() || self.hints.needs_arrivals() || self.is_stranded()
    }

    pub(super) fn arrive(&mut self, now: Instant) -> Arrival {
        (self.arrivals, self.last_arrival) = (self.arrivals + 1, now);
        self.hints.arrive(now)
    }

    /// As [`arrive`](Self::arrive), for a call that has since waited in a limit's queue.
    pub(super) fn arrive_again(&mut self, now: Instant) -> Arrival {
        self.hints.arrive(now)
    }

    pub(super) fn leave_sample(&mut self, share: &mut Share, how: Sampled) {
        if let Some(sample) = share.sample.take() {
            self.hints.leave_sample(sample, how);
        }
    }

    /// The service answered an attempt that started after `failures` failures.
    pub(super) fn prove(&mut self, failures: u64, now: Instant) {
        if failures <= self.proven {
            return;
        }
        let ids = std::mem::replace(&mut self.proven, failures)..failures;
        self.queue.prove(ids, Joined { at: now, arrivals: self.arrivals });
        self.hints.answer(failures);
        (self.scouts.extra, self.scouts.last_sent, self.last_arrival) = (0.0, None, now);
    }

    /// An attempt failed, with the server's hint if there was one.
    pub(super) fn fail(&mut self, share: &mut Share, hint: Option<Duration>, now: Instant) {
        let number = self.next_number();
        share.stays_until = share.sample.and(hint).and(self.hints.end_of_full_sample());
        self.leave_sample(share, hint.map_or(Sampled::Failed, |_| Sampled::ToldToWait));
        if let Some(hint) = hint {
            self.hints.hear(number, hint, self.trouble.last_answer, now);
        }
        let trouble = &mut self.trouble;
        trouble.in_a_row = trouble.in_a_row.saturating_add(1);
        trouble.excess = (trouble.excess + 1.0).min(2.0 * f64::from(STRAYS));
        let ongoing = trouble.span.filter(|(_, latest)| now - *latest < NEW_OUTAGE_AFTER);
        let began = ongoing.map_or(now, |(began, _)| began);
        trouble.span = Some((began, now));

        match self.end_attempt(share) {
            Some(Payment::Credit) => self.credit -= 1.0,
            None if now - began < BLIP => {
                let before = self.scouts_left();
                self.scouts.extra += SCOUTS_PER_FAILURE;
                if self.scouts_left() > before {
                    self.queue.wake_firsts();
                }
            }
            _ => {}
        }
    }

    /// An attempt ended without failing. If it was `answered`, the call's scouts were worth their
    /// load, and go back to the reserve, unless time has put them back already. So does a scout
    /// that was never sent.
    pub(super) fn refund(&mut self, share: &mut Share, answered: bool) {
        let was_scout = self.end_attempt(share) == Some(Payment::Reserve);
        let owed = (share.repaid_at - self.scouts.repaid).max(0.0);
        let refund = if answered { owed } else { owed.min(was_scout.into()) };
        share.repaid_at -= refund;
        self.scouts.drawn = (self.scouts.drawn - refund).max(0.0);
        self.queue.wake_firsts();
    }

    /// Pays for a hedge, if that leaves credit for a retry.
    pub(super) fn pay_for_hedge(&mut self) -> bool {
        let affordable = self.has_credit(2.0);
        self.credit -= f64::from(affordable);
        affordable
    }

    /// Gives a call its retry at once, if nobody else is in trouble and it can be paid for.
    /// Otherwise puts it in the queue, and returns false.
    pub(super) fn request(&mut self, share: &mut Share, request: Request, now: Instant) -> bool {
        if self.take_free(share, request.persistent) {
            self.go(share, Some(Payment::Free));
            return true;
        }
        let due = saturating_later(now, request.delay);
        let is_alone = self.queue.len() == 0 && self.scouts.running == 0;
        if is_alone && !request.held && self.scouts_left() >= 1.0 {
            self.send_scout(share, now);
            share.sent_at = Some(due);
            return true;
        }

        let began = self.trouble.span.map_or(now, |(began, _)| began);
        // An attempt that is sent just before the deadline would only be cut off, and be in doubt.
        let half_the_rest = request.end.map_or(Duration::MAX, |end| (end - due) / 2);
        let is_full = self.queue.len() >= MOST_WAITERS;
        let max_wait = if is_full { Duration::ZERO } else { self.settings.max_wait };
        let waiter = Waiter {
            standing: Standing::Unproven,
            cause: match self.trouble.excess <= STRAYS.into() {
                _ if request.held => Cause::Held,
                true => Cause::Stray,
                false => Cause::Outage,
            },
            joined: *share.joined.get_or_insert(Joined { at: now, arrivals: self.arrivals }),
            hinted: request.hinted,
            due,
            patient_from: if request.hinted { due } else { saturating_later(began, request.delay) },
            latest: saturating_later(due, max_wait.min(half_the_rest)),
            waker: None,
        };
        self.enqueue(share, waiter);
        false
    }

    /// Says whether a waiter may go. If it may, it has left the queue.
    pub(super) fn turn(
        &mut self,
        share: &mut Share,
        persistent: bool,
        waker: &Waker,
        now: Instant,
    ) -> Turn {
        let Some(id) = share.waiter else { return Turn::Go };
        let Some(waiter) = self.queue.get_mut(id) else { return Turn::Go };
        waiter.waker = Some(waker.clone());
        let Waiter { standing, cause, hinted, joined, due, patient_from, latest, .. } = *waiter;
        if now < due {
            return Turn::Wait(due);
        }
        // While answers keep coming, the one that this waiter needs may be on its way.
        let patient_from = patient_from.max(self.trouble.last_answer.unwrap_or(patient_from));
        let mut gives_up = latest.min(patient_from + BLIP);
        let no_new_calls = self.arrivals == joined.arrivals;
        if cause == Cause::Stray && self.is_stranded() && no_new_calls {
            // It may be the only caller there is, and then its wait holds up the next call.
            gives_up = gives_up.min(due + LULL);
        }

        let is_unused = self.scouts.free_since.is_none_or(|since| now - since >= HANDOVER);
        if self.take_free(share, persistent && is_unused && standing != Standing::Backlog) {
            return self.go(share, Some(Payment::Free));
        }
        let next_look = match standing {
            // The service has failed again since the proof.
            Standing::Cleared if self.trouble.in_a_row >= STRAYS => {
                if let Some(waiter) = self.queue.remove(id) {
                    self.enqueue(share, waiter);
                }
                return self.turn(share, persistent, waker, now);
            }
            Standing::Cleared if cause == Cause::Held => return self.go(share, None),
            // A batch that comes back when the server said displaces no new call, and needs no credit.
            Standing::Cleared if hinted && cause == Cause::Outage && no_new_calls => {
                return self.go(share, None);
            }
            Standing::Cleared if self.has_credit(1.0) => {
                return self.go(share, Some(Payment::Credit));
            }
            Standing::Cleared => return Turn::Overdue(None),
            Standing::Backlog if now >= self.last_arrival + LULL => {
                while self.queue.clear_one() {}
                return self.turn(share, persistent, waker, now);
            }
            Standing::Backlog => Some(self.last_arrival + LULL),
            Standing::Unproven => match self.next_scout(gives_up, now) {
                Some(at) if at <= now => return self.send_scout(share, now),
                at => at,
            },
        };
        let next_look = next_look.filter(|_| self.queue.is_first(id));
        let awaits_scout = standing == Standing::Unproven && self.scouts.running > 0;
        let until = match now < gives_up {
            true => gives_up,
            false if awaits_scout && now < latest => latest.min(now + SCOUT_CHECK),
            false => return Turn::Overdue(next_look),
        };
        Turn::Wait(next_look.map_or(until, |at| at.min(until)))
    }

    /// Gives back all that a call holds.
    pub(super) fn leave(&mut self, share: &mut Share, now: Instant) {
        share.waiter.take().and_then(|id| self.queue.remove(id));
        self.leave_sample(share, Sampled::Withdrawn);
        if share.sent_at.is_some_and(|at| now < at) {
            self.refund(share, false);
        }
        self.end_attempt(share);
        if std::mem::take(&mut share.is_free) {
            (self.scouts.free_is_taken, self.scouts.free_since) = (false, Some(now));
        }
    }

    /// Whether a fresh ledger would allow no more than this one.
    pub(super) fn is_quiet(&self) -> bool {
        self.scouts.drawn == 0.0 && self.queue.len() == 0 && !self.hints.needs_arrivals()
    }

    pub(super) fn reserve_spent(&self) -> f64 {
        self.scouts.drawn
    }

    /// When the next scout may go, if the reserve has one. Scouts are spread over the wait: close
    /// together at first, since most blips are short, and with the last kept for the end.
    fn next_scout(&self, gives_up: Instant, now: Instant) -> Option<Instant> {
        let left = Some(self.scouts_left()).filter(|left| *left >= 1.0)?;
        let is_alone = self.queue.len() == 1 && self.scouts.running == 0;
        let last_sent = self.scouts.last_sent.filter(|_| !is_alone);
        Some(last_sent.map_or(now, |last| {
            let gap = (gives_up - last).div_f64(left * left);
            // A timer cannot be set for less.
            if gap < Duration::from_millis(1) { last } else { gives_up.min(last + gap) }
        }))
    }

    /// Whether one retry waits alone, and only another call can bring its proof.
    fn is_stranded(&self) -> bool {
        self.queue.len() == 1 && self.scouts.running == 0 && self.scouts_left() < 1.0
    }

    /// Whether the call has the right to retry outside the budget, or may take it and does.
    fn take_free(&mut self, share: &mut Share, may_take: bool) -> bool {
        if may_take && !self.scouts.free_is_taken {
            (share.is_free, self.scouts.free_is_taken) = (true, true);
        }
        share.is_free
    }

    fn send_scout(&mut self, share: &mut Share, now: Instant) -> Turn {
        let from_extra = self.scouts.extra.min(1.0);
        self.scouts.extra -= from_extra;
        self.scouts.drawn += 1.0 - from_extra;
        self.scouts.last_sent = Some(now);
        share.repaid_at = share.repaid_at.max(self.scouts.repaid) + 1.0;
        self.go(share, Some(Payment::Reserve))
    }

    fn go(&mut self, share: &mut Share, payment: Option<Payment>) -> Turn {
        share.waiter.take().and_then(|id| self.queue.remove(id));
        share.payment = payment;
        self.scouts.running += u32::from(payment.is_some_and(Payment::is_scout));
        Turn::Go
    }

    fn end_attempt(&mut self, share: &mut Share) -> Option<Payment> {
        let payment = share.payment.take();
        self.scouts.running -= u32::from(payment.is_some_and(Payment::is_scout));
        payment
    }

    fn enqueue(&mut self, share: &mut Share, waiter: Waiter) {
        let id = self.next_number();
        share.waiter = Some(id);
        self.queue.insert(id, waiter);
    }

    fn next_number(&mut self) -> u64 {
        self.failures += 1;
        self.failures - 1
    }

    fn scouts_left(&self) -> f64 {
        (f64::from(self.settings.reserve) - self.scouts.drawn + self.scouts.extra).floor()
    }

    fn has_credit(&self, amount: f64) -> bool {
        self.credit - amount >= -f64::from(self.settings.reserve)
    }
}

impl Share {
    /// Whether the ledger must hear of the end of the attempt under way.
    pub(super) fn is_paid_for(&self) -> bool {
        self.payment.is_some()
    }

    pub(super) fn holds_anything(&self) -> bool {
        self.waiter.is_some() || self.is_free || self.payment.is_some() || self.sample.is_some()
    }
}

impl Payment {
    fn is_scout(self) -> bool {
        self != Self::Credit
    }
}
