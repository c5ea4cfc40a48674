//! The attempt loop as tower middleware.
//!
//! These services are always ready. Each request waits for its own clone of the inner service,
//! within its own deadline, and every attempt follows a `poll_ready` on that clone.

mod future;
mod requests;

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

pub use future::{RetryFuture, SendFuture};
pub use requests::{Cloned, CopiedBy, IdempotentWhen, Requests, Uncopied};
use staunch_core::{ByClass, Classifier, Error, WithText, events::Emitter};
use tower_layer::Layer;
use tower_service::Service;

use crate::{Call, Engine, Gates, Plan, Retrier};

/// Retry in a stack of layers. Like each of them, it takes and gives [`Error<E>`], so the stack
/// needs a [`LiftLayer`](crate::LiftLayer) at its bottom.
///
/// Its methods choose its type parameters: `C` classes results, and `Q` knows about requests. `G`
/// is for the breaker and the limits of a policy.
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryLayer<C = ByClass, Q = Cloned, G: Gates = ()> {
    engine: Arc<Engine<G>>,
    classifier: C,
    requests: Q,
    idempotent: bool,
}

impl RetryLayer {
    /// Every service that this layer makes shares the budget of `retrier`.
    pub fn new(retrier: Retrier) -> Self {
        retrier.0.into()
    }
}

impl<G: Gates> From<Arc<Engine<G>>> for RetryLayer<ByClass, Cloned, G> {
    fn from(engine: Arc<Engine<G>>) -> Self {
        Self { engine, classifier: ByClass, requests: Cloned, idempotent: false }
    }
}

impl<C, Q, G: Gates> RetryLayer<C, Q, G> {
    /// Says that every request is safe to run twice. Failures that may have taken effect are then
    /// retried too, and requests can be hedged.
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }

    /// Says which requests are safe to run twice.
    pub fn idempotent_when<R, F: Fn(&R) -> bool>(
        self,
        is_idempotent: F,
    ) -> RetryLayer<C, IdempotentWhen<Q, F>, G> {
        self.map(|classifier, requests| (classifier, IdempotentWhen(requests, is_idempotent)))
    }

    /// Classes whole results, so that an `Ok` can be a failure. If the attempts end on such an
    /// `Ok`, the caller gets it.
    pub fn classify<D>(self, classifier: D) -> RetryLayer<D, Q, G> {
        self.map(|_, requests| (classifier, requests))
    }

    /// Puts each error's own text in its retry's event. Call this after choosing the classifier.
    pub fn log_error_text(self) -> RetryLayer<WithText<C>, Q, G> {
        self.map(|classifier, requests| (WithText(classifier), requests))
    }

    /// Sends one request to a service that has an error of its own, and not [`Error`].
    #[inline]
    pub fn send<S: Service<R>, R>(&self, service: S, request: R) -> SendFuture<S, R, C, Q, G>
    where
        C: Classifier<S::Response, S::Error> + Clone,
        Q: Requests<R>,
    {
        self.new_call().send(service, request, self.requests.clone())
    }

    #[inline]
    fn new_call(&self) -> Call<'_, G, C>
    where
        C: Clone,
    {
        self.engine.classify(self.classifier.clone()).idempotent_if(self.idempotent)
    }

    fn map<D, R>(self, change: impl FnOnce(C, Q) -> (D, R)) -> RetryLayer<D, R, G> {
        let (classifier, requests) = change(self.classifier, self.requests);
        RetryLayer { engine: self.engine, classifier, requests, idempotent: self.idempotent }
    }
}

impl<C, G: Gates> RetryLayer<C, Cloned, G> {
    /// For requests that are not `Clone`. One for which `copy` gives `None` is sent once.
    pub fn copy_with<R, F: Fn(&R) -> Option<R>>(self, copy: F) -> RetryLayer<C, CopiedBy<F>, G> {
        self.map(|classifier, _| (classifier, CopiedBy(copy)))
    }
}

impl<S, C: Clone, Q: Clone, G: Gates> Layer<S> for RetryLayer<C, Q, G> {
    type Service = RetryService<S, C, Q, G>;

    fn layer(&self, inner: S) -> Self::Service {
        RetryService { inner, layer: self.clone() }
    }
}

/// The service of [`RetryLayer`] and [`TimeoutLayer`].
#[derive(Clone, Debug)]
pub struct RetryService<S, C = ByClass, Q = Cloned, G: Gates = ()> {
    inner: S,
    layer: RetryLayer<C, Q, G>,
}

impl<R, E, S, C, Q, G> Service<R> for RetryService<S, C, Q, G>
where
    S: Service<R, Error = Error<E>> + Clone,
    C: Classifier<S::Response, Error<E>> + Clone,
    Q: Requests<R>,
    G: Gates,
{
    type Response = S::Response;
    type Error = Error<E>;
    type Future = RetryFuture<S, R, C, Q, G>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error<E>>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        let (service, requests) = (self.inner.clone(), self.layer.requests.clone());
        RetryFuture { sent: self.layer.new_call().send_keeping(service, request, requests, latest) }
    }
}

/// A refusal by a layer below has no error of the service's, so it takes the one before it.
fn latest<E>(earlier: Error<E>, mut later: Error<E>) -> Error<E> {
    if let Error::Stopped { last: last @ None, .. } = &mut later {
        *last = earlier.into_last();
    }
    later
}

/// A time limit in a stack of layers. It takes and gives [`Error<E>`], obeys the current deadline,
/// and is the current deadline for what is below it.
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
    type Service = RetryService<S, ByClass, Uncopied>;

    fn layer(&self, inner: S) -> Self::Service {
        self.0.layer(inner)
    }
}
