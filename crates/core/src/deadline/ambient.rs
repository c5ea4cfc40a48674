//! The current deadline.
//!
//! The values are set for the length of one poll, which makes them task-local. They are separate
//! cells, rather than one `tokio::task_local`, so that an attempt swaps only the instant.

use std::cell::{Cell, RefCell};

use tokio::time::Instant;

use super::{Deadline, Tokens};

thread_local! {
    static AT: Cell<Option<Instant>> = const { Cell::new(None) };
    static TOKENS: RefCell<Tokens> = const { RefCell::new(Tokens::NONE) };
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
    with_deadline_at(deadline.at, poll)
}

/// Runs `poll` with `at` as the current deadline's instant.
#[inline]
pub fn with_deadline_at<R>(at: Option<Instant>, poll: impl FnOnce() -> R) -> R {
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
