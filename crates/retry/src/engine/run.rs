//! The attempt loop.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use staunch_core::{
    Classifier, Error,
    gate::{Gate, Now},
    internal::Alarm,
    nested::Sign,
};
use tokio::{task::coop, time::Instant};

use super::{CallState, Work, attempt::RunningAttempt, ending::Outcome};

pin_project_lite::pin_project! {
    /// Attempts, and the waits between them, until the call has its outcome.
    #[must_use = "futures do nothing unless awaited"]
    #[project = Parts]
    pub(crate) struct Run<G: Gate, C, W: Work> {
        #[pin]
        attempt: RunningAttempt<W::Future, G::Pass>,
        hedge: Option<Box<Hedging<W::Future, G::Pass>>>,
        work: W,
        classifier: C,
        call: CallState<G, W::Value, W::Error>,
        stage: Stage<W::Error>,
    }

    impl<G: Gate, C, W: Work> PinnedDrop for Run<G, C, W> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            if this.call.is_left_in_doubt(this.attempt.is_running()) {
                Sign::InDoubt.report();
            }
            this.abandon();
        }
    }
}

enum Stage<E> {
    Attempting,
    Refused(Box<Error<E>>),
    Over,
}

enum Hedging<F, P> {
    Due(Instant, Alarm),
    Sent(Pin<Box<RunningAttempt<F, P>>>),
    Over,
}

/// The call's outcome, or `None` if it goes on.
type Progressed<W> = Option<Outcome<<W as Work>::Value, <W as Work>::Error>>;

impl<G: Gate, C: Classifier<W::Value, W::Error>, W: Work> Run<G, C, W> {
    #[inline]
    pub(crate) fn new(call: CallState<G, W::Value, W::Error>, classifier: C, work: W) -> Self {
        Self {
            attempt: RunningAttempt::default(),
            hedge: None,
            work,
            classifier,
            call,
            stage: Stage::Attempting,
        }
    }

    /// Takes the call back between attempts, for a loop that the caller drives.
    pub(crate) fn take_call(self: Pin<&mut Self>) -> CallState<G, W::Value, W::Error> {
        self.project().call.take()
    }

    /// Waits, if a wait is due, and runs one attempt with its hedge.
    #[inline]
    pub(crate) fn poll_attempt(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Progressed<W>> {
        let (mut this, now) = (self.project(), &mut Now::default());
        if this.hedge.is_some() {
            return this.poll_hedged(cx);
        }
        let was_running = this.attempt.is_running();
        let call = &mut *this.call;
        if !was_running {
            call.begin(now);
            if call.is_waiting()
                && let Err(reason) = ready!(call.poll_wait(this.classifier, cx))
            {
                return Poll::Ready(Some(call.give_up(reason)));
            }
        }
        if let Poll::Ready(result) = this.attempt.as_mut().poll(call, this.work, now, cx) {
            return Poll::Ready(call.on_result(
                this.attempt,
                result,
                (this.work, this.classifier),
                false,
            ));
        }
        if W::CAN_OVERLAP
            && !was_running
            && this.attempt.is_running()
            && let Some(at) = call.hedge_at(now)
            && this.work.can_repeat()
        {
            *this.hedge = Some(Box::new(Hedging::Due(at, Alarm::default())));
            return this.poll_hedge(cx);
        }
        Poll::Pending
    }
}

impl<G: Gate, C: Classifier<W::Value, W::Error>, W: Work> Parts<'_, G, C, W> {
    /// Polls the first attempt, then its hedge. One that fails leaves the call to the other.
    #[inline(never)]
    fn poll_hedged(&mut self, cx: &mut Context<'_>) -> Poll<Progressed<W>> {
        let (call, now) = (&mut *self.call, &mut Now::default());
        if self.attempt.is_running()
            && let Poll::Ready(result) = self.attempt.as_mut().poll(call, self.work, now, cx)
        {
            let hedge_running =
                matches!(self.hedge.as_deref(), Some(Hedging::Sent(it)) if it.is_running());
            let parts = (&*self.work, &*self.classifier);
            let outcome = call.on_result(self.attempt.as_mut(), result, parts, hedge_running);
            if outcome.is_some() || !hedge_running {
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
    fn poll_hedge(&mut self, cx: &mut Context<'_>) -> Poll<Progressed<W>> {
        let (call, now) = (&mut *self.call, &mut Now::default());
        let Some(hedge) = self.hedge.as_deref_mut() else { return Poll::Pending };
        if let Hedging::Due(at, alarm) = hedge {
            ready!(alarm.poll(Some(*at), &call.caller, cx));
            let send = call.check(now).is_ok() && call.pay_for_hedge();
            *hedge = if send {
                Hedging::Sent(Box::pin(RunningAttempt::default()))
            } else {
                Hedging::Over
            };
        }
        let Hedging::Sent(attempt) = hedge else { return Poll::Pending };
        let result = ready!(attempt.as_mut().poll(call, self.work, now, cx));
        let first_running = self.attempt.is_running();
        let parts = (&*self.work, &*self.classifier);
        let outcome = call.on_result(attempt.as_mut(), result, parts, first_running);
        if outcome.is_none() && first_running {
            *hedge = Hedging::Over;
            return Poll::Pending;
        }
        self.abandon();
        Poll::Ready(outcome)
    }
}

impl<G: Gate, C, W: Work> Parts<'_, G, C, W> {
    #[inline]
    fn abandon(&mut self) {
        let gates = &self.call.settings.gates;
        self.attempt.as_mut().abandon(gates);
        if let Some(Hedging::Sent(attempt)) = self.hedge.take().as_deref_mut() {
            attempt.as_mut().abandon(gates);
        }
    }
}

impl<G: Gate, C: Classifier<W::Value, W::Error>, W: Work> Future for Run<G, C, W> {
    type Output = Result<W::Value, Error<W::Error>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        while let Stage::Attempting = self.stage {
            let Some(outcome) = ready!(self.as_mut().poll_attempt(cx)) else { continue };
            let this = self.as_mut().project();
            match outcome {
                Err(refusal) if this.call.attempts() == 0 => *this.stage = Stage::Refused(refusal),
                outcome => {
                    *this.stage = Stage::Over;
                    return Poll::Ready(outcome.map_err(|boxed| *boxed));
                }
            }
        }
        self.project().stage.poll_refusal(cx).map(Err)
    }
}

impl<E> Stage<E> {
    /// A refusal takes no time, so a loop of refused calls must be made to let other tasks run.
    #[cold]
    fn poll_refusal(&mut self, cx: &mut Context<'_>) -> Poll<Error<E>> {
        ready!(coop::poll_proceed(cx)).made_progress();
        match std::mem::replace(self, Self::Over) {
            Self::Refused(refusal) => Poll::Ready(*refusal),
            // As with any future, this is a bug in the caller. Going on would repeat the effect.
            _ => panic!("a call was polled after it had ended"),
        }
    }
}
