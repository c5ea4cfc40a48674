//! A timer that stays armed from one call to the next.
//!
//! tokio's timer wakes a relay, and the relay wakes whichever task is using the timer. So changing
//! tasks, or letting go of one, does not touch tokio at all.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use parking_lot::Mutex;
use tokio::{
    task::coop::unconstrained,
    time::{Instant, Sleep, sleep_until},
};

pub(super) struct Timer {
    sleep: Pin<Box<Sleep>>,
    relay: Arc<Relay>,
    /// The time at which tokio will wake the relay, if it is going to.
    armed_for: Option<Instant>,
}

#[derive(Default)]
struct Relay(Mutex<Signal>);

#[derive(Default)]
struct Signal {
    task: Option<Waker>,
    fired: bool,
}

impl Timer {
    pub(super) fn new(at: Instant) -> Self {
        Self { sleep: Box::pin(sleep_until(at)), relay: Arc::default(), armed_for: None }
    }

    /// Ready once `at` has passed.
    #[inline]
    pub(super) fn poll(&mut self, at: Instant, cx: &mut Context<'_>) -> Poll<()> {
        let fired = self.relay.pass_to(Some(cx.waker().clone()));
        // A timer that is set too early is moved only if it fires, which few calls live to see.
        if !fired && self.armed_for.is_some_and(|armed| armed <= at) {
            return Poll::Pending;
        }
        self.arm(at)
    }

    /// Lets go of the task, and stays armed.
    #[inline]
    pub(super) fn release(&mut self) {
        if self.relay.pass_to(None) {
            self.armed_for = None;
        }
    }

    #[cold]
    fn arm(&mut self, at: Instant) -> Poll<()> {
        if self.sleep.deadline() != at {
            self.sleep.as_mut().reset(at);
        }
        let relay = Waker::from(self.relay.clone());
        // Work that always uses up the task's cooperative budget must still time out.
        let polled = pin!(unconstrained(&mut self.sleep)).poll(&mut Context::from_waker(&relay));
        self.armed_for = polled.is_pending().then_some(at);
        polled
    }
}

impl Relay {
    /// Changes the task to be woken. Returns whether the timer has fired since the last change.
    #[inline]
    fn pass_to(&self, task: Option<Waker>) -> bool {
        // Dropping a waker can drop its task, so that happens outside the lock.
        let before = std::mem::replace(&mut *self.0.lock(), Signal { task, fired: false });
        before.fired
    }
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        let before = std::mem::replace(&mut *self.0.lock(), Signal { task: None, fired: true });
        if let Some(task) = before.task {
            task.wake();
        }
    }
}
