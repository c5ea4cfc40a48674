//! Calls by closure, and the loop that the caller owns.

use std::{
    future::poll_fn,
    ops::ControlFlow,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use staunch_core::{
    ByClass, ByError, Class, Classifier, Deadline, Error, WithText, events::Emitter,
};

use crate::{
    Attempt, Retrier,
    engine::{Closure, ClosureWith, Course, Run, Steps, Work},
    layer::{AttemptFuture, Lifting},
};

/// A call that is being described: whether it is idempotent, and how its failures are classed.
#[derive(Debug)]
#[must_use = "nothing runs until `call` is awaited"]
pub struct Call<'a, P, C = ByClass> {
    steps: &'a P,
    classifier: C,
    idempotent: bool,
}

impl<P, C: Clone> Clone for Call<'_, P, C> {
    fn clone(&self) -> Self {
        Self { classifier: self.classifier.clone(), ..*self }
    }
}

impl<P, C: Copy> Copy for Call<'_, P, C> {}

impl<'a, P> Call<'a, P> {
    #[doc(hidden)]
    #[inline]
    pub fn new(steps: &'a P) -> Self {
        Self { steps, classifier: ByClass, idempotent: false }
    }
}

impl<'a, P: Steps, C> Call<'a, P, C> {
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
    pub fn classify<D>(self, classifier: D) -> Call<'a, P, D> {
        Call { steps: self.steps, classifier, idempotent: self.idempotent }
    }

    /// Classes errors with a function, for an error type that cannot implement `Classify`.
    #[inline]
    pub fn classify_err<E, F: Fn(&E) -> Class>(self, classify: F) -> Call<'a, P, ByError<F>> {
        self.classify(ByError(classify))
    }

    /// Puts each error's own text in its retry's event. It is left out by default because it can
    /// hold URLs, keys or payloads. Call this after choosing the classifier.
    pub fn log_error_text(self) -> Call<'a, P, WithText<C>> {
        Call {
            steps: self.steps,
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
        Calling {
            events: self.steps.engine().events(),
            run: AttemptFuture::<_, Lifting>::new(Run::new(self.course(), Closure(work))),
        }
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
        Calling {
            events: self.steps.engine().events(),
            run: AttemptFuture::<_, Lifting>::new(Run::new(self.course(), ClosureWith(work))),
        }
    }

    /// Lets you write the loop, for attempts that borrow something mutably.
    pub fn attempts<T, E>(self) -> Attempts<'a, P, C, T, E> {
        Attempts(self.course())
    }

    #[inline]
    fn course<T, E>(self) -> Course<&'a P, C, T, E> {
        Course::new(self.steps, self.classifier, self.idempotent)
    }
}

impl<C> Call<'_, Retrier, C> {
    /// Runs blocking `work`, and sleeps on this thread between attempts. It needs no runtime.
    ///
    /// A running attempt cannot be cut off, but can read its limit from `Deadline::current()`.
    pub fn call_blocking<T, E>(self, mut work: impl FnMut() -> Result<T, E>) -> Result<T, Error<E>>
    where
        C: Classifier<T, E> + Clone,
    {
        /// How soon a cancellation is noticed.
        const NAP: Duration = Duration::from_millis(20);
        let mut course = self.course();
        let mut cx = Context::from_waker(Waker::noop());
        loop {
            let mut run = pin!(Run::new(course, Once(Some(async { work() }))));
            if let Poll::Ready(Some(outcome)) = run.as_mut().poll_attempt(&mut cx) {
                return outcome.map_err(|boxed| *boxed);
            }
            course = run.take_course();
            let (delay, since) = (course.take_pause(), Instant::now());
            while since.elapsed() < delay && !Deadline::current().is_cancelled() {
                std::thread::sleep(delay.saturating_sub(since.elapsed()).min(NAP));
            }
        }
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
        run: F,
        pub(crate) events: &'a Emitter,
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
/// # use {staunch_retry::Retry, std::{io, ops::ControlFlow}};
/// # struct Connection(u32);
/// # impl Connection { async fn ping(&mut self) -> io::Result<u32> {
/// #     self.0 += 1;
/// #     if self.0 < 2 { Err(io::ErrorKind::ConnectionRefused.into()) } else { Ok(self.0) }
/// # } }
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), staunch_core::BoxError> {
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
pub struct Attempts<'a, P, C, T, E>(Course<&'a P, C, T, E>);

impl<P: Steps, C: Classifier<T, E> + Clone, T, E> Attempts<'_, P, C, T, E> {
    /// The number of the attempt that [`run`](Self::run) makes next, from 1.
    pub fn number(&self) -> u32 {
        self.0.attempts().saturating_add(1)
    }

    /// Runs one attempt. Breaks with the call's outcome, or waits out the delay and continues.
    /// If the attempt is refused, `attempt` is dropped without being polled.
    pub async fn run(
        self,
        attempt: impl Future<Output = Result<T, E>>,
    ) -> ControlFlow<Result<T, Error<E>>, Self> {
        let mut run = pin!(Run::new(self.0, Once(Some(attempt))));
        if let Some(outcome) = poll_fn(|cx| run.as_mut().poll_attempt(cx)).await {
            return ControlFlow::Break(outcome.map_err(|boxed| *boxed));
        }
        let mut course = run.take_course();
        poll_fn(|cx| course.poll_pause(cx)).await;
        ControlFlow::Continue(Self(course))
    }
}

/// One attempt of a loop that the caller drives.
struct Once<F>(Option<F>);

impl<T, E, F: Future<Output = Result<T, E>>> Work for Once<F> {
    type Value = T;
    type Error = E;
    type Future = F;

    const CAN_OVERLAP: bool = false;

    fn start(&mut self, _: bool, _: impl FnOnce() -> Attempt) -> F {
        self.0.take().expect("`poll_attempt` starts one attempt, and no hedge")
    }
}

/// Gives a policy type the methods of [`Call`], so that a call can start with any of them.
#[doc(hidden)]
#[macro_export]
macro_rules! call_methods {
    () => {
        /// Runs `work`, once for each attempt. What may have taken effect is never repeated.
        #[inline]
        pub fn call<T, E, F, Fut>(
            &self,
            work: F,
        ) -> $crate::Calling<'_, impl Future<Output = Result<T, $crate::Error<E>>>>
        where
            F: FnMut() -> Fut,
            Fut: Future<Output = Result<T, E>>,
            E: $crate::Classify,
        {
            $crate::Call::new(self).call(work)
        }

        /// As [`call`](Self::call), and `work` is told of its attempt.
        #[inline]
        pub fn call_with<T, E, F, Fut>(
            &self,
            work: F,
        ) -> $crate::Calling<'_, impl Future<Output = Result<T, $crate::Error<E>>>>
        where
            F: FnMut($crate::Attempt) -> Fut,
            Fut: Future<Output = Result<T, E>>,
            E: $crate::Classify,
        {
            $crate::Call::new(self).call_with(work)
        }

        /// Lets you write the loop, for attempts that borrow something mutably.
        pub fn attempts<T, E>(&self) -> $crate::Attempts<'_, Self, ::staunch_core::ByClass, T, E> {
            $crate::Call::new(self).attempts()
        }

        /// Starts a call that is safe to run twice. Failures that may have taken effect are then
        /// retried too, and the call can be hedged.
        #[inline]
        pub fn idempotent(&self) -> $crate::Call<'_, Self> {
            $crate::Call::new(self).idempotent()
        }

        /// Starts a call whose whole results `classifier` classes, so that an `Ok` can be a failure.
        #[inline]
        pub fn classify<C>(&self, classifier: C) -> $crate::Call<'_, Self, C> {
            $crate::Call::new(self).classify(classifier)
        }

        /// Starts a call whose errors a function classes.
        #[inline]
        pub fn classify_err<E, F: Fn(&E) -> $crate::Class>(
            &self,
            classify: F,
        ) -> $crate::Call<'_, Self, ::staunch_core::ByError<F>> {
            $crate::Call::new(self).classify_err(classify)
        }

        /// Starts a call whose errors' own text goes into its events.
        pub fn log_error_text(
            &self,
        ) -> $crate::Call<'_, Self, ::staunch_core::WithText<::staunch_core::ByClass>> {
            $crate::Call::new(self).log_error_text()
        }
    };
}
