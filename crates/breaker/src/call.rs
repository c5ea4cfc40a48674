//! Calls through a breaker: by closure, or by permit.

use std::ops::Deref;

use staunch_core::{ByClass, ByError, Class, Classifier, Classify, Error, Stop, Verdict};

use crate::{Circuit, Ticket};

impl Circuit {
    /// Runs `work` unless the breaker is open. A breaker alone sets no time limit.
    ///
    /// # Cancel safety
    /// A dropped call counts as a failure only if it had run far longer than successes do.
    #[inline]
    pub fn call<T, E: Classify, F: Future<Output = Result<T, E>>>(
        &self,
        work: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<T, Error<E>>> {
        self.classify(ByClass).call(work)
    }

    /// Classes whole results with `classifier`, so that an `Ok` can be a failure.
    pub fn classify<C>(&self, classifier: C) -> Call<'_, C> {
        Call { circuit: self, classifier }
    }

    /// Classes errors with a function.
    pub fn classify_err<E, F: Fn(&E) -> Class>(&self, classify: F) -> Call<'_, ByError<F>> {
        self.classify(ByError(classify))
    }

    /// Asks leave for one call that you make yourself, async or not.
    ///
    /// # Errors
    /// [`Stop::CircuitOpen`].
    #[inline]
    pub fn permit(&self) -> Result<Permit<&Self>, Stop> {
        Permit::new(self)
    }
}

/// A call through a [`Circuit`] with its own classifier.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call<'a, C> {
    circuit: &'a Circuit,
    classifier: C,
}

impl<C> Call<'_, C> {
    /// As [`Circuit::call`].
    #[inline]
    pub async fn call<T, E, F>(self, work: impl FnOnce() -> F) -> Result<T, Error<E>>
    where
        F: Future<Output = Result<T, E>>,
        C: Classifier<T, E>,
    {
        let mut permit = Permit { circuit: self.circuit, ticket: Ticket::default() };
        self.circuit.admit_into(&mut permit.ticket).map_err(Error::refused)?;
        let result = work().await;
        let failure = self.classifier.classify(&result);
        permit.settle(Verdict::of(failure));
        Error::lift(result, failure)
    }
}

/// Leave for one call. Say how it ended; if the permit is dropped instead, or its holder panics,
/// the call counts as abandoned.
#[derive(Debug)]
#[must_use]
pub struct Permit<H: Deref<Target = Circuit>> {
    circuit: H,
    ticket: Ticket,
}

impl<H: Deref<Target = Circuit>> Permit<H> {
    #[inline(always)]
    pub(crate) fn new(circuit: H) -> Result<Self, Stop> {
        Ok(Self { ticket: circuit.admit()?, circuit })
    }

    /// The call succeeded.
    #[inline]
    pub fn success(mut self) {
        self.settle(Verdict::Healthy);
    }

    /// The call failed. The class decides whether that counts against the service.
    pub fn failure(mut self, error: &impl Classify) {
        self.settle(Verdict::of(Some(error.failure())));
    }

    #[inline]
    pub(crate) fn settle(&mut self, verdict: Verdict) {
        self.circuit.settle(&mut self.ticket, verdict);
    }
}

impl<H: Deref<Target = Circuit>> Drop for Permit<H> {
    #[inline]
    fn drop(&mut self) {
        self.settle(Verdict::Abandoned);
    }
}
