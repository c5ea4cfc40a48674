//! The attempt loop.

use std::{
    ops::Deref,
    pin::Pin,
    task::{Context, Poll, ready},
};

use staunch_core::{Classifier, deadline::Alarm};
use tokio::time::Instant;

use super::{Course, Steps, Work, flight::Flight, work::Outcome};

type TicketOf<P> = <<P as Deref>::Target as Steps>::Ticket;

pin_project_lite::pin_project! {
    /// Attempts, and the delays between them, until the call has its outcome.
    #[must_use = "futures do nothing unless awaited"]
    #[project = Parts]
    pub struct Run<P, C, W>
    where
        P: Deref,
        P::Target: Steps,
        W: Work,
    {
        #[pin]
        flight: Flight<W::Future, TicketOf<P>>,
        hedge: Option<Box<Hedging<W::Future, TicketOf<P>>>>,
        work: W,
        course: Course<P, C, W::Value, W::Error>,
        over: bool,
    }

    impl<P, C, W> PinnedDrop for Run<P, C, W>
    where
        P: Deref,
        P::Target: Steps,
        W: Work,
    {
        fn drop(this: Pin<&mut Self>) {
            this.project().abandon();
        }
    }
}

enum Hedging<F, K> {
    Due(Instant, Alarm),
    Sent(Pin<Box<Flight<F, K>>>),
    Over,
}

impl<P, C, W> Run<P, C, W>
where
    P: Deref<Target: Steps>,
    C: Classifier<W::Value, W::Error>,
    W: Work,
{
    #[inline(always)]
    pub(crate) fn new(course: Course<P, C, W::Value, W::Error>, work: W) -> Self {
        Self { flight: Flight::default(), hedge: None, work, course, over: false }
    }

    /// Takes the course back between attempts, for a loop that the caller drives.
    pub(crate) fn take_course(self: Pin<&mut Self>) -> Course<P, C, W::Value, W::Error>
    where
        P: Clone,
        C: Clone,
    {
        self.project().course.take()
    }

    /// Waits out the delay, if one is due, and runs one attempt with its hedge. `None` means that
    /// the call goes on.
    #[inline(always)]
    pub(crate) fn poll_attempt(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Outcome<W>>> {
        let mut this = self.project();
        if this.hedge.is_some() {
            return this.poll_hedged(cx);
        }
        let course = &mut *this.course;
        if course.is_pausing() {
            ready!(course.poll_pause(cx));
        }
        let was_running = this.flight.is_running();
        if let Poll::Ready(landing) = this.flight.as_mut().poll(course, this.work, cx) {
            return Poll::Ready(course.land(this.flight, landing, this.work, false));
        }
        if W::CAN_OVERLAP
            && !was_running
            && let Some(at) = course.hedge_at(this.flight.waited())
            && this.flight.is_running()
            && this.work.can_repeat()
        {
            *this.hedge = Some(Box::new(Hedging::Due(at, Alarm::default())));
            return this.poll_hedge(cx);
        }
        Poll::Pending
    }
}

impl<P, C, W> Parts<'_, P, C, W>
where
    P: Deref<Target: Steps>,
    W: Work,
{
    /// Polls the first attempt, then its hedge. One that fails leaves the call to the other.
    #[inline(never)]
    fn poll_hedged(&mut self, cx: &mut Context<'_>) -> Poll<Option<Outcome<W>>>
    where
        C: Classifier<W::Value, W::Error>,
    {
        let course = &mut *self.course;
        if self.flight.is_running()
            && let Poll::Ready(landing) = self.flight.as_mut().poll(course, self.work, cx)
        {
            let rival = matches!(self.hedge.as_deref(), Some(Hedging::Sent(it)) if it.is_running());
            let outcome = course.land(self.flight.as_mut(), landing, self.work, rival);
            if outcome.is_some() || !rival {
                if let Some(Hedging::Due(_, alarm)) = self.hedge.as_deref_mut() {
                    alarm.release();
                }
                self.abandon();
                return Poll::Ready(outcome);
            }
        }
        self.poll_hedge(cx)
    }

    #[inline(never)]
    fn poll_hedge(&mut self, cx: &mut Context<'_>) -> Poll<Option<Outcome<W>>>
    where
        C: Classifier<W::Value, W::Error>,
    {
        let course = &mut *self.course;
        let Some(hedge) = self.hedge.as_deref_mut() else { return Poll::Pending };
        if let Hedging::Due(at, alarm) = hedge {
            ready!(alarm.poll(Some(*at), &course.caller, cx));
            let send = course.check_now().is_ok() && course.pay_for_hedge();
            *hedge = if send { Hedging::Sent(Box::pin(Flight::default())) } else { Hedging::Over };
        }
        let Hedging::Sent(flight) = hedge else { return Poll::Pending };
        let landing = ready!(flight.as_mut().poll(course, self.work, cx));
        let rival = self.flight.is_running();
        let outcome = course.land(flight.as_mut(), landing, self.work, rival);
        if outcome.is_none() && rival {
            *hedge = Hedging::Over;
            return Poll::Pending;
        }
        self.abandon();
        Poll::Ready(outcome)
    }

    #[inline]
    fn abandon(&mut self) {
        let steps = &*self.course.steps;
        self.flight.as_mut().abandon(steps);
        if let Some(Hedging::Sent(flight)) = self.hedge.take().as_deref_mut() {
            flight.as_mut().abandon(steps);
        }
    }
}

impl<P, C, W> Future for Run<P, C, W>
where
    P: Deref<Target: Steps>,
    C: Classifier<W::Value, W::Error>,
    W: Work,
{
    type Output = Outcome<W>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // As with any future, this is a bug in the caller. Going on would repeat the effect.
        assert!(!self.over, "a call was polled after it had ended");
        loop {
            if let Some(outcome) = ready!(self.as_mut().poll_attempt(cx)) {
                *self.project().over = true;
                return Poll::Ready(outcome);
            }
        }
    }
}
