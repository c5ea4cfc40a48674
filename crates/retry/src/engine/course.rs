//! What a call remembers between its attempts, and the times that bind them.

use std::{
    ops::Deref,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use staunch_core::{
    Deadline, Failure, Stop,
    deadline::{Alarm, earlier, later},
    events::{CallId, What},
};
use tokio::time::Instant;

use super::{Features, Plan, Steps};
use crate::{Attempt, schedule::Schedule};

/// One call.
pub struct Course<P, C, T, E> {
    pub(super) steps: P,
    pub(super) classifier: C,
    pub(super) idempotent: bool,
    begun: bool,
    pub(super) features: Features,
    /// The attempts that have started.
    pub(super) attempts: u32,
    /// The deadline that was current at the first poll.
    pub(super) caller: Deadline,
    /// Read only if a timeout or a hedge needs it.
    pub(super) started: Option<Instant>,
    id: Option<CallId>,
    pub(super) history: Option<Box<History<T, E>>>,
}

/// What only a call that has failed needs.
pub(super) struct History<T, E> {
    pub(super) plan: Arc<Plan>,
    pub(super) schedule: Option<Schedule>,
    pub(super) last: Option<Result<T, E>>,
    /// The last attempt's failure, in doubt if any attempt was.
    pub(super) failure: Failure,
    pub(super) delay: Option<Duration>,
    /// The end of the delay under way, where `None` is further off than the clock can tell.
    pub(super) pause: Option<(Option<Instant>, Alarm)>,
    /// The attempts that only found an earlier one in progress, and the time waited after them.
    pub(super) polls: (u32, Duration),
    /// Whether the budget paid for the attempt under way.
    pub(super) paid: bool,
}

impl<P: Deref<Target: Steps>, C, T, E> Course<P, C, T, E> {
    #[inline(always)]
    pub(crate) fn new(steps: P, classifier: C, idempotent: bool) -> Self {
        let features = Features(steps.engine().features.load(Relaxed));
        let (begun, attempts, caller, started, id, history) = Default::default();
        Self {
            steps,
            classifier,
            idempotent,
            begun,
            features,
            attempts,
            caller,
            started,
            id,
            history,
        }
    }

    /// Moves the call out, and leaves one that has not begun.
    pub(super) fn take(&mut self) -> Self
    where
        P: Clone,
        C: Clone,
    {
        let fresh = Self::new(self.steps.clone(), self.classifier.clone(), self.idempotent);
        std::mem::replace(self, fresh)
    }

    /// Starts the clock, if that has not been done.
    #[inline]
    pub(crate) fn start_clock(&mut self) {
        if self.features.has(Features::TIMEOUTS | Features::HEDGE) && self.started.is_none() {
            self.started = Some(Instant::now());
        }
    }

    /// Whether another attempt may begin. The first check learns the caller's deadline.
    #[inline(always)]
    pub(super) fn check(&mut self) -> Result<(), Stop> {
        if !std::mem::replace(&mut self.begun, true) {
            self.caller = Deadline::current();
            // A layer's clock starts in `call`, which may have been long ago.
            let just_started = self.started.is_none();
            self.start_clock();
            if just_started && !self.caller.can_end() {
                return Ok(());
            }
        }
        self.check_now()
    }

    pub(super) fn check_now(&self) -> Result<(), Stop> {
        if self.caller.is_cancelled() {
            return Err(Stop::Cancelled);
        }
        let ended = self.end().is_some_and(|end| end <= Instant::now());
        if ended { Err(Stop::DeadlineExceeded) } else { Ok(()) }
    }

    /// When the whole call must end.
    pub(super) fn end(&self) -> Option<Instant> {
        let own = || later(self.started?, self.steps.engine().timeout.get()?);
        earlier(self.caller.instant(), own())
    }

    /// When an attempt that starts at `now` must end.
    pub(super) fn attempt_end(&self, now: Instant) -> Option<Instant> {
        let own = self.steps.engine().attempt_timeout.get().and_then(|limit| later(now, limit));
        earlier(self.end(), own)
    }

    /// Counts an attempt that starts now, and says when it must end.
    #[inline]
    pub(super) fn start_attempt(&mut self, waited: bool) -> Option<Instant> {
        self.attempts = self.attempts.saturating_add(1);
        let Some(started) = self.started else { return self.caller.instant() };
        if self.attempts > 1 || waited {
            return self.attempt_end(Instant::now());
        }
        // Both limits count from the same instant, and the attempt's is never the longer.
        let engine = self.steps.engine();
        let limit = engine.attempt_timeout.get().or_else(|| engine.timeout.get());
        earlier(self.caller.instant(), limit.and_then(|limit| later(started, limit)))
    }

    #[inline]
    pub(super) fn may_repeat(&self) -> bool {
        self.features.has(Features::RETRY | Features::HEDGE)
    }

    pub(super) fn attempt(&mut self, until: Option<Instant>) -> Attempt {
        Attempt {
            number: self.attempts,
            call: self.id(),
            last_delay: self.history.as_ref().and_then(|history| history.delay),
            last_class: self.history.as_ref().map(|history| history.failure.class),
            deadline: until.map_or_else(|| self.caller.clone(), |until| self.caller.until(until)),
        }
    }

    pub(crate) fn attempts(&self) -> u32 {
        self.attempts
    }

    pub(super) fn id(&mut self) -> CallId {
        *self.id.get_or_insert_with(CallId::random)
    }

    /// A failed response is kept only in case no other attempt is admitted. It may hold the very
    /// connection that the next attempt needs.
    #[inline]
    pub(super) fn drop_stale_response(&mut self) {
        if let Some(history) = &mut self.history {
            history.last.take_if(|last| last.is_ok());
        }
    }

    /// When to hedge the attempt that has just started, if at all.
    #[inline]
    pub(super) fn hedge_at(&self, waited: bool) -> Option<Instant> {
        if !(self.features.has(Features::HEDGE) && self.idempotent && self.attempts == 1) {
            return None;
        }
        let started = if waited { Instant::now() } else { self.started? };
        later(started, self.steps.engine().hedge_after.get()?)
    }

    /// Pays for a hedge, if the budget can.
    pub(super) fn pay_for_hedge(&mut self) -> bool {
        let paid = !self.features.has(Features::BUDGET) || self.steps.engine().account.spend();
        if paid {
            let call = self.id();
            self.steps.engine().events.emit(What::Hedge { call });
        }
        paid
    }

    #[inline]
    pub(super) fn is_pausing(&self) -> bool {
        self.history.as_ref().is_some_and(|history| history.pause.is_some())
    }

    /// Takes the delay that is due, for a caller that sleeps by its own means.
    pub(crate) fn take_pause(&mut self) -> Duration {
        let history = self.history.as_mut();
        history.and_then(|history| history.pause.take().and(history.delay)).unwrap_or_default()
    }

    /// Waits out the delay that is due. A cancellation cuts it short, and `check` then fails.
    pub(crate) fn poll_pause(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(history) = &mut self.history else { return Poll::Ready(()) };
        if let Some((until, alarm)) = &mut history.pause {
            // Instant failures with no delay between them must still let other tasks run.
            let turn = ready!(tokio::task::coop::poll_proceed(cx));
            // tokio would round even no delay up to the next millisecond.
            if history.delay != Some(Duration::ZERO) {
                ready!(alarm.poll(*until, &self.caller, cx));
            }
            turn.made_progress();
            alarm.release();
        }
        history.pause = None;
        Poll::Ready(())
    }
}
