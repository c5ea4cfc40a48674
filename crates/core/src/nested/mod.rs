//! How a call tells the work around it what became of it.
//!
//! Its error says much of that too. But a failure may be an `Ok`, or be converted to another type on
//! its way out, so the call also counts a [`Sign`] in a thread-local. The work around it compares
//! the counts before and after each poll.

mod side_work;
mod transaction;

use std::{
    any::Any,
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::pin,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
pub use side_work::SideWork;
pub use transaction::{
    EndHook, Ending, Load, LoadReport, OpenTransaction, View, holds_a_transaction, when_writers_end,
};

use crate::{Error, Failure, Stop};

/// Something that a call tells the work around it.
#[derive(Clone, Copy, Debug)]
pub enum Sign {
    /// A policy gave up.
    GaveUp,
    /// A call failed and may have taken effect.
    InDoubt,
    /// The policy that gave up had made attempts, and was not only refusing.
    SpentAttempts,
    /// A call succeeded, or ended in any other way that leaves an effect possible.
    Acted,
    /// A call that was not marked idempotent succeeded. It counts as `Acted` too.
    Succeeded,
    /// Work was started that goes on without its caller. See [`DetachedWork`].
    Detached,
    /// An HTTP client that reports its redirects sent a request, or followed a redirect.
    HopBegan,
    /// That request was answered, or failed.
    HopEnded,
}

type Counts = [u32; 8];

thread_local! {
    static COUNTS: Cell<Counts> = const { Cell::new([0; 8]) };
    static FAILED_RESPONSE: Cell<Option<(Stop, Failure)>> = const { Cell::new(None) };
    static LAST_DETACHED: RefCell<Weak<DetachedWork>> = const { RefCell::new(Weak::new()) };
}

#[inline]
fn each(counts: &Cell<[u32]>) -> &[Cell<u32>] {
    counts.as_slice_of_cells()
}

impl Sign {
    /// Tells the work around this poll.
    #[inline]
    pub fn report(self) {
        COUNTS.with(|counts| {
            let count = &each(counts)[self as usize];
            count.set(count.get().wrapping_add(1));
        });
    }
}

/// What the calls inside some work have told it. It does not cross `tokio::spawn`.
#[derive(Clone, Copy, Debug, Default)]
pub struct NestedCalls {
    /// A policy gave up.
    pub gave_up: bool,
    /// A call failed and may have taken effect.
    pub in_doubt: bool,
    /// Any call may have taken effect, whether it failed or not.
    pub acted: bool,
    /// A call that was not marked idempotent succeeded.
    pub succeeded: bool,
    spent_attempts: bool,
    detached: bool,
    hops: u8,
    /// Whether the latest poll ended a hop.
    hop_just_ended: bool,
}

impl NestedCalls {
    /// Tells the work around this poll how a call failed.
    pub fn report_failure(gave_up: bool, in_doubt: bool) {
        for (sign, holds) in
            [(Sign::GaveUp, gave_up), (Sign::InDoubt, in_doubt), (Sign::Acted, in_doubt)]
        {
            if holds {
                sign.report();
            }
        }
    }

    /// Passes on the failures that were [contained](Self::contain).
    pub fn report(self) {
        Self::report_failure(self.gave_up, self.in_doubt);
    }

    /// Runs `poll`, and notes what is reported in it.
    #[inline]
    pub fn watch<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        let before = COUNTS.get();
        let output = poll();
        self.hop_just_ended = false;
        if COUNTS.get() != before {
            self.note_since(before);
        }
        output
    }

    #[cold]
    fn note_since(&mut self, before: Counts) {
        let now = COUNTS.get();
        let count = |sign: Sign| now[sign as usize].wrapping_sub(before[sign as usize]);
        self.gave_up |= count(Sign::GaveUp) > 0;
        self.in_doubt |= count(Sign::InDoubt) > 0;
        self.succeeded |= count(Sign::Succeeded) > 0;
        self.acted |= count(Sign::Acted) > 0 || self.succeeded;
        self.spent_attempts |= count(Sign::SpentAttempts) > 0;
        self.detached |= count(Sign::Detached) > 0;
        self.hops = self.hops.saturating_add(count(Sign::HopBegan).min(2) as u8);
        self.hop_just_ended = count(Sign::HopEnded) > 0;
    }

    /// As [`watch`](Self::watch), and keeps give-ups and doubts from the work outside.
    #[inline]
    pub fn contain_poll<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        let [gave_up, in_doubt, ..] = COUNTS.get();
        let output = self.watch(poll);
        COUNTS.with(|counts| {
            let counts = each(counts);
            counts[Sign::GaveUp as usize].set(gave_up);
            counts[Sign::InDoubt as usize].set(in_doubt);
        });
        output
    }

    /// Runs `work`, and keeps the give-ups and doubts in it from the work outside.
    pub async fn contain<F: Future>(work: F) -> (F::Output, Self) {
        let (mut work, mut nested) = (pin!(work), Self::default());
        let output = poll_fn(|cx| nested.contain_poll(|| work.as_mut().poll(cx))).await;
        (output, nested)
    }

    /// Runs `work`, and notes what is reported in it.
    pub async fn observe<F: Future>(work: F) -> (F::Output, Self) {
        let (mut work, mut nested) = (pin!(work), Self::default());
        let output = poll_fn(|cx| nested.watch(|| work.as_mut().poll(cx))).await;
        (output, nested)
    }

    /// Whether a policy gave up after attempts, which a retry of the whole work would multiply.
    pub fn gave_up_on_a_service(self) -> bool {
        self.gave_up && self.spent_attempts
    }

    /// Adds this to the failure of the work as a whole.
    pub fn add_to(self, failure: &mut Failure) {
        let went_straight = self.hops == 1 && self.hop_just_ended;
        let is_cleared = failure.doubts_only_a_redirect && went_straight;
        let went_through = self.hops > 0 && !is_cleared;
        let by_another = self.in_doubt || (failure.is_of_one_step && went_through);
        *failure = failure.in_doubt((failure.may_have_taken_effect && !is_cleared) || by_another);
        failure.is_of_one_step = false;
        failure.given_up |= self.gave_up;
    }

    /// As [`add_to`](Self::add_to), for work that may be run again. An `Err` after a call that
    /// succeeded comes from a later step. A failure inside an `Ok` may be that call's own answer.
    pub fn add_to_attempt(self, failure: &mut Failure, is_err: bool) {
        self.add_to(failure);
        if is_err && self.succeeded {
            *failure = failure.in_doubt(true);
        }
    }

    /// The work that the poll just watched has left running. Call it straight after that poll.
    #[inline]
    pub fn take_detached(&mut self) -> Option<Arc<DetachedWork>> {
        std::mem::take(&mut self.detached).then(|| LAST_DETACHED.with_borrow(Weak::upgrade))?
    }
}

/// Work that goes on when its caller has left. The limits around that caller go on counting it.
#[derive(Default)]
pub struct DetachedWork(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl DetachedWork {
    /// Tells the work around this poll. Drop the result when the detached work ends.
    pub fn begin() -> Arc<Self> {
        let work = Arc::<Self>::default();
        LAST_DETACHED.set(Arc::downgrade(&work));
        Sign::Detached.report();
        work
    }

    /// Keeps `held` until the work ends.
    pub fn keep(&self, held: Arc<dyn Any + Send + Sync>) {
        self.0.lock().push(held);
    }
}

/// How a fallback learns that an `Ok` is the failure that attempts ended on, such as a 500.
pub struct FailedResponse;

impl FailedResponse {
    /// The `Ok` that is about to be returned is this failure.
    pub fn report(reason: Stop, failure: Failure) {
        FAILED_RESPONSE.set(Some((reason, failure)));
    }

    /// The `Ok` that is about to be returned is a success, whatever happened inside it.
    #[inline]
    pub fn clear() {
        FAILED_RESPONSE.set(None);
    }

    /// What the `Ok` that was just returned stands for, if it has not been cleared since.
    #[inline]
    pub fn take<E>() -> Option<Error<E>> {
        FAILED_RESPONSE.take().map(|(reason, failure)| Error::stopped(reason, None, failure))
    }
}
