//! One attempt: through the gates, until the service is ready, then under its time limit.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use staunch_core::{
    NestedCalls, Stop,
    events::Observed,
    gate::{self, Gate, Now, Verdict},
    internal::{Alarm, with_deadline_at},
    nested::Sign,
};
use tokio::time::Instant;

use super::{CallState, Work};
use crate::budget::Mark;

pin_project_lite::pin_project! {
    #[project = Parts]
    pub(super) struct RunningAttempt<F, P> {
        #[pin]
        future: Option<F>,
        pass: P,
        alarm: Alarm,
        stage: Stage,
        // When the present stage must end.
        pub(super) until: Option<Instant>,
        // Whether it had to wait before it could start.
        pub(super) waited: bool,
        pub(super) nested: NestedCalls,
        pub(super) mark: Mark,
        observed: Option<Box<Observed>>,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Idle,
    AtTheGates,
    AwaitingReadiness,
    Running,
}

/// What the work returned, or why it did not.
pub(super) type AttemptResult<T, E> = Result<Result<T, E>, Box<AttemptFailure<E>>>;

/// Why an attempt has no result. It is boxed, so that a success is cheap to pass on.
pub(super) enum AttemptFailure<E> {
    /// It was running when a time limit or a cancellation ended it.
    CutOff(Stop),
    /// It never started.
    Refused(Stop),
    /// It never started, because its call must wait for a pause to end.
    Held,
    /// The service failed instead of becoming ready.
    Unready(E),
}

impl<F, P: Default> Default for RunningAttempt<F, P> {
    #[inline]
    fn default() -> Self {
        Self {
            future: None,
            pass: P::default(),
            alarm: Alarm::default(),
            stage: Stage::Idle,
            until: None,
            waited: false,
            nested: NestedCalls::default(),
            mark: Mark::default(),
            observed: None,
        }
    }
}

impl<F, P> RunningAttempt<F, P> {
    #[inline]
    pub(super) fn is_running(&self) -> bool {
        self.stage == Stage::Running
    }

    /// Starts an attempt if none is under way, and drives it. After `Ready`, call `finish`.
    #[inline(always)]
    pub(super) fn poll<G: Gate<Pass = P>, W: Work<Future = F>>(
        self: Pin<&mut Self>,
        call: &mut CallState<G, W::Value, W::Error>,
        work: &mut W,
        now: &mut Now,
        cx: &mut Context<'_>,
    ) -> Poll<AttemptResult<W::Value, W::Error>>
    where
        F: Future<Output = Result<W::Value, W::Error>>,
    {
        let mut this = self.project();
        if *this.stage != Stage::Running {
            match this.poll_start(call, work, now, cx) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(failure)) => return Poll::Ready(Err(Box::new(failure))),
                Poll::Pending => {
                    let stop = ready!(this.poll_time_to_start(call, now, cx));
                    return Poll::Ready(Err(Box::new(AttemptFailure::Refused(stop))));
                }
            }
            call.attempts = call.attempts.saturating_add(1);
            *this.until = call.attempt_end(now);
            *this.mark = call.settings.account.mark();
            *this.observed = call.observed.as_ref().map(|it| it.attempt(call.attempts));
            *this.stage = Stage::Running;
        }

        let until = *this.until;
        let polled = this.nested.watch(|| {
            let _span = this.observed.as_ref().map(|it| it.span.enter());
            with_deadline_at(until, || {
                if this.future.is_none() {
                    let may_repeat = call.may_repeat();
                    this.future.set(Some(work.start(may_repeat, || call.attempt(until))));
                }
                let future = this.future.as_mut().as_pin_mut();
                let polled = future.map_or(Poll::Pending, |future| future.poll(cx));
                if polled.is_ready() {
                    // The calls that it has left unfinished report when they are dropped.
                    this.future.set(None);
                }
                polled
            })
        });
        if let Some(detached) = this.nested.take_detached() {
            call.settings.gates.share(this.pass, &detached);
        }
        // The work goes first, so that a result which is ready is never thrown away.
        let result = match polled {
            Poll::Ready(result) => Ok(result),
            Poll::Pending => {
                Err(Box::new(AttemptFailure::CutOff(ready!(this.poll_alarm(call, cx)))))
            }
        };
        this.alarm.release();
        Poll::Ready(result)
    }

    /// Drops the attempt, reports on it to the gates, and is ready for another.
    #[inline(always)]
    pub(super) fn finish(self: Pin<&mut Self>, gates: &impl Gate<Pass = P>, verdict: Verdict) {
        let mut this = self.project();
        *this.stage = Stage::Idle;
        this.future.set(None);
        gates.finish(this.pass, verdict);
    }

    /// Tells the gates, before `finish`.
    pub(super) fn had_no_effect(self: Pin<&mut Self>, gates: &impl Gate<Pass = P>) {
        gates.had_no_effect(self.project().pass);
    }

    /// Takes its span, if anyone is watching.
    #[inline(always)]
    pub(super) fn take_observed(self: Pin<&mut Self>) -> Option<Box<Observed>> {
        self.project().observed.take()
    }

    /// Ends an attempt, if there is one, whose result nobody wants any more.
    #[inline]
    pub(super) fn abandon(mut self: Pin<&mut Self>, gates: &impl Gate<Pass = P>) {
        match self.stage {
            Stage::Idle => {}
            Stage::Running => {
                Sign::Acted.report();
                self.as_mut().take_observed();
                self.finish(gates, Verdict::Abandoned);
            }
            _ => {
                self.as_mut().had_no_effect(gates);
                self.finish(gates, Verdict::Unsent);
            }
        }
    }
}

impl<F, P> Parts<'_, F, P> {
    #[inline(always)]
    fn poll_start<G: Gate<Pass = P>, W: Work>(
        &mut self,
        call: &mut CallState<G, W::Value, W::Error>,
        work: &mut W,
        now: &mut Now,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), AttemptFailure<W::Error>>> {
        if *self.stage == Stage::Idle {
            *self.stage = Stage::AtTheGates;
            (*self.waited, *self.nested) = (false, NestedCalls::default());
            call.check(now).map_err(AttemptFailure::Refused)?;
        }
        if *self.stage == Stage::AtTheGates {
            let admission = gate::poll_admit(&call.settings.gates, self.pass, now, cx);
            ready!(admission).map_err(AttemptFailure::Refused)?;
            if *self.waited && call.is_held_after_queue() {
                return Poll::Ready(Err(AttemptFailure::Held));
            }
            (*self.stage, *self.until) = (Stage::AwaitingReadiness, None);
        }
        call.drop_stale_response();
        let Poll::Ready(readiness) = work.poll_ready(cx) else {
            call.settings.gates.put_off(self.pass);
            return Poll::Pending;
        };
        readiness.map_err(AttemptFailure::Unready)?;
        if *self.waited {
            let admission = gate::poll_admit(&call.settings.gates, self.pass, now, cx);
            ready!(admission).map_err(AttemptFailure::Refused)?;
            call.check(now).map_err(AttemptFailure::Refused)?;
            call.settings.gates.readmit(self.pass, now).map_err(AttemptFailure::Refused)?;
        }
        Poll::Ready(Ok(()))
    }

    /// Ready when an attempt that is still waiting to start has run out of time.
    #[cold]
    fn poll_time_to_start<G, T, E>(
        &mut self,
        call: &mut CallState<G, T, E>,
        now: &mut Now,
        cx: &mut Context<'_>,
    ) -> Poll<Stop> {
        *self.waited = true;
        *self.until = match self.stage {
            // The gates bound their own waits. With no deadline, the attempt timeout bounds this.
            Stage::AwaitingReadiness => {
                call.end().or(*self.until).or_else(|| call.attempt_end(now))
            }
            _ => {
                call.queue_up();
                call.end()
            }
        };
        self.poll_alarm(call, cx)
    }

    #[inline(always)]
    fn poll_alarm<G, T, E>(
        &mut self,
        call: &CallState<G, T, E>,
        cx: &mut Context<'_>,
    ) -> Poll<Stop> {
        self.alarm.poll(*self.until, &call.caller, cx).map(|stop| match stop {
            Stop::DeadlineExceeded if *self.until != call.end() => Stop::AttemptTimedOut,
            stop => stop,
        })
    }
}
