//! The bottom of a stack of staunch layers.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use tower_layer::Layer;
use tower_service::Service;

use crate::{ByClass, ByError, Class, Classifier, Error, nested::FailedResponse};

/// Turns a service's error `E` into [`Error<E>`].
///
/// Layers that are stacked by hand take and give `Error<E>`, so that the caller matches on one
/// flat error whatever their order. Put this once at the bottom, next to the service.
#[derive(Clone, Copy, Debug, Default)]
pub struct LiftLayer<C = ByClass>(C);

impl LiftLayer {
    /// For a service whose error implements [`Classify`](crate::Classify).
    pub fn new() -> Self {
        Self(ByClass)
    }

    /// Classes the service's errors with a function.
    pub fn classify_err<E, F: Fn(&E) -> Class>(self, classify: F) -> LiftLayer<ByError<F>> {
        LiftLayer(ByError(classify))
    }
}

impl<S, C: Clone> Layer<S> for LiftLayer<C> {
    type Service = Lift<S, C>;

    fn layer(&self, inner: S) -> Self::Service {
        Lift { inner, classifier: self.0.clone() }
    }
}

/// The service of [`LiftLayer`].
#[derive(Clone, Debug)]
pub struct Lift<S, C = ByClass> {
    inner: S,
    classifier: C,
}

impl<R, S: Service<R>, C: Classifier<S::Response, S::Error> + Clone> Service<R> for Lift<S, C> {
    type Response = S::Response;
    type Error = Error<S::Error>;
    type Future = LiftFuture<S::Future, C>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        // A service that fails to become ready is finished, and was sent nothing.
        self.inner.poll_ready(cx).map_err(|error| Error::failed(error, Class::Permanent))
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        LiftFuture { inner: self.inner.call(request), classifier: self.classifier.clone() }
    }
}

pin_project_lite::pin_project! {
    /// The future of [`Lift`].
    pub struct LiftFuture<F, C> {
        #[pin]
        inner: F,
        classifier: C,
    }
}

impl<T, E, F: Future<Output = Result<T, E>>, C: Classifier<T, E>> Future for LiftFuture<F, C> {
    type Output = Result<T, Error<E>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.inner.poll(cx).map(|result| {
            FailedResponse::clear();
            let failure = this.classifier.classify(&result);
            Error::lift(result, failure)
        })
    }
}

/// Takes a service that has been made ready, and leaves a clone. A clone is not ready, so a request
/// that is sent later must take the original with it.
pub fn take_ready<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}
