//! The running budget: the ledger behind a lock, and a way round it for healthy calls.
//!
//! An answer is only counted, unless it is the first since a failure. The next holder of the lock
//! collects the count.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

use parking_lot::Mutex;
use staunch_core::internal::{Padded, StripedCounter};
use tokio::time::Instant;

use super::{
    Arrival, Budget, Request, Turn,
    hints::{Sample, Sampled},
    ledger::{Ledger, Share},
};

/// Answers are collected at least this often, so that a busy past does not pass for recent.
const COLLECT_EVERY: u64 = 1024;

/// The budget that a policy's calls share.
#[derive(Debug)]
pub(crate) struct Account {
    /// These three copy the ledger, and are written only under its lock.
    failures: AtomicU64,
    proven: AtomicU64,
    needs_arrivals: AtomicBool,
    answers: StripedCounter,
    locked: Padded<Mutex<Locked>>,
}

#[derive(Debug)]
struct Locked {
    ledger: Ledger,
    collected: u64,
}

/// How many failures there had been when an attempt started.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mark(u64);

impl Account {
    pub(crate) fn new(settings: Budget) -> Self {
        let ledger = Ledger::new(settings, Instant::now());
        Self {
            failures: AtomicU64::new(0),
            proven: AtomicU64::new(0),
            needs_arrivals: AtomicBool::new(false),
            answers: StripedCounter::default(),
            locked: Padded(Mutex::new(Locked { ledger, collected: 0 })),
        }
    }

    pub(crate) fn configure(&self, settings: Budget) {
        self.update(|ledger, _| ledger.settings = settings);
    }

    /// Says whether a new call goes.
    #[inline]
    pub(crate) fn arrive(&self) -> Arrival {
        if self.needs_arrivals.load(Relaxed) { self.update(Ledger::arrive) } else { Arrival::Goes }
    }

    /// Says whether a call still goes, now that it has waited in a limit's queue.
    pub(crate) fn arrive_again(&self) -> Arrival {
        match self.needs_arrivals.load(Relaxed) {
            true => self.update(Ledger::arrive_again),
            false => Arrival::Goes,
        }
    }

    #[inline]
    pub(crate) fn mark(&self) -> Mark {
        Mark(self.failures.load(Relaxed))
    }

    /// The service answered the attempt that started at `mark`.
    #[inline]
    pub(crate) fn answered(&self, Mark(failures): Mark) {
        let count = self.answers.increment();
        if failures > self.proven.load(Relaxed) || count.is_multiple_of(COLLECT_EVERY) {
            self.update(|ledger, now| ledger.prove(failures, now));
        }
    }

    pub(crate) fn pay_for_hedge(&self) -> bool {
        self.update(|ledger, _| ledger.pay_for_hedge())
    }

    /// How much of the reserve was spent at its last use, and how many retries wait for a turn.
    pub(crate) fn spent_and_waiting(&self) -> (f64, usize) {
        let ledger = &self.locked.0.lock().ledger;
        (ledger.reserve_spent(), ledger.queue.len())
    }

    /// Whether it remembers no trouble.
    pub(crate) fn is_quiet(&self) -> bool {
        self.update(|ledger, _| ledger.is_quiet())
    }

    #[cold]
    fn update<R>(&self, step: impl FnOnce(&mut Ledger, Instant) -> R) -> R {
        self.update_at(Instant::now(), step)
    }

    fn update_at<R>(&self, now: Instant, step: impl FnOnce(&mut Ledger, Instant) -> R) -> R {
        let mut locked = self.locked.0.lock();
        let Locked { ledger, collected } = &mut *locked;
        let answers = self.answers.total();
        ledger.advance(answers - std::mem::replace(collected, answers), now);
        let output = step(ledger, now);
        self.failures.store(ledger.failures, Relaxed);
        self.proven.store(ledger.proven, Relaxed);
        self.needs_arrivals.store(ledger.needs_arrivals(), Relaxed);

        let to_wake = std::mem::take(&mut ledger.queue.to_wake);
        drop(locked);
        to_wake.into_iter().for_each(Waker::wake);
        output
    }
}

/// One call's dealings with the budget, once it has failed, or been sampled or held. Dropping it
/// gives back whatever the call held.
#[derive(Debug)]
pub(crate) struct Spender {
    account: Arc<Account>,
    share: Share,
    persistent: bool,
}

impl Spender {
    pub(crate) fn new(account: Arc<Account>) -> Self {
        Self { account, share: Share::default(), persistent: false }
    }

    pub(crate) fn join_sample(&mut self, sample: Sample) {
        self.share.sample = Some(sample);
    }

    pub(crate) fn leave_sample(&mut self) {
        if self.share.sample.is_some() {
            let Self { account, share, .. } = self;
            account.update(|ledger, _| ledger.leave_sample(share, Sampled::Withdrawn));
        }
    }

    /// The call's attempt failed, with the server's hint if there was one.
    pub(crate) fn failed(&mut self, hint: Option<Duration>, now: Instant) {
        self.account.update_at(now, |ledger, now| ledger.fail(&mut self.share, hint, now));
    }

    /// When the call may return, if it gives up after that failure.
    pub(crate) fn stays_until(&self) -> Option<Instant> {
        self.share.stays_until
    }

    /// The call's attempt did not fail: it was `answered`, or shows nothing of the service.
    pub(crate) fn refund(&mut self, answered: bool) {
        if self.share.is_paid_for() {
            self.account.update(|ledger, _| ledger.refund(&mut self.share, answered));
        }
    }

    /// Asks for a turn. Returns true if the call has one, and need only wait out its own delay.
    pub(crate) fn request(&mut self, request: Request, now: Instant) -> bool {
        self.persistent = request.persistent;
        self.account.update_at(now, |ledger, now| ledger.request(&mut self.share, request, now))
    }

    pub(crate) fn turn(&mut self, waker: &Waker, now: Instant) -> Turn {
        let Self { account, share, persistent } = self;
        account.update_at(now, |ledger, now| ledger.turn(share, *persistent, waker, now))
    }
}

impl Drop for Spender {
    fn drop(&mut self) {
        if self.share.holds_anything() {
            self.account.update(|ledger, now| ledger.leave(&mut self.share, now));
        }
    }
}
