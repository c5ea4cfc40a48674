//! Waking a task when its deadline ends.
//!
//! Arming and dropping a tokio timer takes the runtime's timer lock twice, and threads queue on
//! it. So a call that ends in time hands its timer, still armed, to the next call on its thread.
//!
//! 1. A spare timer holds no waker and watches no token, so it keeps no task alive.
//! 2. A timer is reused only on the runtime that made it; anywhere else it would panic.

use std::{
    cell::RefCell,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::{
    runtime::{self, Handle},
    time::Instant,
};
use tokio_util::sync::WaitForCancellationFutureOwned as Cancelled;

use super::timer::Timer;
use crate::{Deadline, Stop};

/// About 4 MB a thread, reached only after that many calls were in flight on it at once.
const MOST_SPARES: usize = 16_384;

thread_local! {
    static SPARES: RefCell<Vec<Pin<Box<Wakers>>>> = const { RefCell::new(Vec::new()) };
}

pin_project_lite::pin_project! {
    struct Wakers {
        runtime: Option<runtime::Id>,
        timer: Option<Timer>,
        #[pin]
        first_token: Option<Cancelled>,
        other_tokens: Vec<Pin<Box<Cancelled>>>,
    }
}

/// A timer and a watch on a deadline's tokens. It costs nothing until it is polled.
#[derive(Default)]
pub struct Alarm(Option<Pin<Box<Wakers>>>);

impl Alarm {
    /// Ready once `at` has passed or a token of `deadline` is cancelled. Between polls `at` may
    /// change, but the tokens may not.
    #[inline]
    pub fn poll(
        &mut self,
        at: Option<Instant>,
        deadline: &Deadline,
        cx: &mut Context<'_>,
    ) -> Poll<Stop> {
        if at.is_none() && deadline.tokens().is_empty() {
            return Poll::Pending;
        }
        self.poll_armed(at, deadline, cx)
    }

    fn poll_armed(
        &mut self,
        at: Option<Instant>,
        deadline: &Deadline,
        cx: &mut Context<'_>,
    ) -> Poll<Stop> {
        let polled_before = self.0.is_some();
        let wakers = self.0.get_or_insert_with(|| take_spare(deadline)).as_mut().project();

        let first = wakers.first_token.as_pin_mut();
        let others = wakers.other_tokens.iter_mut().map(Pin::as_mut);
        if first.into_iter().chain(others).any(|token| token.poll(cx).is_ready()) {
            return Poll::Ready(Stop::Cancelled);
        }

        let Some(at) = at else { return Poll::Pending };
        // An enclosing timer for the same instant can fire first. This future must end before
        // that one does, for it alone knows the last error.
        if polled_before && at <= Instant::now() {
            return Poll::Ready(Stop::DeadlineExceeded);
        }
        let timer = wakers.timer.get_or_insert_with(|| Timer::new(at));
        timer.poll(at, cx).map(|()| Stop::DeadlineExceeded)
    }

    /// Stops watching, and leaves the timer for another call.
    #[inline]
    pub fn release(&mut self) {
        if let Some(wakers) = self.0.take() {
            keep_spare(wakers);
        }
    }
}

fn take_spare(deadline: &Deadline) -> Pin<Box<Wakers>> {
    let runtime = Handle::try_current().ok().map(|handle| handle.id());
    let spare = SPARES.try_with(|spares| {
        let mut spares = spares.borrow_mut();
        std::iter::from_fn(|| spares.pop()).find(|spare| spare.runtime == runtime)
    });
    let mut wakers = spare.ok().flatten().unwrap_or_else(|| {
        Box::pin(Wakers { runtime, timer: None, first_token: None, other_tokens: Vec::new() })
    });
    if let [first, others @ ..] = deadline.tokens() {
        let mut wakers = wakers.as_mut().project();
        wakers.first_token.set(Some(first.clone().cancelled_owned()));
        let others = others.iter().map(|token| Box::pin(token.clone().cancelled_owned()));
        wakers.other_tokens.extend(others);
    }
    wakers
}

fn keep_spare(mut spare: Pin<Box<Wakers>>) {
    let mut wakers = spare.as_mut().project();
    if wakers.first_token.is_some() {
        wakers.first_token.set(None);
        wakers.other_tokens.clear();
    }
    if let Some(timer) = wakers.timer {
        timer.release();
    }
    let _ = SPARES.try_with(|spares| {
        let mut spares = spares.borrow_mut();
        if spares.len() < MOST_SPARES {
            spares.push(spare);
        }
    });
}
