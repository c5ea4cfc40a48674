//! Calls by closure, and the loop that the caller owns.

use std::{
    future::poll_fn,
    ops::ControlFlow,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
};

use staunch_core::{
    ByClass, ByError, Class, Classifier, Classify, Error, WithText, events::Emitter, gate::Now,
};

use crate::{
    Attempt, Engine, Gates,
    engine::{CallState, Closure, ClosureWith, Once, Run},
};

impl<G: Gates> Engine<G> {
    /// Runs `work`, once for each attempt. What may have taken effect is never repeated.
    #[inline]
    pub fn call<T, E, F, Fut>(
        &self,
        work: F,
    ) -> Calling<'_, impl Future<Output = Result<T, Error<E>>>>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Classify,
    {
        self.classify(ByClass).call(work)
    }

    /// As [`call`](Self::call), and `work` is told of its [`Attempt`].
    #[inline]
    pub fn call_with<T, E, F, Fut>(
        &self,
        work: F,
    ) -> Calling<'_, impl Future<Output = Result<T, Error<E>>>>
    where
        F: FnMut(Attempt) -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Classify,
    {
        self.classify(ByClass).call_with(work)
    }

    /// Lets you write the loop, for attempts that borrow something mutably.
    pub fn attempts<T, E>(&self) -> Attempts<G, ByClass, T, E> {
        self.classify(ByClass).attempts()
    }

    /// Starts a call that is safe to run twice. Failures that may have taken effect are then
    /// retried too, and the call can be hedged.
    #[inline]
    pub fn idempotent(&self) -> Call<'_, G> {
        self.classify(ByClass).idempotent()
    }

    /// Starts a call whose whole results `classifier` classes, so that an `Ok` can be a failure.
    #[inline]
    pub fn classify<C>(&self, classifier: C) -> Call<'_, G, C> {
        Call { engine: self, classifier, idempotent: false }
    }

    /// Starts a call whose errors a function classes.
    #[inline]
    pub fn classify_err<E, F: Fn(&E) -> Class>(&self, classify: F) -> Call<'_, G, ByError<F>> {
        self.classify(ByError(classify))
    }

    /// Starts a call whose errors' own text goes into its events.
    pub fn log_error_text(&self) -> Call<'_, G, WithText<ByClass>> {
        self.classify(WithText(ByClass))
    }
}

impl Engine {
    /// Runs blocking `work`. See [`Call::call_blocking`].
    pub fn call_blocking<T, E: Classify>(
        &self,
        work: impl FnMut() -> Result<T, E>,
    ) -> Result<T, Error<E>> {
        self.classify(ByClass).call_blocking(work)
    }
}

/// A call that is being described: whether it is idempotent, and how its failures are classed.
#[derive(Debug)]
#[must_use = "nothing runs until `call` is awaited"]
pub struct Call<'a, G: Gates, C = ByClass> {
    pub(crate) engine: &'a Engine<G>,
    pub(crate) classifier: C,
    pub(crate) idempotent: bool,
}

impl<G: Gates, C: Clone> Clone for Call<'_, G, C> {
    fn clone(&self) -> Self {
        Self { classifier: self.classifier.clone(), ..*self }
    }
}

impl<G: Gates, C: Copy> Copy for Call<'_, G, C> {}

impl<'a, G: Gates, C> Call<'a, G, C> {
    /// Says that running the call twice does no more than running it once. Failures that may have
    /// taken effect are then retried too, and the call can be hedged.
    #[inline]
    pub fn idempotent(self) -> Self {
        self.idempotent_if(true)
    }

    /// As [`idempotent`](Self::idempotent), where that is known only at run time.
    #[inline]
    pub fn idempotent_if(self, idempotent: bool) -> Self {
        Self { idempotent, ..self }
    }

    /// Classes whole results, so that an `Ok` can be a failure. If the attempts end on such an
    /// `Ok`, the caller gets it.
    #[inline]
    pub fn classify<D>(self, classifier: D) -> Call<'a, G, D> {
        Call { engine: self.engine, classifier, idempotent: self.idempotent }
    }

    /// Classes errors with a function, for an error type that cannot implement `Classify`.
    #[inline]
    pub fn classify_err<E, F: Fn(&E) -> Class>(self, classify: F) -> Call<'a, G, ByError<F>> {
        self.classify(ByError(classify))
    }

    /// Puts each error's own text in its retry's event. It is left out by default because it can
    /// hold URLs, keys or payloads. Call this after choosing the classifier.
    pub fn log_error_text(self) -> Call<'a, G, WithText<C>> {
        Call {
            engine: self.engine,
            classifier: WithText(self.classifier),
            idempotent: self.idempotent,
        }
    }

    /// Runs `work`, once for each attempt.
    #[inline]
    pub fn call<T, E, F, Fut>(
        self,
        work: F,
    ) -> Calling<'a, impl Future<Output = Result<T, Error<E>>>>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        C: Classifier<T, E>,
    {
        let run = Run::new(self.engine.new_call(self.idempotent), self.classifier, Closure(work));
        Calling { run, events: self.engine.events() }
    }

    /// As [`call`](Self::call), and `work` is told of its [`Attempt`].
    #[inline]
    pub fn call_with<T, E, F, Fut>(
        self,
        work: F,
    ) -> Calling<'a, impl Future<Output = Result<T, Error<E>>>>
    where
        F: FnMut(Attempt) -> Fut,
        Fut: Future<Output = Result<T, E>>,
        C: Classifier<T, E>,
    {
        let run =
            Run::new(self.engine.new_call(self.idempotent), self.classifier, ClosureWith(work));
        Calling { run, events: self.engine.events() }
    }

    /// Lets you write the loop, for attempts that borrow something mutably.
    pub fn attempts<T, E>(self) -> Attempts<G, C, T, E> {
        Attempts { call: self.engine.new_call(self.idempotent), classifier: self.classifier }
    }
}

impl<C> Call<'_, (), C> {
    /// Runs blocking `work`, and sleeps on this thread between attempts. It needs no runtime.
    ///
    /// A running attempt cannot be cut off, but can read its limit from `Deadline::current()`.
    pub fn call_blocking<T, E>(self, mut work: impl FnMut() -> Result<T, E>) -> Result<T, Error<E>>
    where
        C: Classifier<T, E> + Clone,
    {
        let mut call = self.engine.new_call(self.idempotent);
        call.begin(&mut Now::default());
        let mut cx = Context::from_waker(Waker::noop());
        let outcome = loop {
            if let Err(reason) = call.wait_blocking(&self.classifier) {
                break call.give_up(reason);
            }
            let once = Once(Some(async { work() }));
            let mut run = pin!(Run::new(call, self.classifier.clone(), once));
            if let Poll::Ready(Some(outcome)) = run.as_mut().poll_attempt(&mut cx) {
                break outcome;
            }
            call = run.take_call();
        };
        outcome.map_err(|boxed| *boxed)
    }
}

pin_project_lite::pin_project! {
    /// The future of a call. Its timeouts count from its first poll.
    ///
    /// # Cancel safety
    /// Dropping it drops the attempt under way, gives back its place in the breaker and the
    /// limits, and starts no other. That attempt may have taken effect.
    #[must_use = "futures do nothing unless awaited"]
    pub struct Calling<'a, F> {
        // Its type is opaque. Otherwise the compiler proves the classifier's bounds afresh inside
        // `tokio::spawn`, and fails to for an error type with a lifetime, such as a boxed one.
        #[pin]
        pub(crate) run: F,
        pub(crate) events: &'a Emitter,
    }
}

#[cfg(feature = "anyhow")]
impl<T, E: Into<anyhow::Error>, F: Future<Output = Result<T, Error<E>>>> Calling<'_, F> {
    /// Gives the call's error as anyhow's, ready for `?` and `context`. See [`Error::into_anyhow`].
    pub async fn anyhow(self) -> anyhow::Result<T> {
        self.await.map_err(Error::into_anyhow)
    }
}

impl<F: Future> Future for Calling<'_, F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().run.poll(cx)
    }
}

/// A call whose loop you write, one attempt at a time. It is never hedged.
///
/// ```
/// use staunch::Retry;
/// # use std::{io, ops::ControlFlow};
/// # struct Connection(u32);
/// # impl Connection { async fn ping(&mut self) -> io::Result<u32> {
/// #     self.0 += 1;
/// #     if self.0 < 2 { Err(io::ErrorKind::ConnectionRefused.into()) } else { Ok(self.0) }
/// # } }
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), staunch::BoxError> {
/// # let (retrier, mut connection) = (Retry::new().build("ping")?, Connection(0));
/// let mut attempts = retrier.attempts();
/// let pings = loop {
///     match attempts.run(connection.ping()).await {
///         ControlFlow::Break(outcome) => break outcome?,
///         ControlFlow::Continue(rest) => attempts = rest,
///     }
/// };
/// assert_eq!(pings, 2);
/// # Ok(()) }
/// ```
#[must_use = "nothing runs until `run` is awaited"]
pub struct Attempts<G, C, T, E> {
    call: CallState<G, T, E>,
    classifier: C,
}

impl<G: Gates, C: Classifier<T, E> + Clone, T, E> Attempts<G, C, T, E> {
    /// The number of the attempt that [`run`](Self::run) makes next, from 1.
    pub fn number(&self) -> u32 {
        self.call.attempts().saturating_add(1)
    }

    /// Runs one attempt. Breaks with the call's outcome, or waits out the delay and continues.
    /// If the attempt is refused, `attempt` is dropped without being polled.
    pub async fn run(
        self,
        attempt: impl Future<Output = Result<T, E>>,
    ) -> ControlFlow<Result<T, Error<E>>, Self> {
        let Self { call, classifier } = self;
        let next = call.attempt_once(classifier.clone(), attempt).await;
        next.map_continue(|call| Self { call, classifier })
    }
}

impl<G: Gates, T, E> CallState<G, T, E> {
    /// Runs one attempt. Breaks with the call's outcome, or waits out the delay and continues.
    pub(crate) async fn attempt_once(
        self,
        classifier: impl Classifier<T, E> + Clone,
        attempt: impl Future<Output = Result<T, E>>,
    ) -> ControlFlow<Result<T, Error<E>>, Self> {
        let mut run = pin!(Run::new(self, classifier.clone(), Once(Some(attempt))));
        let outcome = match poll_fn(|cx| run.as_mut().poll_attempt(cx)).await {
            Some(outcome) => outcome,
            None => {
                let mut rest = run.take_call();
                match poll_fn(|cx| rest.poll_wait(&classifier, cx)).await {
                    Ok(()) => return ControlFlow::Continue(rest),
                    Err(reason) => rest.give_up(reason),
                }
            }
        };
        if outcome.is_err() {
            // A refusal takes no time, and a loop of them must still let other tasks run.
            tokio::task::coop::consume_budget().await;
        }
        ControlFlow::Break(outcome.map_err(|boxed| *boxed))
    }
}
