//! What the attempt loop repeats.

use std::task::{Context, Poll};

use crate::Attempt;

/// Something that can be attempted: a closure, or a service with a request.
pub(crate) trait Work {
    type Value;
    type Error;
    type Future: Future<Output = Result<Self::Value, Self::Error>>;

    /// Whether two attempts can run at once.
    const CAN_OVERLAP: bool = true;

    #[inline]
    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    /// Starts an attempt. `may_repeat` says whether another could follow it.
    fn start(&mut self, may_repeat: bool, attempt: impl FnOnce() -> Attempt) -> Self::Future;

    /// Whether `start` may be called again.
    fn can_repeat(&self) -> bool {
        true
    }

    /// The error to keep, of an earlier attempt's and a later one's.
    fn latest(&self, _earlier: Self::Error, later: Self::Error) -> Self::Error {
        later
    }
}

pub(crate) struct Closure<F>(pub(crate) F);

impl<T, E, F: FnMut() -> Fut, Fut: Future<Output = Result<T, E>>> Work for Closure<F> {
    type Value = T;
    type Error = E;
    type Future = Fut;

    #[inline]
    fn start(&mut self, _: bool, _: impl FnOnce() -> Attempt) -> Fut {
        self.0()
    }
}

pub(crate) struct ClosureWith<F>(pub(crate) F);

impl<T, E, F: FnMut(Attempt) -> Fut, Fut: Future<Output = Result<T, E>>> Work for ClosureWith<F> {
    type Value = T;
    type Error = E;
    type Future = Fut;

    #[inline]
    fn start(&mut self, _: bool, attempt: impl FnOnce() -> Attempt) -> Fut {
        self.0(attempt())
    }
}

/// One attempt of a loop that the caller drives.
pub(crate) struct Once<F>(pub(crate) Option<F>);

impl<T, E, F: Future<Output = Result<T, E>>> Work for Once<F> {
    type Value = T;
    type Error = E;
    type Future = F;

    const CAN_OVERLAP: bool = false;

    fn start(&mut self, _: bool, _: impl FnOnce() -> Attempt) -> F {
        self.0.take().expect("`poll_attempt` starts one attempt, and no hedge")
    }
}
