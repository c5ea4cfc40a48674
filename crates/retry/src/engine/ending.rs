//! Acting on an attempt's result: telling the gates, the budget and the listeners, and then doing
//! what `decide` says.

use std::{pin::Pin, time::Duration};

use staunch_core::{
    Class, Classifier, Classify, Error, Failure, NestedCalls, Stop,
    events::What,
    gate::{Gate, Verdict},
    nested::{FailedResponse, Sign},
};
use tokio::time::Instant;

use super::{
    CallState, Work,
    attempt::{AttemptFailure, AttemptResult, RunningAttempt},
    decide::{Decision, Situation, decide},
    state::History,
};
use crate::budget::Mark;

/// What a call comes to. The error is boxed until it leaves, so that a success is cheap to pass on.
pub(crate) type Outcome<T, E> = Result<T, Box<Error<E>>>;

/// An attempt that was not a success.
struct Failed<T, E> {
    /// What the work returned, if it did.
    result: Option<Result<T, E>>,
    /// What cut it off or refused it.
    stop: Option<Stop>,
    failure: Failure,
}

impl<G: Gate, T, E> CallState<G, T, E> {
    /// Finishes an attempt. Returns the call's outcome, or `None` if the call goes on: after a
    /// wait, or with the other attempt if one is running.
    #[inline]
    pub(super) fn on_result<W: Work<Value = T, Error = E>>(
        &mut self,
        attempt: Pin<&mut RunningAttempt<W::Future, G::Pass>>,
        result: AttemptResult<T, E>,
        (work, classifier): (&W, &impl Classifier<T, E>),
        other_attempt_running: bool,
    ) -> Option<Outcome<T, E>> {
        let failed = match result {
            Ok(result) => match classifier.classify(&result) {
                None => {
                    return Some(self.on_answer(
                        attempt,
                        result,
                        classifier,
                        other_attempt_running,
                    ));
                }
                Some(failure) => Failed { result: Some(result), stop: None, failure },
            },
            Err(failure) => match Failed::without_result(*failure) {
                Some(failed) => failed,
                None => {
                    attempt.abandon(&self.settings.gates);
                    return None;
                }
            },
        };
        self.on_failure(attempt, failed, (work, classifier), other_attempt_running)
    }

    /// The service did its job, if only by saying "not found".
    #[inline(always)]
    fn on_answer<F>(
        &mut self,
        mut attempt: Pin<&mut RunningAttempt<F, G::Pass>>,
        result: Result<T, E>,
        classifier: &impl Classifier<T, E>,
        other_attempt_running: bool,
    ) -> Outcome<T, E> {
        if let Some(call) = self.observed.take() {
            attempt
                .as_mut()
                .take_observed()
                .into_iter()
                .chain([call])
                .for_each(|it| it.succeeded());
        }
        let (settings, until, mark) = (&*self.settings, attempt.until, attempt.mark);
        if self.idempotent { Sign::Acted } else { Sign::Succeeded }.report();
        FailedResponse::clear();
        if result.is_err() {
            attempt.as_mut().had_no_effect(&settings.gates);
        }
        if result.as_ref().is_ok_and(|value| !classifier.reached_service(value)) {
            attempt.finish(&settings.gates, Verdict::Unsent);
        } else {
            attempt.finish(&settings.gates, Verdict::Healthy);
            if settings.has_budget {
                settings.account.answered(mark);
            }
            if settings.events.has_listeners() {
                self.report_attempt(None, until);
            }
            if let (Some(hedge), Some(started), None) =
                (&settings.hedge, self.started, &self.history)
            {
                hedge.learn(started);
            }
        }
        let in_doubt = self.history.is_some() && self.forget_history();
        let failure = Failure::from(Class::Permanent).in_doubt(in_doubt || other_attempt_running);
        result.map_err(|error| Box::new(Error::failed(error, failure)))
    }

    /// Returns whether an earlier attempt may have taken effect.
    #[cold]
    fn forget_history(&mut self) -> bool {
        let mut history = self.take_history();
        history.spender.refund(true);
        history.failure.is_some_and(|failure| failure.may_have_taken_effect)
    }

    #[cold]
    fn on_failure<W: Work<Value = T, Error = E>>(
        &mut self,
        mut attempt: Pin<&mut RunningAttempt<W::Future, G::Pass>>,
        Failed { result, stop, mut failure }: Failed<T, E>,
        (work, classifier): (&W, &impl Classifier<T, E>),
        other_attempt_running: bool,
    ) -> Option<Outcome<T, E>> {
        let (ran, until, mark) = (attempt.is_running(), attempt.until, attempt.mark);
        attempt.nested.add_to_attempt(&mut failure, matches!(result, Some(Err(_))));
        if let Some(observed) = attempt.as_mut().take_observed() {
            let kind = result.as_ref().and_then(|result| classifier.kind(result));
            observed.failed(stop.map_or(failure.class.name(), Stop::name), kind);
        }
        let _span = self.enter_span();
        if !(ran && failure.may_have_taken_effect) {
            attempt.as_mut().had_no_effect(&self.settings.gates);
        }
        if ran {
            let verdict = self.verdict(&attempt, failure, stop);
            attempt.finish(&self.settings.gates, verdict);
            self.report_attempt(Some(failure.class), until);
        } else {
            attempt.finish(&self.settings.gates, Verdict::Unsent);
            failure = failure.local().in_doubt(false);
            if other_attempt_running {
                return None;
            }
        }

        let (mut history, now) = (self.take_history(), Instant::now());
        self.tell_budget(&mut history, ran.then_some((failure, mark)), now);
        let whole = history.remember(work, result, (stop, failure), ran);
        let situation = Situation {
            failure: whole.in_doubt(failure.may_have_taken_effect),
            stop,
            attempts: self.attempts,
            idempotent: self.idempotent,
            can_repeat: work.can_repeat(),
            other_attempt_running,
            cancelled: self.caller.is_cancelled(),
            end: self.end(),
        };
        let reason =
            match decide(self.settings.retry.as_deref(), &mut history.progress, situation, now) {
                Decision::Retry { delay, budgeted } => {
                    self.schedule(history, (delay, budgeted), classifier, now);
                    return None;
                }
                Decision::AwaitOtherAttempt => {
                    self.history = Some(history);
                    return None;
                }
                Decision::Return => None,
                Decision::Stop(reason) => match history.spender.stays_until() {
                    Some(at) if now < at => {
                        self.give_up_later(history, (at, reason), now);
                        return None;
                    }
                    _ => Some(reason),
                },
            };
        let failure = whole.in_doubt(whole.may_have_taken_effect || other_attempt_running);
        Some(self.conclude(*history, failure, reason, now))
    }

    /// Ends a call while it waits for an attempt.
    #[cold]
    pub(crate) fn give_up(&mut self, reason: Stop) -> Outcome<T, E> {
        let history = *self.take_history();
        let failure = history.failure.unwrap_or(reason.failure().local().in_doubt(false));
        self.conclude(history, failure, Some(reason), Instant::now())
    }

    /// So that the call's events are in its span.
    fn enter_span(&self) -> Option<impl Sized + use<G, T, E>> {
        self.observed.as_ref().map(|it| it.span.clone().entered())
    }

    /// What an attempt that ran and failed shows of the service.
    fn verdict<F>(
        &self,
        attempt: &RunningAttempt<F, G::Pass>,
        failure: Failure,
        stop: Option<Stop>,
    ) -> Verdict {
        let started_at_once = self.attempts == 1 && !self.met_pause && !attempt.waited;
        match stop {
            None => Verdict::of(Some(failure)),
            Some(Stop::AttemptTimedOut) => Verdict::Unhealthy,
            // An attempt that had the policy's whole timeout to itself was given a fair chance.
            Some(Stop::DeadlineExceeded)
                if started_at_once && attempt.until != self.caller.instant() =>
            {
                Verdict::Unhealthy
            }
            Some(_) => Verdict::Abandoned,
        }
    }

    /// `ran` is `None` for an attempt that never started.
    fn tell_budget(
        &mut self,
        history: &mut History<T, E>,
        ran: Option<(Failure, Mark)>,
        now: Instant,
    ) {
        let settings = &*self.settings;
        let Some((failure, mark)) =
            ran.filter(|(failure, _)| settings.has_budget && !failure.in_progress)
        else {
            return history.spender.refund(false);
        };
        if matches!(failure.class, Class::Permanent | Class::Conflict) {
            if !failure.local {
                settings.account.answered(mark);
            }
            history.spender.refund(!failure.local);
        } else if settings.budgets_retries() {
            let hint = failure.class.retry_after().filter(|_| !failure.local);
            history.spender.failed(hint, now);
        }
    }

    #[inline(never)]
    fn report_attempt(&self, class: Option<Class>, until: Option<Instant>) {
        /// More than a timer's usual lateness.
        const GRACE: Duration = Duration::from_millis(50);
        let events = &self.settings.events;
        events.emit(What::Attempt { class });
        if let Some(by) = until.map(|until| until.elapsed()).filter(|by| *by > GRACE) {
            events.emit(What::Overran { by });
        }
    }

    /// Makes the outcome of a call that failed. With no `reason`, it is the last attempt's own.
    fn conclude(
        &mut self,
        History { last, progress, .. }: History<T, E>,
        mut failure: Failure,
        reason: Option<Stop>,
        now: Instant,
    ) -> Outcome<T, E> {
        let _span = self.enter_span();
        if let Some(observed) = self.observed.take() {
            observed.failed(reason.map_or(failure.class.name(), Stop::name), None);
        }
        if let Some(fault) = self.settings.fault.clone() {
            self.settings.events.emit(What::Refused { reason: Stop::Misconfigured });
            return Err(Box::new(Error::caused_by(Stop::Misconfigured, fault)));
        }
        // The caller, or a policy around this one, must hear of a hint that another attempt got.
        if let (Class::Transient | Class::Uncertain, Some(hinted)) =
            (failure.class, progress.hinted_class(now))
        {
            failure.class = hinted;
        }
        if let Some(reason) = reason {
            // One attempt, ended by the caller's own deadline, multiplies nothing if it is retried.
            let cut_short = self.attempts <= 1
                && reason == Stop::DeadlineExceeded
                && self.caller.check() == Err(reason);
            failure.given_up |= self.settings.retry.is_some() && !cut_short;
            self.report_stop(reason, failure.may_have_taken_effect);
        }
        let gave_up = failure.given_up && reason.is_some();
        if gave_up && self.attempts > 0 {
            Sign::SpentAttempts.report();
        }
        NestedCalls::report_failure(gave_up, failure.may_have_taken_effect);
        Err(Box::new(match (last, reason) {
            (Some(Ok(response)), reason) if reason != Some(Stop::Cancelled) => {
                FailedResponse::report(reason.unwrap_or(Stop::AttemptsExhausted), failure);
                return Ok(response);
            }
            (Some(Err(error)), None) => Error::failed(error, failure),
            (last, reason) => {
                let reason = reason.unwrap_or(Stop::AttemptsExhausted);
                Error::stopped(reason, last.and_then(Result::err), failure)
            }
        }))
    }

    fn report_stop(&mut self, reason: Stop, may_have_taken_effect: bool) {
        let what = match (self.attempts, reason) {
            (attempts @ 1.., _) => {
                What::GaveUp { call: self.id(), attempts, reason, may_have_taken_effect }
            }
            (0, Stop::Cancelled | Stop::DeadlineExceeded | Stop::Paused { .. }) => {
                What::Refused { reason }
            }
            // A gate reports its own refusals.
            (0, _) => return,
        };
        self.settings.events.emit(what);
    }
}

impl<T, E> History<T, E> {
    /// Keeps an attempt's result. Returns its failure, with what the earlier ones add to it.
    fn remember<W: Work<Value = T, Error = E>>(
        &mut self,
        work: &W,
        result: Option<Result<T, E>>,
        (stop, mut failure): (Option<Stop>, Failure),
        ran: bool,
    ) -> Failure {
        self.last = match (self.last.take(), result) {
            (Some(Err(earlier)), Some(Err(later))) => Some(Err(work.latest(earlier, later))),
            // An old response must not stand for an attempt that was cut off and may have landed.
            (Some(Ok(_)), None) if ran => None,
            (earlier, later) => later.or(earlier),
        };
        if let Some(before) = self.failure {
            failure.may_have_taken_effect |= before.may_have_taken_effect;
            failure.given_up |= before.given_up;
            failure.retry_forbidden |= before.retry_forbidden;
            failure.local &= before.local;
        }
        (self.stop, self.failure) = (stop, Some(failure));
        failure
    }
}

impl<T, E> Failed<T, E> {
    /// `None` for an attempt that is only put off.
    #[cold]
    fn without_result(failure: AttemptFailure<E>) -> Option<Self> {
        Some(match failure {
            AttemptFailure::Held => return None,
            AttemptFailure::Unready(error) => {
                Self { result: Some(Err(error)), stop: None, failure: Class::Permanent.into() }
            }
            AttemptFailure::CutOff(stop) | AttemptFailure::Refused(stop) => {
                Self { result: None, stop: Some(stop), failure: stop.failure() }
            }
        })
    }
}
