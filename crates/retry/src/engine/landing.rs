//! What a call does when an attempt ends: return, or try again and when.

use std::{ops::Deref, pin::Pin, time::Duration};

use staunch_core::{
    Class, Classifier, Classify, Error, Failure, Stop, Verdict,
    deadline::{Alarm, ambient::Inside, later},
    events::{Cause, What},
};
use tokio::time::Instant;

use super::{
    Course, Features, Steps, Work,
    course::History,
    flight::{Flight, Landing, Mishap},
    work::Outcome,
};
use crate::schedule::Schedule;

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
        match landing {
            Ok(value) => {
                self.succeed(flight, rival);
                Some(Ok(value))
            }
            Err(mishap) => self.land_badly(flight, mishap, work, rival),
        }
    }

    /// Returns whether another attempt may have taken effect.
    #[inline(always)]
    fn succeed<F>(
        &mut self,
        flight: Pin<&mut Flight<F, <P::Target as Steps>::Ticket>>,
        rival: bool,
    ) -> bool {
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
        eventful && self.note_success(rival)
    }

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
    #[expect(clippy::boxed_local, reason = "unboxing it here keeps that off the path of a success")]
    fn land_badly<W: Work<Value = T, Error = E>>(
        &mut self,
        flight: Pin<&mut Flight<W::Future, <P::Target as Steps>::Ticket>>,
        mishap: Box<Mishap<T, E>>,
        work: &W,
        rival: bool,
    ) -> Option<Outcome<W>> {
        let (ran, until) = (flight.is_running(), flight.until());
        let (result, stop, mut failure) = match *mishap {
            // An error that is no fault of the service's, such as "not found".
            Mishap::Returned(result, None) => {
                let failure = Failure::from(Class::Permanent).in_doubt(self.succeed(flight, rival));
                return Some(Error::lift(result, Some(failure)).map_err(Box::new));
            }
            Mishap::Unused(value) => {
                flight.finish(&*self.steps, Verdict::Unsent);
                return Some(Ok(value));
            }
            Mishap::Returned(result, Some(failure)) => (Some(result), None, failure),
            Mishap::Unready(error) => (Some(Err(error)), None, Class::Permanent.into()),
            Mishap::CutOff(stop) | Mishap::Refused(stop) => (None, Some(stop), stop.failure()),
        };
        flight.inside().add_to(&mut failure);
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
                Some(self.conclude(*history, reason).map_err(Box::new))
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
            let (schedule, last, delay, pause, polls, paid) = Default::default();
            Box::new(History { plan, schedule, last, failure, delay, pause, polls, paid })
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
        let polling = failure.in_progress && history.polls.1 < retry.max_retry_after;
        history.polls.0 += u32::from(polling);
        let attempts = self.attempts.saturating_sub(history.polls.0).max(1);
        let schedule = history.schedule.get_or_insert_with(|| Schedule::new(retry));
        let delay =
            schedule.next_delay(retry, attempts, failure.class, time_left).map_err(reason)?;
        if polling {
            history.polls.1 += delay.max(Duration::from_secs(1));
        }
        history.paid = retry.budget.is_some() && !polling && failure.class != Class::Conflict;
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
        let gave_up = failure.given_up && reason.is_some();
        Inside { gave_up, in_doubt: failure.may_have_taken_effect }.report();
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
