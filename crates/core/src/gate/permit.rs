//! One call through a gate: by permit, or by closure.

use std::{
    fmt,
    future::poll_fn,
    pin::pin,
    task::{Context, Poll},
};

use super::{Admission, Gate, Now, Verdict, poll_admit};
use crate::{
    ByClass, ByError, Class, Classifier, Classify, Error, Failure, NestedCalls, Stop, nested::Sign,
};

/// One call's way through a gate. Say how the call ended; if the permit is dropped instead, or its
/// holder panics, the call counts as abandoned. Either way, what it held is given back.
#[must_use]
pub struct Permit<G: Gate> {
    gate: G,
    pass: G::Pass,
    /// The verdict if it is dropped now. `None` once it has been finished.
    if_dropped: Option<Verdict>,
}

impl<G: Gate> Permit<G> {
    /// A permit that has yet to be admitted.
    #[inline]
    pub fn new(gate: G) -> Self {
        Self { gate, pass: G::Pass::default(), if_dropped: Some(Verdict::Unsent) }
    }

    /// The gate that it is for.
    pub fn gate(&self) -> &G {
        &self.gate
    }

    /// Goes as far as it can without waiting.
    ///
    /// # Errors
    /// The gate refuses the call.
    #[inline]
    pub fn try_admit(&mut self) -> Result<Admission, Stop> {
        let admission = self.gate.admit(&mut self.pass, &mut Now::default())?;
        if admission == Admission::Granted {
            self.if_dropped = Some(Verdict::Abandoned);
        }
        Ok(admission)
    }

    /// Waits until the gate admits or refuses the call.
    pub fn poll_admit(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        let now = &mut Now::default();
        std::task::ready!(poll_admit(&self.gate, &mut self.pass, now, cx))?;
        self.gate.readmit(&mut self.pass, now)?;
        self.if_dropped = Some(Verdict::Abandoned);
        Poll::Ready(Ok(()))
    }

    /// Runs one poll of the call. If that starts work which outlives its caller, as a request with
    /// an idempotency key does, the permit is held until that work has ended too.
    #[inline]
    pub fn watch<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        let mut nested = NestedCalls::default();
        let output = nested.watch(poll);
        if let Some(work) = nested.take_detached() {
            self.gate.share(&mut self.pass, &work);
        }
        output
    }

    /// The call succeeded.
    #[inline]
    pub fn success(mut self) {
        self.finish(Verdict::Healthy);
    }

    /// The call failed. The class decides whether that counts against the service.
    pub fn failure(mut self, error: &impl Classify) {
        self.conclude(Some(error.failure()));
    }

    /// The call returned, with this failure or with none.
    #[inline]
    pub fn conclude(&mut self, failure: Option<Failure>) {
        if failure.is_some_and(|failure| !failure.may_have_taken_effect) {
            self.gate.had_no_effect(&mut self.pass);
        }
        self.finish(Verdict::of(failure));
    }

    /// Tells the gate how the call ended. Doing so again does nothing.
    #[inline]
    pub fn finish(&mut self, verdict: Verdict) {
        if self.if_dropped.take().is_some() {
            if verdict != Verdict::Unsent {
                Sign::Acted.report();
            }
            self.gate.finish(&mut self.pass, verdict);
        }
    }
}

impl<G: Gate> Drop for Permit<G> {
    #[inline]
    fn drop(&mut self) {
        if let Some(verdict) = self.if_dropped {
            self.finish(verdict);
        }
    }
}

impl<G: Gate + fmt::Debug> fmt::Debug for Permit<G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Permit").field(&self.gate).finish()
    }
}

/// One closure through a gate, with the classifier that finds its failure.
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing runs until `call` is awaited"]
pub struct Call<G, C = ByClass> {
    gate: G,
    classifier: C,
}

impl<G: Gate> Call<G> {
    /// A call whose error implements [`Classify`].
    #[inline]
    pub fn new(gate: G) -> Self {
        Self { gate, classifier: ByClass }
    }

    /// Classes whole results, so that an `Ok` can be a failure.
    pub fn classify<C>(self, classifier: C) -> Call<G, C> {
        Call { gate: self.gate, classifier }
    }

    /// Classes errors with a function.
    pub fn classify_err<E, F: Fn(&E) -> Class>(self, classify: F) -> Call<G, ByError<F>> {
        self.classify(ByError(classify))
    }
}

impl<G: Gate, C> Call<G, C> {
    /// Runs `work` once the gate lets it. It sets no time limit on `work`.
    ///
    /// # Cancel safety
    /// Dropping the future gives back whatever it held of the gate.
    #[inline]
    pub async fn call<T, E, F>(self, work: impl FnOnce() -> F) -> Result<T, Error<E>>
    where
        F: Future<Output = Result<T, E>>,
        C: Classifier<T, E>,
    {
        let mut permit = Permit::new(self.gate);
        let admission = match permit.try_admit() {
            Ok(Admission::Wait) => poll_fn(|cx| permit.poll_admit(cx)).await,
            admission => admission.map(drop),
        };
        if let Err(reason) = admission {
            drop(permit);
            // A loop of calls that are all refused at once must still let other tasks run.
            tokio::task::coop::consume_budget().await;
            return Err(Error::refused(reason));
        }
        let mut work = pin!(work());
        let result = poll_fn(|cx| permit.watch(|| work.as_mut().poll(cx))).await;
        let failure = self.classifier.classify(&result);
        permit.conclude(failure);
        Error::lift(result, failure)
    }
}
