//! Futures that run under a deadline.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use super::{Deadline, ambient};
use crate::{Stop, internal::Alarm};

pin_project_lite::pin_project! {
    /// The future of [`Deadline::scope`] and [`Deadline::detach`].
    ///
    /// # Cancel safety
    /// As cancel safe as the future inside.
    #[must_use = "futures do nothing unless awaited"]
    pub struct Scope<F> {
        #[pin]
        future: F,
        deadline: Deadline,
        // The enclosing deadline is known only at the first poll.
        inherits: bool,
    }
}

impl<F> Scope<F> {
    pub(super) fn inside_current(deadline: Deadline, future: F) -> Self {
        Self { future, deadline, inherits: true }
    }

    pub(super) fn alone(deadline: Deadline, future: F) -> Self {
        Self { future, deadline, inherits: false }
    }

    fn resolve(self: Pin<&mut Self>) -> (&mut Deadline, Pin<&mut F>) {
        let this = self.project();
        if std::mem::take(this.inherits) {
            *this.deadline = this.deadline.and(&Deadline::current());
        }
        (this.deadline, this.future)
    }
}

impl<F: Future> Future for Scope<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let (deadline, future) = self.resolve();
        ambient::under(deadline, || future.poll(cx))
    }
}

pin_project_lite::pin_project! {
    /// The future of [`Deadline::run`].
    ///
    /// # Cancel safety
    /// The future inside is dropped at whichever await it has reached when the deadline ends.
    #[must_use = "futures do nothing unless awaited"]
    pub struct Run<F> {
        #[pin]
        scope: Scope<F>,
        alarm: Alarm,
        started: bool,
    }
}

impl<F> Run<F> {
    pub(super) fn new(scope: Scope<F>) -> Self {
        Self { scope, alarm: Alarm::default(), started: false }
    }
}

impl<F: Future> Future for Run<F> {
    type Output = Result<F::Output, Stop>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (deadline, future) = this.scope.resolve();
        if !std::mem::replace(this.started, true) {
            deadline.check()?;
        }
        // The work goes first, so that a result which is ready is never thrown away.
        let outcome = match ambient::under(deadline, || future.poll(cx)) {
            Poll::Ready(output) => Ok(output),
            Poll::Pending => Err(std::task::ready!(this.alarm.poll(deadline.at, deadline, cx))),
        };
        this.alarm.release();
        Poll::Ready(outcome)
    }
}
