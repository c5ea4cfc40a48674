//! A service and a request, as work for the attempt loop.

use std::{
    marker::PhantomData,
    ops::Deref,
    pin::Pin,
    task::{Context, Poll},
};

use staunch_core::{Classifier, Error, stripe::Loan};
use tower_service::Service;

use super::{AttemptLayer, Requests};
use crate::{
    Attempt,
    engine::{Course, Run, Steps, Work},
};

/// How a layer turns the errors `X` of the service below it into the one flat error.
#[diagnostic::on_unimplemented(
    message = "this layer takes `staunch::Error<_>`, but the service below it fails with `{X}`",
    note = "add `.layer(staunch::LiftLayer::new())` at the bottom of the stack"
)]
pub trait Errors<X> {
    /// The flat error.
    type Flat;

    /// Makes the flat error.
    fn flatten(error: Error<X>) -> Self::Flat;

    /// The error to keep, of an earlier attempt's and a later one's.
    fn latest(earlier: X, later: X) -> X;
}

/// The service below fails with its own error.
#[derive(Clone, Copy, Debug)]
pub struct Lifting;

impl<E> Errors<E> for Lifting {
    type Flat = Error<E>;

    #[inline]
    fn flatten(error: Error<E>) -> Error<E> {
        error
    }

    fn latest(_: E, later: E) -> E {
        later
    }
}

/// The service below already fails with [`Error`].
#[derive(Clone, Copy, Debug)]
pub struct Stacked;

impl<E> Errors<Error<E>> for Stacked {
    type Flat = Error<E>;

    #[inline]
    fn flatten(error: Error<Error<E>>) -> Error<E> {
        error.flatten()
    }

    fn latest(earlier: Error<E>, mut later: Error<E>) -> Error<E> {
        if let Error::Stopped { last: last @ None, .. } = &mut later {
            *last = earlier.into_last();
        }
        later
    }
}

/// The service of [`AttemptLayer`].
#[derive(Clone, Debug)]
pub struct AttemptService<S, P: Steps, M, C, Q> {
    pub(super) inner: S,
    pub(super) layer: AttemptLayer<P, M, C, Q>,
}

impl<R, S, P, M, C, Q> Service<R> for AttemptService<S, P, M, C, Q>
where
    S: Service<R> + Clone,
    P: Steps,
    M: Errors<S::Error>,
    C: Classifier<S::Response, S::Error> + Clone,
    Q: Requests<R>,
{
    type Response = S::Response;
    type Error = M::Flat;
    type Future = Sent<Loan<P>, C, S, R, M, Q>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), M::Flat>> {
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn call(&mut self, request: R) -> Self::Future {
        let AttemptLayer { steps, classifier, requests, idempotent, .. } = &self.layer;
        let idempotent = *idempotent || requests.is_idempotent(&request);
        let (service, requests) = (self.inner.clone(), requests.clone());
        send(steps.lend(), classifier.clone(), idempotent, service, request, requests)
    }
}

/// The future of [`send`].
pub type Sent<P, C, S, R, M, Q> = AttemptFuture<Run<P, C, Sending<S, R, M, Q>>, M>;

/// Sends one request to `service` under a policy. Its clock starts now.
#[inline(always)]
pub fn send<P, C, S, R, M, Q>(
    steps: P,
    classifier: C,
    idempotent: bool,
    service: S,
    request: R,
    requests: Q,
) -> Sent<P, C, S, R, M, Q>
where
    P: Deref<Target: Steps>,
    C: Classifier<S::Response, S::Error>,
    S: Service<R>,
    M: Errors<S::Error>,
    Q: Requests<R>,
{
    let mut course = Course::new(steps, classifier, idempotent);
    course.start_clock();
    let sending = Sending { service, request: Some(request), requests, errors: PhantomData };
    AttemptFuture::new(Run::new(course, sending))
}

pub struct Sending<S, R, M, Q> {
    service: S,
    request: Option<R>,
    requests: Q,
    errors: PhantomData<M>,
}

impl<R, S: Service<R>, M: Errors<S::Error>, Q: Requests<R>> Work for Sending<S, R, M, Q> {
    type Value = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.service.poll_ready(cx)
    }

    #[inline]
    fn start(&mut self, may_repeat: bool, _: impl FnOnce() -> Attempt) -> S::Future {
        let request = self.request.take().expect("the loop asks `can_repeat` before it repeats");
        if may_repeat {
            self.request = self.requests.copy(&request);
        }
        self.service.call(request)
    }

    fn can_repeat(&self) -> bool {
        self.request.is_some()
    }

    fn latest(earlier: S::Error, later: S::Error) -> S::Error {
        M::latest(earlier, later)
    }
}

pin_project_lite::pin_project! {
    /// The future of [`AttemptService`].
    ///
    /// # Cancel safety
    /// As for [`Calling`](crate::Calling).
    #[must_use = "futures do nothing unless awaited"]
    pub struct AttemptFuture<F, M> {
        #[pin]
        run: F,
        errors: PhantomData<M>,
    }
}

impl<F, M> AttemptFuture<F, M> {
    #[inline(always)]
    pub(crate) fn new(run: F) -> Self {
        Self { run, errors: PhantomData }
    }
}

impl<T, X, F: Future<Output = Result<T, Box<Error<X>>>>, M: Errors<X>> Future
    for AttemptFuture<F, M>
{
    type Output = Result<T, M::Flat>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().run.poll(cx).map_err(|boxed| M::flatten(*boxed))
    }
}
