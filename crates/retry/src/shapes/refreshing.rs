//! A call that refreshes its token between attempts.

use std::{
    ops::ControlFlow,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use staunch_core::{Class, Classifier, Error, Failure, Kind, Stop, integrations::kind_of_response};

use super::{Amended, Refresh};
use crate::{Call, Calling, Gates};

/// A call that is being described, and that needs the value of a [`Refresh`].
#[derive(Debug)]
#[must_use = "nothing runs until `call` is awaited"]
pub struct Refreshing<'a, G: Gates, C, V, E> {
    call: Call<'a, G, C>,
    refresh: &'a Refresh<V>,
    is_stale: Option<fn(&E) -> bool>,
}

impl<'a, G: Gates, C> Call<'a, G, C> {
    /// Starts a call that needs a token. See [`Refresh`].
    pub fn refreshing<V, E>(self, refresh: &'a Refresh<V>) -> Refreshing<'a, G, C, V, E> {
        Refreshing { call: self, refresh, is_stale: None }
    }
}

impl<'a, G: Gates, C, V: Clone + Send + Sync + 'static, E> Refreshing<'a, G, C, V, E> {
    /// Says which errors mean that the value is stale. By default those are a 401 and gRPC's
    /// `UNAUTHENTICATED`.
    pub fn when(self, is_stale: fn(&E) -> bool) -> Self {
        Self { is_stale: Some(is_stale), ..self }
    }

    /// Runs `work` with the current value. The try after a refresh is one of the call's attempts,
    /// and like any other it does not repeat what may have taken effect.
    pub fn call<T: 'static, Fut>(
        self,
        work: impl FnMut(V) -> Fut,
    ) -> Calling<'a, impl Future<Output = Result<T, Error<E>>>>
    where
        Fut: Future<Output = Result<T, E>>,
        C: Classifier<T, E>,
    {
        Calling { events: self.call.engine.events(), run: self.run(work) }
    }

    async fn run<T: 'static, Fut>(self, mut work: impl FnMut(V) -> Fut) -> Result<T, Error<E>>
    where
        Fut: Future<Output = Result<T, E>>,
        C: Classifier<T, E>,
    {
        let (mut call, mut refused) = (self.call.engine.new_call(self.call.idempotent), None);
        loop {
            // The hook holds no place in the limits, so it can use this policy too.
            let (value, version) = match call.deadline().run(self.refresh.get(refused)).await {
                Ok(Ok(current)) => current,
                Ok(Err(cause)) => {
                    let outcome = call.give_up(Stop::RefreshFailed);
                    return outcome.map_err(|error| as_refusal(error.with_cause(cause)));
                }
                Err(reason) => return call.give_up(reason).map_err(|error| *error),
            };
            let is_replaced = AtomicBool::new(false);
            let attempt = async {
                let result = work(value).await;
                if refused.is_none() && self.is_stale(&result) {
                    is_replaced.store(self.refresh.replace(version), Relaxed);
                }
                result
            };
            // Like a lost race, it says nothing against the service, and is tried again at once.
            let amend = |failure: Option<Failure>| {
                if !is_replaced.load(Relaxed) {
                    return failure;
                }
                let mut failure =
                    failure.unwrap_or(Failure::from(Class::Permanent).maybe_redirected());
                failure.class = Class::Conflict;
                Some(failure)
            };
            let next = call.attempt_once(Amended(&self.call.classifier, amend), attempt).await;
            let is_replaced = is_replaced.into_inner();
            call = match next {
                ControlFlow::Continue(rest) => rest,
                ControlFlow::Break(outcome) if is_replaced => return outcome.map_err(as_refusal),
                ControlFlow::Break(outcome) => return outcome,
            };
            refused = refused.or(is_replaced.then_some(version));
        }
    }

    fn is_stale<T: 'static>(&self, result: &Result<T, E>) -> bool
    where
        C: Classifier<T, E>,
    {
        match self.is_stale {
            Some(is_stale) => result.as_ref().is_err_and(is_stale),
            None => {
                let of_response = || kind_of_response(result.as_ref().ok()?);
                self.call
                    .classifier
                    .kind(result)
                    .or_else(of_response)
                    .is_some_and(Kind::is_unauthenticated)
            }
        }
    }
}

/// The caller must not take a stale value for a conflict. With a new one, its call may well work.
fn as_refusal<E>(mut error: Error<E>) -> Error<E> {
    if let Error::Failed { failure, .. } | Error::Stopped { failure, .. } = &mut error
        && failure.class == Class::Conflict
    {
        failure.class = Class::Transient;
    }
    error
}
