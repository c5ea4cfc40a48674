//! The breaker as tower middleware.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use staunch_core::{ByClass, Classifier, Error, Stop, gate::Permit, internal::PerThreadArc};
use tower_layer::Layer;
use tower_service::Service;

use crate::Circuit;

/// Puts a [`Circuit`] in a stack of layers. Like each of them, it takes and gives
/// [`Error<E>`], so the stack needs a [`LiftLayer`](staunch_core::LiftLayer) at its bottom.
#[derive(Clone, Debug)]
pub struct BreakerLayer<C = ByClass> {
    circuit: Arc<PerThreadArc<Circuit>>,
    classifier: C,
}

impl BreakerLayer {
    /// Every service that this layer makes shares `circuit`.
    pub fn new(circuit: Circuit) -> Self {
        Self { circuit: Arc::new(PerThreadArc::new(circuit)), classifier: ByClass }
    }

    /// Classes whole results with `classifier`, so that an `Ok` can be a failure.
    pub fn classify<C>(self, classifier: C) -> BreakerLayer<C> {
        BreakerLayer { circuit: self.circuit, classifier }
    }
}

impl<S, C: Clone> Layer<S> for BreakerLayer<C> {
    type Service = BreakerService<S, C>;

    fn layer(&self, inner: S) -> Self::Service {
        BreakerService { inner, layer: self.clone(), refusal: None }
    }
}

/// The service of [`BreakerLayer`].
#[derive(Debug)]
pub struct BreakerService<S, C = ByClass> {
    inner: S,
    layer: BreakerLayer<C>,
    /// Set when `poll_ready` said yes only so that the next call can be refused.
    refusal: Option<Stop>,
}

impl<S: Clone, C: Clone> Clone for BreakerService<S, C> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<R, E, S, C> Service<R> for BreakerService<S, C>
where
    S: Service<R, Error = Error<E>>,
    C: Classifier<S::Response, Error<E>> + Clone,
{
    type Response = S::Response;
    type Error = Error<E>;
    type Future = BreakerFuture<S::Future, C>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error<E>>> {
        if self.refusal.is_none() {
            if let Poll::Ready(readiness) = self.inner.poll_ready(cx) {
                return Poll::Ready(readiness);
            }
            // A service that is down is often not ready, and callers must not queue for it.
            self.refusal = self.layer.circuit.get().permit().err();
        }
        if self.refusal.is_some() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        let mut permit = Permit::new(self.layer.circuit.get());
        let stage =
            match self.refusal.take().map_or_else(|| Circuit::admit_at_once(&mut permit), Err) {
                Ok(()) => {
                    let classifier = self.layer.classifier.clone();
                    Stage::Running { future: self.inner.call(request), permit, classifier }
                }
                Err(reason) => Stage::Refused { reason },
            };
        BreakerFuture { stage }
    }
}

pin_project_lite::pin_project! {
    /// The future of [`BreakerService`].
    pub struct BreakerFuture<F, C> {
        #[pin]
        stage: Stage<F, C>,
    }
}

pin_project_lite::pin_project! {
    #[project = StageProjection]
    enum Stage<F, C> {
        Running { #[pin] future: F, permit: Permit<Arc<Circuit>>, classifier: C },
        Refused { reason: Stop },
    }
}

impl<T, E, F, C> Future for BreakerFuture<F, C>
where
    F: Future<Output = Result<T, Error<E>>>,
    C: Classifier<T, Error<E>>,
{
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match self.project().stage.project() {
            StageProjection::Refused { reason } => Err(Error::refused(*reason)),
            StageProjection::Running { future, permit, classifier } => {
                let result = ready!(future.poll(cx));
                permit.conclude(classifier.classify(&result));
                result
            }
        })
    }
}
