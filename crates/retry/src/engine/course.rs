//! What a call remembers and decides between its attempts.

use std::{
    ops::Deref,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use staunch_core::{
    Class, Classifier, Classify, Deadline, Error, Failure, Stop, Verdict,
    deadline::{Alarm, ambient, earlier, later},
    events::{CallId, Cause, What},
};
use tokio::time::Instant;

use super::{
    Features, Plan, Steps, Work,
    flight::{Flight, Landing},
    work::Outcome,
};
use crate::{Attempt, schedule::Schedule};

/// One call.
pub struct Course<P, C, T, E> {
    pub(super) steps: P,
    classifier: C,
    idempotent: bool,
    begun: bool,
    features: Features,
    /// The attempts that have started.
    attempts: u32,
    /// The deadline that was current at the first poll.
    pub(super) caller: Deadline,
    /// Read only if a timeout or a hedge needs it.
    started: Option<Instant>,
    id: Option<CallId>,
    history: Option<Box<History<T, E>>>,
}

/// What only a call that has failed needs.
struct History<T, E> {
    plan: Arc<Plan>,
    schedule: Option<Schedule>,
    last: Option<Result<T, E>>,
    /// The last attempt's failure, in doubt if any attempt was.
    failure: Failure,
    delay: Option<Duration>,
    /// The end of the delay under way, where `None` is further off than the clock can tell.
    pause: Option<(Option<Instant>, Alarm)>,
    /// Whether the budget paid for the attempt under way.
    paid: bool,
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

    fn id(&mut self) -> CallId {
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

impl<P: Deref<Target: Steps>, C: Classifier<T, E>, T, E> Course<P, C, T, E> {
    /// Finishes a flight. Returns the call's outcome, or `None` if the call goes on: after a
    /// delay, or, if `rival` is true, with the other attempt that is still running.
    #[inline(always)]
    pub(super) fn land<W: Work<Value = T, Error = E>>(
        &mut self,
        mut flight: Pin<&mut Flight<W::Future, <P::Target as Steps>::Ticket>>,
        landing: Landing<T, E>,
        work: &W,
        rival: bool,
    ) -> Option<Outcome<W>> {
        flight.as_mut().release_alarm();
        let Landing::Returned(result) = landing else {
            return self.land_badly(flight, landing, None, work, rival);
        };
        if let failure @ Some(_) = self.classifier.classify(&result) {
            return self.land_badly(flight, Landing::Returned(result), failure, work, rival);
        }

        let until = flight.until();
        flight.finish(&*self.steps, Verdict::Healthy);
        let engine = self.steps.engine();
        if self.features.has(Features::BUDGET) {
            engine.account.earn();
        }
        if engine.events.is_heard() {
            self.report_attempt(None, until);
        }
        let eventful = self.attempts > 1 || self.features.has(Features::HEDGE_AT_P95);
        let in_doubt = eventful && self.note_success(rival);
        let failure = || Failure::from(Class::Permanent).in_doubt(in_doubt);
        Some(result.map_err(|error| Error::failed(error, failure())))
    }

    /// Returns whether another attempt may have taken effect.
    #[inline(never)]
    fn note_success(&mut self, rival: bool) -> bool {
        let engine = self.steps.engine();
        let Some(history) = &self.history else {
            if let Some(started) = self.started
                && self.features.has(Features::HEDGE_AT_P95)
                && let Some(p95) = engine.latencies.add(started.elapsed())
            {
                engine.hedge_after.set(Some(p95));
            }
            return rival;
        };
        if history.paid {
            engine.account.refund();
        }
        rival || history.failure.may_have_taken_effect
    }

    #[inline(never)]
    fn report_attempt(&self, class: Option<Class>, until: Option<Instant>) {
        /// More than a timer's usual lateness.
        const GRACE: Duration = Duration::from_millis(50);
        let events = &self.steps.engine().events;
        events.emit(What::Attempt { class });
        if let Some(by) = until.map(|until| until.elapsed()).filter(|by| *by > GRACE) {
            events.emit(What::Overran { by });
        }
    }

    #[cold]
    fn land_badly<W: Work<Value = T, Error = E>>(
        &mut self,
        flight: Pin<&mut Flight<W::Future, <P::Target as Steps>::Ticket>>,
        landing: Landing<T, E>,
        classified: Option<Failure>,
        work: &W,
        rival: bool,
    ) -> Option<Outcome<W>> {
        let (ran, until) = (flight.is_running(), flight.until());
        let (result, stop) = match landing {
            Landing::Returned(result) => (Some(result), None),
            Landing::Unready(error) => (Some(Err(error)), None),
            Landing::CutOff(stop) | Landing::Refused(stop) => (None, Some(stop)),
        };
        let mut failure =
            classified.or(stop.map(|stop| stop.failure())).unwrap_or(Class::Permanent.into());
        failure.given_up |= flight.inner_gave_up();
        if !ran {
            failure = failure.local().in_doubt(false);
        }
        let verdict = match stop {
            _ if !ran => Verdict::Unsent,
            None => Verdict::of(Some(failure)),
            Some(Stop::AttemptTimedOut) => Verdict::Unhealthy,
            // An attempt that had the policy's whole timeout to itself was given a fair chance.
            Some(Stop::DeadlineExceeded)
                if self.attempts == 1 && !flight.waited() && until != self.caller.instant() =>
            {
                Verdict::Unhealthy
            }
            Some(_) => Verdict::Abandoned,
        };
        flight.finish(&*self.steps, verdict);
        if ran {
            self.report_attempt(Some(failure.class), until);
        } else if rival {
            return None;
        }

        let mut history = self.remember::<W>(result, failure, ran);
        let is_final = stop.is_none() && matches!(failure.class, Class::Permanent | Class::Broken);
        let next = match (is_final, rival) {
            (true, _) => Err(None),
            (false, true) => Ok(()),
            (false, false) => self.plan_retry(&mut history, failure, stop, work.can_repeat()),
        };
        match next {
            Ok(()) => {
                self.history = Some(history);
                None
            }
            Err(reason) => {
                history.failure.may_have_taken_effect |= rival;
                Some(self.conclude(*history, reason))
            }
        }
    }

    fn remember<W: Work<Value = T, Error = E>>(
        &mut self,
        result: Option<Result<T, E>>,
        failure: Failure,
        ran: bool,
    ) -> Box<History<T, E>> {
        let mut history = self.history.take().unwrap_or_else(|| {
            let plan = self.steps.engine().plan.read().clone();
            let (schedule, last, delay, pause, paid) = Default::default();
            Box::new(History { plan, schedule, last, failure, delay, pause, paid })
        });
        history.last = match (history.last.take(), result) {
            (Some(Err(earlier)), Some(Err(later))) => Some(Err(W::latest(earlier, later))),
            // An old response must not stand for an attempt that was cut off and may have landed.
            (Some(Ok(_)), None) if ran => None,
            (earlier, later) => later.or(earlier),
        };
        let before = std::mem::replace(&mut history.failure, failure);
        history.failure.may_have_taken_effect |= before.may_have_taken_effect;
        history.failure.local &= before.local;
        history
    }

    /// Sets the next delay, or says why there is no next attempt. `Err(None)` is for a policy that
    /// does not retry, and so has no reason of its own.
    fn plan_retry(
        &mut self,
        history: &mut History<T, E>,
        failure: Failure,
        stop: Option<Stop>,
        can_repeat: bool,
    ) -> Result<(), Option<Stop>> {
        let Some(retry) =
            history.plan.retry.as_ref().filter(|_| self.features.has(Features::RETRY))
        else {
            return Err(stop);
        };
        if let Some(Stop::Cancelled | Stop::DeadlineExceeded) = stop {
            return Err(stop);
        }
        self.check_now()?;
        // A timeout or a refusal tells the caller more than why it was not retried.
        let reason = |reason| Some(stop.unwrap_or(reason));
        if failure.given_up && !retry.tireless {
            return Err(reason(Stop::InnerGaveUp));
        }
        if failure.may_have_taken_effect && !self.idempotent {
            return Err(reason(Stop::NotIdempotent));
        }
        if !can_repeat {
            return Err(reason(Stop::NotRepeatable));
        }

        let (now, engine) = (Instant::now(), self.steps.engine());
        let time_left = self.end().map_or(Duration::MAX, |end| end - now);
        let schedule = history.schedule.get_or_insert_with(|| Schedule::new(retry));
        let delay =
            schedule.next_delay(retry, self.attempts, failure.class, time_left).map_err(reason)?;
        history.paid = retry.budget.is_some() && failure.class != Class::Conflict;
        if history.paid && !engine.account.spend() {
            return Err(reason(Stop::BudgetExhausted));
        }
        history.delay = Some(delay);
        history.pause = Some((later(now, delay), Alarm::default()));

        let cause = match (stop, &history.last) {
            (None, Some(last)) => (self.classifier.kind(last), self.classifier.text(last)),
            _ => (stop.and_then(|stop| stop.kind()), None),
        };
        let cause = Cause { class: failure.class, kind: cause.0, text: cause.1 };
        let retrying = What::Retry { call: self.id(), attempt: self.attempts, delay, cause };
        self.steps.engine().events.emit(retrying);
        Ok(())
    }

    fn conclude(&mut self, history: History<T, E>, reason: Option<Stop>) -> Result<T, Error<E>> {
        let History { last, mut failure, .. } = history;
        if let Some(reason) = reason {
            // One attempt, ended by the caller's own deadline, multiplies nothing if it is retried.
            let cut_short = self.attempts <= 1
                && reason == Stop::DeadlineExceeded
                && self.caller.check() == Err(reason);
            failure.given_up |= self.features.has(Features::RETRY) && !cut_short;
            if failure.given_up {
                ambient::note_give_up();
            }
            let Failure { may_have_taken_effect, .. } = failure;
            let (call, attempts) = (self.id(), self.attempts);
            let events = &self.steps.engine().events;
            match (attempts, reason) {
                (1.., _) => {
                    events.emit(What::GaveUp { call, attempts, reason, may_have_taken_effect })
                }
                (0, Stop::Cancelled | Stop::DeadlineExceeded) => {
                    events.emit(What::Refused { reason })
                }
                // A gate reports its own refusals.
                (0, _) => {}
            }
        }
        match (last, reason) {
            (Some(Ok(response)), reason) if reason != Some(Stop::Cancelled) => Ok(response),
            (Some(Err(error)), None) => Err(Error::failed(error, failure)),
            (last, reason) => {
                let reason = reason.unwrap_or(Stop::AttemptsExhausted);
                Err(Error::stopped(reason, last.and_then(Result::err), failure))
            }
        }
    }
}
