//! How a call tells the work around it that it gave up, or may have taken effect.
//!
//! Its error says so too. But a failure may be an `Ok`, or be converted to another type on its way
//! out, so the call also counts its ending in a thread-local. The work around it compares that
//! count before and after each poll.

use std::{cell::Cell, future::poll_fn, pin::pin};

use crate::Failure;

thread_local! {
    /// Two counts of calls that ended: give-ups in the low half, and doubts in the high half.
    static ENDINGS: Cell<u64> = const { Cell::new(0) };
}

/// How the calls inside some work ended. It does not cross `tokio::spawn`.
#[derive(Clone, Copy, Debug, Default)]
pub struct NestedCalls {
    /// A policy gave up.
    pub gave_up: bool,
    /// A call failed and may have taken effect.
    pub in_doubt: bool,
}

impl NestedCalls {
    /// Tells the work around this poll.
    pub fn report(self) {
        let step = u64::from(self.gave_up) | u64::from(self.in_doubt) << 32;
        ENDINGS.set(ENDINGS.get().wrapping_add(step));
    }

    /// Runs `poll`, and notes what is reported in it.
    #[inline]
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

    /// As [`watch`](Self::watch), and keeps what is reported from the work outside.
    #[inline]
    pub fn contain_poll<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        let before = ENDINGS.get();
        let output = self.watch(poll);
        ENDINGS.set(before);
        output
    }

    /// Runs `work`, and keeps what is reported in it from the work outside.
    pub async fn contain<F: Future>(work: F) -> (F::Output, Self) {
        let (mut work, mut nested) = (pin!(work), Self::default());
        let output = poll_fn(|cx| nested.contain_poll(|| work.as_mut().poll(cx))).await;
        (output, nested)
    }

    /// Adds this to the failure of the work as a whole.
    pub fn add_to(self, failure: &mut Failure) {
        failure.given_up |= self.gave_up;
        failure.may_have_taken_effect |= self.in_doubt;
    }
}
