//! The wait before an attempt: its own delay, and then its turn from the budget.

use std::{
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use staunch_core::{
    Classifier, Classify, Stop,
    events::{Cause, What},
    internal::{Alarm, saturating_later},
};
use tokio::{task::coop, time::Instant};

use super::{CallState, decide::time_left, state::History};
use crate::budget::{Arrival, Request, Turn};

pub(super) struct Wait {
    until: Until,
    alarm: Alarm,
}

enum Until {
    Time(Instant),
    Turn {
        since: Instant,
        /// Once the turn is overdue, when the call's next attempt would have been.
        next_attempt: Option<Instant>,
    },
    /// A held call's turn, which comes no sooner than this.
    Released(Instant),
    /// The call cannot wait as long as the server asks, and gives up at this time.
    GivingUp(Instant, Stop),
}

enum Step {
    Go,
    AskAgainAt(Instant),
    GiveUp(Stop),
}

impl Wait {
    fn new(until: Until) -> Self {
        Self { until, alarm: Alarm::default() }
    }
}

impl<G, T, E> CallState<G, T, E> {
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.history.as_ref().is_some_and(|history| history.wait.is_some())
    }

    /// Does as the budget says with a call that has made no attempt.
    #[cold]
    pub(super) fn heed(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::Goes => {}
            Arrival::GoesInSample(sample) => {
                let mut history = self.take_history();
                history.spender.join_sample(sample);
                self.history = Some(history);
            }
            Arrival::GoesAsProbe => self.met_pause = true,
            Arrival::HeldUntil(until) => self.hold(until),
        }
    }

    /// The call joins a limit's queue, where a sample of the server's answers cannot wait for it.
    pub(super) fn queue_up(&mut self) {
        if let Some(history) = self.history.as_mut().filter(|_| self.attempts == 0) {
            history.spender.leave_sample();
        }
    }

    /// The call leaves a limit's queue. Returns true if a pause has begun meanwhile, and holds it.
    #[cold]
    pub(super) fn is_held_after_queue(&mut self) -> bool {
        if self.attempts == 0 && !self.met_pause && self.settings.budgets_retries() {
            self.heed(self.settings.account.arrive_again());
        }
        self.is_waiting()
    }

    /// Holds a new call back, because the server has told every call to wait.
    fn hold(&mut self, until: Instant) {
        let (mut history, now, end) = (self.take_history(), Instant::now(), self.end());
        self.met_pause = true;
        let delay = until - now;
        let longest = self.settings.retry.as_ref().map(|retry| retry.max_retry_after);
        let until = if Some(delay) > longest || delay >= time_left(end, now) {
            Until::GivingUp(now, Stop::paused(delay))
        } else {
            let request = Request { delay, end, hinted: true, held: true, persistent: false };
            history.spender.request(request, now);
            Until::Released(until)
        };
        history.wait = Some(Wait::new(until));
        self.history = Some(history);
    }

    /// Gives up at `at`, or when half the call's time is gone.
    pub(super) fn give_up_later(
        &mut self,
        mut history: Box<History<T, E>>,
        (at, reason): (Instant, Stop),
        now: Instant,
    ) {
        let delay = (at - now).min(time_left(self.end(), now) / 2);
        history.wait = Some(Wait::new(Until::GivingUp(now + delay, reason)));
        self.history = Some(history);
    }

    /// Begins the wait for a retry.
    pub(super) fn schedule(
        &mut self,
        mut history: Box<History<T, E>>,
        (delay, budgeted): (Duration, bool),
        classifier: &impl Classifier<T, E>,
        now: Instant,
    ) {
        let has_turn = !budgeted || {
            let hinted = history.progress.hinted_class(now).is_some();
            let retry = self.settings.retry.as_ref().zip(history.failure);
            let persistent =
                retry.is_some_and(|(retry, failure)| retry.is_persistent(failure.class));
            let request = Request { delay, end: self.end(), hinted, held: false, persistent };
            history.spender.request(request, now)
        };
        let until = match has_turn {
            true => Until::Time(saturating_later(now, delay)),
            false => Until::Turn { since: now, next_attempt: None },
        };
        (history.delay, history.wait) = (Some(delay), Some(Wait::new(until)));
        self.history = Some(history);
        // A retry that may never go is reported only when it does.
        if has_turn {
            self.report_retry(classifier);
        }
    }

    /// Waits until the next attempt may start, or the call must end.
    #[inline(never)]
    pub(crate) fn poll_wait(
        &mut self,
        classifier: &impl Classifier<T, E>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Stop>> {
        // Instant failures with no delay between them must still let other tasks run.
        let coop = ready!(coop::poll_proceed(cx));
        loop {
            let at = match self.step(classifier, cx.waker(), Instant::now()) {
                Step::AskAgainAt(at) => at,
                Step::Go => break,
                Step::GiveUp(reason) => {
                    coop.made_progress();
                    return Poll::Ready(Err(reason));
                }
            };
            let Some(wait) = self.history.as_mut().and_then(|it| it.wait.as_mut()) else { break };
            ready!(wait.alarm.poll(Some(at), &self.caller, cx));
        }
        coop.made_progress();
        Poll::Ready(Ok(()))
    }

    /// As [`poll_wait`](Self::poll_wait), by sleeping on this thread.
    pub(crate) fn wait_blocking(&mut self, classifier: &impl Classifier<T, E>) -> Result<(), Stop> {
        /// How soon a cancellation or a turn is noticed.
        const NAP: Duration = Duration::from_millis(20);
        // tokio's clock may be paused, and would then never reach the end of the wait.
        let (began, real) = (Instant::now(), std::time::Instant::now());
        loop {
            let now = began + real.elapsed();
            match self.step(classifier, Waker::noop(), now) {
                Step::Go => return Ok(()),
                Step::AskAgainAt(at) => std::thread::sleep(NAP.min(at - now)),
                Step::GiveUp(reason) => return Err(reason),
            }
        }
    }

    fn step(&mut self, classifier: &impl Classifier<T, E>, waker: &Waker, now: Instant) -> Step {
        let step = match self.caller.is_cancelled() {
            true if self.is_waiting() => Step::GiveUp(Stop::Cancelled),
            _ => self.next_step(waker, now),
        };
        if let Step::Go = step
            && let Some(history) = &mut self.history
            && let Some(Wait { until: Until::Turn { since, .. }, .. }) = history.wait.take()
        {
            history.delay = Some(now - since);
            self.report_retry(classifier);
        }
        step
    }

    fn next_step(&mut self, waker: &Waker, now: Instant) -> Step {
        let time_left = time_left(self.end(), now);
        let Some(history) = self.history.as_deref_mut() else { return Step::Go };
        let Some(wait) = &mut history.wait else { return Step::Go };
        let (next_attempt, next_look) = match &mut wait.until {
            Until::Time(due) => return if now < *due { Step::AskAgainAt(*due) } else { Step::Go },
            Until::GivingUp(at, _) if now < *at => return Step::AskAgainAt(*at),
            Until::GivingUp(_, reason) => return Step::GiveUp(*reason),
            until => match (history.spender.turn(waker, now), until) {
                (Turn::Go, _) => return Step::Go,
                (Turn::Wait(at), _) => return Step::AskAgainAt(at),
                (Turn::Overdue(next_look), Until::Turn { next_attempt, .. }) => {
                    (next_attempt, next_look)
                }
                (Turn::Overdue(_), Until::Released(until)) => {
                    return Step::GiveUp(Stop::paused((*until - now).max(Duration::from_secs(1))));
                }
                (Turn::Overdue(_), _) => return Step::Go,
            },
        };
        let at = next_attempt.filter(|at| now < *at).or_else(|| {
            let (retry, class) = (self.settings.retry.as_ref()?, history.failure?.class);
            let delay = history.progress.skip_attempt(retry, self.attempts, class, time_left)?;
            // With no delay and no limit on attempts, this would otherwise never yield.
            Some(saturating_later(now, delay.max(Duration::from_millis(1))))
        });
        *next_attempt = at;
        match at {
            Some(at) => Step::AskAgainAt(next_look.map_or(at, |look| look.min(at))),
            None => Step::GiveUp(history.stop.unwrap_or(Stop::BudgetExhausted)),
        }
    }

    fn report_retry(&mut self, classifier: &impl Classifier<T, E>) {
        let call = self.id();
        let Some(history) = &self.history else { return };
        let (Some(failure), Some(delay)) = (history.failure, history.delay) else { return };
        let (kind, text) = match (history.stop, &history.last) {
            (None, Some(last)) => (classifier.kind(last), classifier.text(last)),
            (stop, _) => (stop.and_then(|stop| stop.kind()), None),
        };
        let cause = Cause { class: failure.class, kind, text };
        self.settings.events.emit(What::Retry { call, attempt: self.attempts, delay, cause });
    }
}
