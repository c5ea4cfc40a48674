//! Another answer for a call that failed.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use staunch_core::{
    Class, Error, NestedCalls, Stop,
    events::{Emitter, Event, What},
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
    /// Permanent errors and cancellations skip it.
    pub async fn fallback<F>(self, fallback: impl FnOnce(Error<E>) -> F) -> Result<T, Error<E>>
    where
        F: Future<Output = Result<T, Error<E>>>,
    {
        or_else(self.events, self, fallback).await
    }

    /// If the call fails, answers with `value`. Permanent errors and cancellations are returned.
    pub async fn fallback_value(self, value: T) -> Result<T, Error<E>> {
        self.fallback(|_| std::future::ready(Ok(value))).await
    }
}

/// A fallback that answers has dealt with the failure, so the work outside hears nothing of it.
async fn or_else<T, E, F: Future<Output = Result<T, Error<E>>>>(
    events: &Emitter,
    call: impl Future<Output = Result<T, Error<E>>>,
    fallback: impl FnOnce(Error<E>) -> F,
) -> Result<T, Error<E>> {
    let (outcome, nested) = NestedCalls::contain(call).await;
    let outcome = match outcome {
        Err(error) if wants_fallback(&error) => {
            let in_doubt = error.may_have_taken_effect();
            match fallback(error).await {
                Ok(answer) => {
                    events.emit(What::Fallback);
                    return Ok(answer);
                }
                Err(error) => Err(error.also_in_doubt(in_doubt)),
            }
        }
        outcome => outcome,
    };
    nested.report();
    outcome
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
        Self { events: Emitter::new(name), fallback }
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
    S: Service<R, Error = Error<E>, Response: Send, Future: Send + 'static>,
    F: Fn(Error<E>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<S::Response, Error<E>>> + Send,
    E: Send,
{
    type Response = S::Response;
    type Error = Error<E>;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, Error<E>>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error<E>>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: R) -> Self::Future {
        let (call, layer) = (self.inner.call(request), self.layer.clone());
        Box::pin(async move { or_else(&layer.events, call, &layer.fallback).await })
    }
}
