//! What a layer knows about its requests.

/// How to copy a request for another attempt, and whether it is safe to run twice.
#[diagnostic::on_unimplemented(
    message = "a `{R}` cannot be copied for another attempt",
    note = "make it `Clone`, or put `.copy_with(|request: &{R}| …)` on the layer"
)]
pub trait Requests<R>: Clone {
    /// A copy of `request`, if one can be made.
    fn copy(&self, request: &R) -> Option<R>;

    /// Whether running `request` twice does no more than running it once.
    fn is_idempotent(&self, _request: &R) -> bool {
        false
    }
}

/// Requests that are `Clone`.
#[derive(Clone, Copy, Debug)]
pub struct Cloned;

impl<R: Clone> Requests<R> for Cloned {
    #[inline]
    fn copy(&self, request: &R) -> Option<R> {
        Some(request.clone())
    }
}

/// Requests that are sent only once.
#[derive(Clone, Copy, Debug)]
pub struct Uncopied;

impl<R> Requests<R> for Uncopied {
    fn copy(&self, _: &R) -> Option<R> {
        None
    }
}

/// Requests that a function copies, when it can.
#[derive(Clone, Copy, Debug)]
pub struct CopiedBy<F>(pub F);

impl<R, F: Fn(&R) -> Option<R> + Clone> Requests<R> for CopiedBy<F> {
    fn copy(&self, request: &R) -> Option<R> {
        self.0(request)
    }
}

/// Requests of which a function picks the idempotent ones.
#[derive(Clone, Copy, Debug)]
pub struct IdempotentWhen<Q, F>(pub(super) Q, pub(super) F);

impl<R, Q: Requests<R>, F: Fn(&R) -> bool + Clone> Requests<R> for IdempotentWhen<Q, F> {
    fn copy(&self, request: &R) -> Option<R> {
        self.0.copy(request)
    }

    fn is_idempotent(&self, request: &R) -> bool {
        self.1(request) || self.0.is_idempotent(request)
    }
}
