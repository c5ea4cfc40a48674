//! The limits as tower middleware.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use staunch_core::{
    ByClass, Classifier, Error, Stop,
    gate::{Admission, Permit, Verdict},
    internal::{PerThreadArc, take_ready},
};
use tower_layer::Layer;
use tower_service::Service;

use crate::Limiter;

/// Puts a [`Limiter`] in a stack of layers. Like each of them, it takes and gives [`Error<E>`], so
/// the stack needs a [`LiftLayer`](staunch_core::LiftLayer) at its bottom.
///
/// A request over the limit waits, or is refused, in its own future and not in `poll_ready`.
#[derive(Clone, Debug)]
pub struct LimitLayer<C = ByClass> {
    limiter: Arc<PerThreadArc<Limiter>>,
    classifier: C,
}

impl LimitLayer {
    /// Every service that this layer makes shares `limiter`.
    pub fn new(limiter: Limiter) -> Self {
        Self { limiter: Arc::new(PerThreadArc::new(limiter)), classifier: ByClass }
    }

    /// Classes whole results with `classifier`, so that an adaptive limit sees a failure in an `Ok`.
    pub fn classify<C>(self, classifier: C) -> LimitLayer<C> {
        LimitLayer { limiter: self.limiter, classifier }
    }
}

impl<S, C: Clone> Layer<S> for LimitLayer<C> {
    type Service = LimitService<S, C>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService { inner, layer: self.clone() }
    }
}

/// The service of [`LimitLayer`].
#[derive(Clone, Debug)]
pub struct LimitService<S, C = ByClass> {
    inner: S,
    layer: LimitLayer<C>,
}

impl<R, E, S, C> Service<R> for LimitService<S, C>
where
    S: Service<R, Error = Error<E>> + Clone,
    C: Classifier<S::Response, Error<E>> + Clone,
{
    type Response = S::Response;
    type Error = Error<E>;
    type Future = LimitFuture<S, R, C>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error<E>>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        let mut permit = Permit::new(self.layer.limiter.get());
        let stage = match permit.try_admit() {
            Ok(Admission::Granted) => Stage::Running { future: self.inner.call(request) },
            Ok(Admission::Wait) => {
                Stage::Waiting { call: Some((take_ready(&mut self.inner), request)) }
            }
            Err(reason) => Stage::Refused { reason },
        };
        LimitFuture { stage, permit, classifier: self.layer.classifier.clone() }
    }
}

pin_project_lite::pin_project! {
    /// The future of [`LimitService`].
    pub struct LimitFuture<S: Service<R>, R, C> {
        #[pin]
        stage: Stage<S::Future, (S, R)>,
        permit: Permit<Arc<Limiter>>,
        classifier: C,
    }
}

pin_project_lite::pin_project! {
    #[project = StageProjection]
    enum Stage<F, W> {
        Waiting { call: Option<W> },
        Running { #[pin] future: F },
        Refused { reason: Stop },
    }
}

impl<R, E, S, C> Future for LimitFuture<S, R, C>
where
    S: Service<R, Error = Error<E>>,
    C: Classifier<S::Response, Error<E>>,
{
    type Output = Result<S::Response, Error<E>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let next = match this.stage.as_mut().project() {
                StageProjection::Waiting { call } => match ready!(this.permit.poll_admit(cx)) {
                    Ok(()) => {
                        let (mut service, request) = call.take().expect("a call is admitted once");
                        Stage::Running { future: service.call(request) }
                    }
                    Err(reason) => Stage::Refused { reason },
                },
                StageProjection::Running { future } => {
                    let result = ready!(this.permit.watch(|| future.poll(cx)));
                    this.permit.conclude(this.classifier.classify(&result));
                    return Poll::Ready(result);
                }
                StageProjection::Refused { reason } => {
                    this.permit.finish(Verdict::Unsent);
                    return Poll::Ready(Err(Error::refused(*reason)));
                }
            };
            this.stage.set(next);
        }
    }
}
