//! Another answer for a call that failed.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
};

use staunch_core::{
    Class, Error, NestedCalls, Stop,
    events::{Emitter, Event, Part, What},
    nested::FailedResponse,
};
use tower_layer::Layer;
use tower_service::Service;

use crate::Calling;

/// A service's own refusal is an answer, and a cancelled caller wants none.
fn wants_fallback<E>(error: &Error<E>) -> bool {
    error.class() != Class::Permanent && error.reason() != Some(Stop::Cancelled)
}

impl<T, E, R: Future<Output = Result<T, Error<E>>>> Calling<'_, R> {
    /// If the call fails, answers with `fallback`, which sees why and may hand the error back.
    /// Permanent errors and cancellations skip it. An `Ok` that attempts ended on, such as a 500, is
    /// a failure too.
    pub async fn fallback<F>(self, fallback: impl FnOnce(Error<E>) -> F) -> Result<T, Error<E>>
    where
        F: Future<Output = Result<T, Error<E>>>,
    {
        let (events, mut fallback) = (self.events, Some(fallback));
        let mut call = pin!(OrElse::new(self));
        poll_fn(|cx| call.as_mut().poll(events, &mut fallback, cx)).await
    }

    /// If the call fails, answers with `value`. Permanent errors and cancellations are returned.
    pub async fn fallback_value(self, value: T) -> Result<T, Error<E>> {
        self.fallback(|_| std::future::ready(Ok(value))).await
    }
}

pin_project_lite::pin_project! {
    /// A call, and then its fallback if it needs one.
    struct OrElse<C, F> {
        #[pin]
        call: Option<C>,
        #[pin]
        answer: Option<F>,
        // A fallback that answers has dealt with the failure, so this is reported only if none does.
        nested: NestedCalls,
        in_doubt: bool,
    }
}

impl<T, E, C, F> OrElse<C, F>
where
    C: Future<Output = Result<T, Error<E>>>,
    F: Future<Output = Result<T, Error<E>>>,
{
    fn new(call: C) -> Self {
        Self { call: Some(call), answer: None, nested: NestedCalls::default(), in_doubt: false }
    }

    #[inline]
    fn poll(
        self: Pin<&mut Self>,
        events: &Emitter,
        fallback: &mut Option<impl FnOnce(Error<E>) -> F>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<T, Error<E>>> {
        let mut this = self.project();
        if let Some(call) = this.call.as_mut().as_pin_mut() {
            FailedResponse::clear();
            let outcome = ready!(this.nested.contain_poll(|| call.poll(cx)));
            let outcome = outcome.and_then(|value| {
                FailedResponse::take().filter(wants_fallback).map_or(Ok(value), Err)
            });
            // The fallback may need a permit or a connection that the call still holds.
            this.call.set(None);
            match (outcome, fallback.take()) {
                (Err(error), Some(fallback)) if wants_fallback(&error) => {
                    *this.in_doubt = error.may_have_taken_effect();
                    this.answer.set(Some(fallback(error)));
                }
                (outcome, _) => {
                    this.nested.report();
                    return Poll::Ready(outcome);
                }
            }
        }
        let answer = this.answer.as_pin_mut().expect("a call was polled after it had ended");
        let outcome = ready!(answer.poll(cx));
        match outcome {
            Ok(_) => events.emit(What::Fallback),
            Err(_) => this.nested.report(),
        }
        Poll::Ready(outcome.map_err(|error| error.also_in_doubt(*this.in_doubt)))
    }
}

/// A fallback as tower middleware. It takes and gives [`Error<E>`].
///
/// The function sees why the call ended, and may hand the error back. Permanent errors and
/// cancellations skip it.
#[derive(Clone, Debug)]
pub struct FallbackLayer<F> {
    events: Emitter,
    fallback: F,
}

impl<F> FallbackLayer<F> {
    /// `name` is for events.
    pub fn new<T, E, Fut>(name: &str, fallback: F) -> Self
    where
        F: Fn(Error<E>) -> Fut,
        Fut: Future<Output = Result<T, Error<E>>>,
    {
        Self { events: Emitter::new(name).of(Part::Fallback), fallback }
    }

    /// Sends `listener` an event each time that the fallback answers.
    #[must_use]
    pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.events.listen(listener);
        self
    }
}

impl<S, F: Clone> Layer<S> for FallbackLayer<F> {
    type Service = FallbackService<S, F>;

    fn layer(&self, inner: S) -> Self::Service {
        FallbackService { inner, layer: Arc::new(self.clone()) }
    }
}

/// The service of [`FallbackLayer`].
#[derive(Clone, Debug)]
pub struct FallbackService<S, F> {
    inner: S,
    layer: Arc<FallbackLayer<F>>,
}

impl<R, E, S, F, Fut> Service<R> for FallbackService<S, F>
where
    S: Service<R, Error = Error<E>>,
    F: Fn(Error<E>) -> Fut,
    Fut: Future<Output = Result<S::Response, Error<E>>>,
{
    type Response = S::Response;
    type Error = Error<E>;
    type Future = FallbackFuture<S::Future, F, Fut>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error<E>>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: R) -> Self::Future {
        FallbackFuture { call: OrElse::new(self.inner.call(request)), layer: self.layer.clone() }
    }
}

pin_project_lite::pin_project! {
    /// The future of [`FallbackService`]: the call `C`, and then the future `Fut` that the function
    /// `F` gives, if the call needs it.
    #[must_use = "futures do nothing unless awaited"]
    pub struct FallbackFuture<C, F, Fut> {
        #[pin]
        call: OrElse<C, Fut>,
        layer: Arc<FallbackLayer<F>>,
    }
}

impl<T, E, C, F, Fut> Future for FallbackFuture<C, F, Fut>
where
    C: Future<Output = Result<T, Error<E>>>,
    F: Fn(Error<E>) -> Fut,
    Fut: Future<Output = Result<T, Error<E>>>,
{
    type Output = Result<T, Error<E>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.call.poll(&this.layer.events, &mut Some(&this.layer.fallback), cx)
    }
}
