//! What a future learns from the futures around it, and what it tells them.
//!
//! The values are set for the length of one poll, which makes them task-local. They are separate
//! cells, rather than one `tokio::task_local`, so that an attempt swaps only the instant.

use std::cell::{Cell, RefCell};

use tokio::time::Instant;

use super::{Deadline, Tokens};

thread_local! {
    static AT: Cell<Option<Instant>> = const { Cell::new(None) };
    static TOKENS: RefCell<Tokens> = const { RefCell::new(Tokens::NONE) };
    static GIVE_UPS: Cell<u32> = const { Cell::new(0) };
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

/// Tells the attempts around this poll that a policy gave up. The error says so too, but the
/// failure may be an `Ok`, or be converted to another type on its way out.
pub fn note_give_up() {
    GIVE_UPS.set(GIVE_UPS.get().wrapping_add(1));
}

/// Runs `poll`, and sets `gave_up` if a policy inside it gave up.
#[inline(always)]
pub fn watch_give_ups<R>(gave_up: &mut bool, poll: impl FnOnce() -> R) -> R {
    let before = GIVE_UPS.get();
    let output = poll();
    *gave_up |= GIVE_UPS.get() != before;
    output
}

/// Runs `poll`, whose give-ups the caller deals with, so that outer attempts do not hear of them.
pub fn hide_give_ups<R>(poll: impl FnOnce() -> R) -> R {
    let before = GIVE_UPS.get();
    let output = poll();
    GIVE_UPS.set(before);
    output
}
