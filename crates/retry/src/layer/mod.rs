//! The attempt loop as tower middleware.
//!
//! These services are always ready. Each request waits for its own clone of the inner service,
//! within its own deadline, and every attempt follows a `poll_ready` on that clone.

mod requests;
mod service;

use std::{marker::PhantomData, time::Duration};

pub use requests::{Cloned, CopiedBy, IdempotentWhen, Requests, Uncopied};
pub use service::{AttemptFuture, AttemptService, Errors, Lifting, Stacked};
#[doc(hidden)]
pub use service::{Sent, send};
use staunch_core::{ByClass, ByError, Class, WithText, events::Emitter, stripe::Lender};
use tower_layer::Layer;

use crate::{
    Retrier,
    engine::{Plan, Steps},
};

/// Retry in a stack of layers. Like each of them, it takes and gives [`Error<E>`](crate::Error),
/// so the stack needs a [`LiftLayer`](crate::LiftLayer) at its bottom.
pub type RetryLayer<C = ByClass, Q = Cloned> = AttemptLayer<Retrier, Stacked, C, Q>;

/// The layer behind [`RetryLayer`] and `PolicyLayer`.
///
/// `P` is the policy, `M` says whether errors arrive lifted, `C` is the classifier, and `Q` knows
/// about requests. Its methods choose them all.
#[derive(Clone, Debug)]
#[must_use]
pub struct AttemptLayer<P: Steps, M, C = ByClass, Q = Cloned> {
    steps: Lender<P>,
    errors: PhantomData<M>,
    classifier: C,
    requests: Q,
    idempotent: bool,
}

impl<P: Steps, M> AttemptLayer<P, M> {
    /// Every service that this layer makes shares the state of `policy`.
    pub fn new(policy: P) -> Self {
        let steps = Lender::new(policy);
        Self {
            steps,
            errors: PhantomData,
            classifier: ByClass,
            requests: Cloned,
            idempotent: false,
        }
    }
}

impl<P: Steps, M, C, Q> AttemptLayer<P, M, C, Q> {
    /// Says that every request is safe to run twice. Failures that may have taken effect are then
    /// retried too, and requests can be hedged.
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }

    /// Says which requests are safe to run twice.
    pub fn idempotent_when<R, F: Fn(&R) -> bool>(
        self,
        is_idempotent: F,
    ) -> AttemptLayer<P, M, C, IdempotentWhen<Q, F>> {
        self.map(|classifier, requests| (classifier, IdempotentWhen(requests, is_idempotent)))
    }

    /// Classes whole results, so that an `Ok` can be a failure. If the attempts end on such an
    /// `Ok`, the caller gets it.
    pub fn classify<D>(self, classifier: D) -> AttemptLayer<P, M, D, Q> {
        self.map(|_, requests| (classifier, requests))
    }

    /// Puts each error's own text in its retry's event. Call this after choosing the classifier.
    pub fn log_error_text(self) -> AttemptLayer<P, M, WithText<C>, Q> {
        self.map(|classifier, requests| (WithText(classifier), requests))
    }

    fn map<N, D, R>(self, change: impl FnOnce(C, Q) -> (D, R)) -> AttemptLayer<P, N, D, R> {
        let Self { steps, idempotent, .. } = self;
        let (classifier, requests) = change(self.classifier, self.requests);
        AttemptLayer { steps, errors: PhantomData, classifier, requests, idempotent }
    }
}

impl<P: Steps, M, C> AttemptLayer<P, M, C, Cloned> {
    /// For requests that are not `Clone`. One for which `copy` gives `None` is sent once.
    pub fn copy_with<R, F: Fn(&R) -> Option<R>>(
        self,
        copy: F,
    ) -> AttemptLayer<P, M, C, CopiedBy<F>> {
        self.map(|classifier, _| (classifier, CopiedBy(copy)))
    }
}

impl<P: Steps, C, Q> AttemptLayer<P, Lifting, C, Q> {
    /// Classes the service's errors with a function.
    pub fn classify_err<E, F: Fn(&E) -> Class>(
        self,
        classify: F,
    ) -> AttemptLayer<P, Lifting, ByError<F>, Q> {
        self.classify(ByError(classify))
    }

    /// For use above other staunch layers: takes their [`Error<E>`](crate::Error) and gives the
    /// same, so that errors do not nest.
    pub fn stacked(self) -> AttemptLayer<P, Stacked, C, Q> {
        self.map(|classifier, requests| (classifier, requests))
    }
}

impl<S, P: Steps, M, C, Q> Layer<S> for AttemptLayer<P, M, C, Q>
where
    Self: Clone,
{
    type Service = AttemptService<S, P, M, C, Q>;

    fn layer(&self, inner: S) -> Self::Service {
        AttemptService { inner, layer: self.clone() }
    }
}

/// A time limit in a stack of layers. It takes and gives [`Error<E>`](crate::Error), obeys the
/// current deadline, and is the current deadline for what is below it.
///
/// Above a [`RetryLayer`] it limits the whole call, and below one it limits each attempt.
#[derive(Clone, Debug)]
pub struct TimeoutLayer(RetryLayer<ByClass, Uncopied>);

impl TimeoutLayer {
    /// Gives each request this long, from `call`.
    pub fn new(timeout: Duration) -> Self {
        let plan = Plan { timeout: Some(timeout), ..Plan::default() };
        let layer = RetryLayer::new(Retrier::new(Emitter::new("timeout"), plan));
        Self(layer.map(|classifier, _| (classifier, Uncopied)))
    }
}

impl<S> Layer<S> for TimeoutLayer {
    type Service = AttemptService<S, Retrier, Stacked, ByClass, Uncopied>;

    fn layer(&self, inner: S) -> Self::Service {
        self.0.layer(inner)
    }
}
