//! One attempt: through the gates, until the service is ready, then under its time limit.

use std::{
    ops::Deref,
    pin::Pin,
    task::{Context, Poll},
};

use staunch_core::{
    Classifier, Failure, Stop, Verdict,
    deadline::{
        Alarm,
        ambient::{self, Inside},
    },
};
use tokio::time::Instant;

use super::{Course, Steps, Work};

pin_project_lite::pin_project! {
    #[project = Parts]
    pub(super) struct Flight<F, K> {
        #[pin]
        future: Option<F>,
        ticket: K,
        alarm: Alarm,
        stage: Stage,
        // When the present stage must end.
        until: Option<Instant>,
        waited: bool,
        inside: Inside,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Idle,
    AtTheGates,
    AwaitingReadiness,
    Running,
}

/// How an attempt ended. All but a plain success is boxed, so that a success is cheap to pass on.
pub(super) type Landing<T, E> = Result<T, Box<Mishap<T, E>>>;

pub(super) enum Mishap<T, E> {
    /// An error, or an `Ok` that is a failure, with what the classifier made of it.
    Returned(Result<T, E>, Option<Failure>),
    /// It succeeded without calling the service.
    Unused(T),
    /// It was running when a time limit or a cancellation ended it.
    CutOff(Stop),
    /// It never started.
    Refused(Stop),
    /// The service failed instead of becoming ready.
    Unready(E),
}

impl<F, K: Default> Default for Flight<F, K> {
    #[inline]
    fn default() -> Self {
        let (ticket, alarm, until, waited, inside) = Default::default();
        Self { future: None, ticket, alarm, stage: Stage::Idle, until, waited, inside }
    }
}

impl<F, K> Flight<F, K> {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.stage == Stage::Idle
    }

    #[inline]
    pub(super) fn is_running(&self) -> bool {
        self.stage == Stage::Running
    }

    pub(super) fn inside(&self) -> Inside {
        self.inside
    }

    pub(super) fn waited(&self) -> bool {
        self.waited
    }

    pub(super) fn until(&self) -> Option<Instant> {
        self.until
    }

    /// Starts an attempt if none is under way, and drives it. After `Ready`, call `finish`.
    #[inline(always)]
    pub(super) fn poll<P, C, W>(
        self: Pin<&mut Self>,
        course: &mut Course<P, C, W::Value, W::Error>,
        work: &mut W,
        cx: &mut Context<'_>,
    ) -> Poll<Landing<W::Value, W::Error>>
    where
        P: Deref<Target: Steps<Ticket = K>>,
        C: Classifier<W::Value, W::Error>,
        W: Work<Future = F>,
        F: Future<Output = Result<W::Value, W::Error>>,
    {
        let mut this = self.project();
        if *this.stage != Stage::Running {
            match this.poll_gates(course, work, cx) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(mishap)) => return Poll::Ready(Err(Box::new(mishap))),
                Poll::Pending => {
                    return this
                        .poll_wait(course, cx)
                        .map(|stop| Err(Mishap::Refused(stop).into()));
                }
            }
            *this.until = course.start_attempt(*this.waited);
            *this.stage = Stage::Running;
        }

        let until = *this.until;
        let polled = this.inside.watch(|| {
            ambient::until(until, || {
                if this.future.is_none() {
                    let may_repeat = course.may_repeat();
                    this.future.set(Some(work.start(may_repeat, || course.attempt(until))));
                }
                this.future.as_mut().as_pin_mut().map_or(Poll::Pending, |future| future.poll(cx))
            })
        });
        match polled {
            // The work goes first, so that a result which is ready is never thrown away.
            Poll::Ready(result) => {
                Poll::Ready(match (course.classifier.classify(&result), result) {
                    (None, Ok(value)) if course.classifier.reached_service(&value) => Ok(value),
                    (None, Ok(value)) => Err(Box::new(Mishap::Unused(value))),
                    (failure, result) => Err(Box::new(Mishap::Returned(result, failure))),
                })
            }
            Poll::Pending => {
                this.poll_alarm(course, cx).map(|stop| Err(Mishap::CutOff(stop).into()))
            }
        }
    }

    /// Drops the attempt, reports on it to the gates, and is ready for another.
    #[inline(always)]
    pub(super) fn finish(self: Pin<&mut Self>, steps: &impl Steps<Ticket = K>, verdict: Verdict) {
        let mut this = self.project();
        *this.stage = Stage::Idle;
        this.future.set(None);
        steps.settle(this.ticket, verdict);
    }

    /// Hands on the timer. Unlike `finish`, this is only for use while being polled.
    #[inline]
    pub(super) fn release_alarm(self: Pin<&mut Self>) {
        self.project().alarm.release();
    }

    /// Ends an attempt, if there is one, whose result nobody wants any more.
    #[inline]
    pub(super) fn abandon(self: Pin<&mut Self>, steps: &impl Steps<Ticket = K>) {
        if !self.is_idle() {
            self.abandon_now(steps);
        }
    }

    #[cold]
    fn abandon_now(self: Pin<&mut Self>, steps: &impl Steps<Ticket = K>) {
        let verdict = if self.is_running() { Verdict::Abandoned } else { Verdict::Unsent };
        self.finish(steps, verdict);
    }
}

impl<F, K> Parts<'_, F, K> {
    #[inline(always)]
    #[expect(clippy::type_complexity, reason = "an alias would hide more than it explains")]
    fn poll_gates<P: Deref<Target: Steps<Ticket = K>>, C, W: Work>(
        &mut self,
        course: &mut Course<P, C, W::Value, W::Error>,
        work: &mut W,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Mishap<W::Value, W::Error>>> {
        if *self.stage == Stage::Idle {
            (*self.stage, *self.waited, *self.inside) =
                (Stage::AtTheGates, false, Inside::default());
            course.check().map_err(Mishap::Refused)?;
        }
        if *self.stage == Stage::AtTheGates {
            let admission = course.steps.poll_admit(self.ticket, cx);
            std::task::ready!(admission).map_err(Mishap::Refused)?;
            (*self.stage, *self.until) = (Stage::AwaitingReadiness, None);
        }
        course.drop_stale_response();
        std::task::ready!(work.poll_ready(cx)).map_err(Mishap::Unready)?;
        if *self.waited {
            course.check_now().map_err(Mishap::Refused)?;
            course.steps.readmit(self.ticket).map_err(Mishap::Refused)?;
        }
        Poll::Ready(Ok(()))
    }

    #[cold]
    fn poll_wait<P: Deref<Target: Steps>, C, T, E>(
        &mut self,
        course: &Course<P, C, T, E>,
        cx: &mut Context<'_>,
    ) -> Poll<Stop> {
        *self.waited = true;
        *self.until = match self.stage {
            // The gates bound their own waits. With no deadline, the attempt timeout bounds this.
            Stage::AwaitingReadiness => {
                course.end().or(*self.until).or_else(|| course.attempt_end(Instant::now()))
            }
            _ => course.end(),
        };
        self.poll_alarm(course, cx)
    }

    #[inline]
    fn poll_alarm<P: Deref<Target: Steps>, C, T, E>(
        &mut self,
        course: &Course<P, C, T, E>,
        cx: &mut Context<'_>,
    ) -> Poll<Stop> {
        self.alarm.poll(*self.until, &course.caller, cx).map(|stop| match stop {
            Stop::DeadlineExceeded if *self.until != course.end() => Stop::AttemptTimedOut,
            stop => stop,
        })
    }
}
