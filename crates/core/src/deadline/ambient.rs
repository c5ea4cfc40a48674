//! What a future learns from the futures around it, and what it tells them.
//!
//! The values are set for the length of one poll, which makes them task-local. They are separate
//! cells, rather than one `tokio::task_local`, so that an attempt swaps only the instant.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::pin,
};

use tokio::time::Instant;

use super::{Deadline, Tokens};
use crate::Failure;

thread_local! {
    static AT: Cell<Option<Instant>> = const { Cell::new(None) };
    static TOKENS: RefCell<Tokens> = const { RefCell::new(Tokens::NONE) };
    /// Two counts of calls that ended: give-ups in the low half, and doubts in the high half.
    static ENDINGS: Cell<u64> = const { Cell::new(0) };
}

#[inline]
pub(super) fn current() -> Deadline {
    let tokens = TOKENS.try_with(|tokens| tokens.borrow().clone()).unwrap_or_default();
    Deadline { at: AT.get(), tokens }
}

/// Runs `poll` with `deadline` as the current one.
#[inline]
pub(super) fn under<R>(deadline: &mut Deadline, poll: impl FnOnce() -> R) -> R {
    struct Swapped<'a>(&'a mut Tokens);
    impl Swapped<'_> {
        fn swap(&mut self) {
            let _ = TOKENS.try_with(|tokens| std::mem::swap(self.0, &mut tokens.borrow_mut()));
        }
    }
    impl Drop for Swapped<'_> {
        fn drop(&mut self) {
            self.swap();
        }
    }

    let mut swapped = Swapped(&mut deadline.tokens);
    swapped.swap();
    until(deadline.at, poll)
}

/// Runs `poll` with `at` as the current deadline's instant.
#[inline(always)]
pub fn until<R>(at: Option<Instant>, poll: impl FnOnce() -> R) -> R {
    struct Restore(Option<Instant>);
    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            AT.set(self.0);
        }
    }

    let _restore = Restore(AT.replace(at));
    poll()
}

/// How the calls inside some work ended. Their errors say so too, but a failure may be an `Ok`, or
/// be converted to another type on its way out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Inside {
    /// A policy gave up.
    pub gave_up: bool,
    /// A call failed and may have taken effect.
    pub in_doubt: bool,
}

impl Inside {
    /// Tells the work around this poll.
    pub fn report(self) {
        let step = u64::from(self.gave_up) | u64::from(self.in_doubt) << 32;
        ENDINGS.set(ENDINGS.get().wrapping_add(step));
    }

    /// Runs `poll`, and notes what is reported in it.
    #[inline(always)]
    pub fn watch<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        let before = ENDINGS.get();
        let output = poll();
        let reported = ENDINGS.get().wrapping_sub(before);
        if reported != 0 {
            self.gave_up |= reported as u32 != 0;
            self.in_doubt |= reported >> 32 != 0;
        }
        output
    }

    /// Runs `work`, and keeps what is reported in it from the work outside.
    pub async fn contain<F: Future>(work: F) -> (F::Output, Self) {
        let (mut work, mut inside) = (pin!(work), Self::default());
        let output = poll_fn(|cx| {
            let before = ENDINGS.get();
            let polled = inside.watch(|| work.as_mut().poll(cx));
            ENDINGS.set(before);
            polled
        });
        (output.await, inside)
    }

    /// Adds this to the failure of the work as a whole.
    pub fn add_to(self, failure: &mut Failure) {
        failure.given_up |= self.gave_up;
        failure.may_have_taken_effect |= self.in_doubt;
    }
}
