//! Looking for a value until it is ready.

use std::time::Duration;

use staunch_core::{
    ByClass, Classifier, Classify, Deadline, Error, NestedCalls, Stop, deadline::within_current,
};
use tokio::time::{Instant, sleep};

use super::may_call_again;
use crate::{Backoff, Call, Calling, Gates, Jitter};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// Even a poll with no time gets this long for one look.
const FIRST_LOOK: Duration = Duration::from_secs(1);

/// A poll that is being described. Get one from [`Call::poll`].
#[derive(Debug)]
#[must_use = "nothing runs until `call` is awaited"]
pub struct Polling<'a, G: Gates, C = ByClass> {
    call: Call<'a, G, C>,
    within: Duration,
    pauses: Backoff,
}

impl<'a, G: Gates, C> Call<'a, G, C> {
    /// Starts a call that looks for a value until it is ready, for at most `within`.
    ///
    /// Each look is a call of the policy, and `None` is a healthy answer. The poll outlasts a look
    /// that gives up, unless its failure must not be retried. It ends with [`Stop::NotReady`], or
    /// with the error of its last look.
    ///
    /// ```
    /// use staunch::retry;
    /// # use std::{io, time::Duration};
    /// # async fn report_url() -> io::Result<Option<String>> { Ok(Some(String::new())) }
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
    /// let url = retry().idempotent().poll(Duration::from_secs(60)).call(report_url).await?;
    /// # Ok(()) }
    /// ```
    pub fn poll(self, within: Duration) -> Polling<'a, G, C> {
        let pauses = Backoff::exponential(Duration::from_millis(50)).factor(1.5);
        let pauses = pauses.max(Duration::from_secs(5)).jitter(Jitter::Proportional);
        Polling { call: self, within, pauses }
    }
}

impl<'a, G: Gates, C> Polling<'a, G, C> {
    /// Pauses this long between looks. By default the pause grows from 50 ms to 5 s.
    pub fn every(self, pause: Duration) -> Self {
        Self { pauses: Backoff::constant(pause).jitter(Jitter::None), ..self }
    }

    /// Runs `look` until it gives `Some`.
    pub fn call<T, E, Fut>(
        self,
        look: impl FnMut() -> Fut,
    ) -> Calling<'a, impl Future<Output = Result<T, Error<E>>>>
    where
        Fut: Future<Output = Result<Option<T>, E>>,
        C: Classifier<Option<T>, E> + Clone,
    {
        let events = self.call.engine.events();
        Calling {
            run: async move { Deadline::after(self.within.max(FIRST_LOOK)).scope(self.run(look)).await },
            events,
        }
    }

    async fn run<T, E, Fut>(self, mut look: impl FnMut() -> Fut) -> Result<T, Error<E>>
    where
        Fut: Future<Output = Result<Option<T>, E>>,
        C: Classifier<Option<T>, E> + Clone,
    {
        let end = Deadline::current().child(self.within);
        let (mut pauses, mut in_doubt) = (self.pauses.delays(), false);
        loop {
            let began = Instant::now();
            let (outcome, nested) = NestedCalls::contain(self.call.clone().call(&mut look)).await;
            let mut error = match outcome {
                Ok(Some(value)) => return Ok(value),
                Ok(None) => Error::from(Stop::NotReady),
                Err(error) => error,
            };
            in_doubt |= error.may_have_taken_effect();
            let pause = pauses.next().unwrap_or_default().max(SHORTEST_PAUSE);
            if may_call_again(&error, self.call.idempotent)
                && let Some(pause) = self.fit(&end, pause, error.retry_after(), began.elapsed())
            {
                match within_current(sleep(pause)).await {
                    Ok(()) => continue,
                    Err(reason) => {
                        let failure = error.failure();
                        error = Error::stopped(reason, error.into_last(), failure);
                    }
                }
            }
            NestedCalls::report_failure(nested.gave_up || error.failure().given_up, in_doubt);
            return Err(error.also_in_doubt(in_doubt));
        }
    }

    /// Shortens the last pause, so that a look fits in just before the end. `None` if none does.
    fn fit(
        &self,
        end: &Deadline,
        pause: Duration,
        hint: Option<Duration>,
        took: Duration,
    ) -> Option<Duration> {
        let left = end.remaining().unwrap_or(Duration::MAX);
        let for_look =
            (self.within / 20).min(Duration::from_millis(250)).max(took.min(self.within / 4));
        let longest = left.checked_sub(for_look).filter(|it| *it >= SHORTEST_PAUSE)?;
        let hint = hint.unwrap_or_default();
        (hint <= longest).then(|| pause.clamp(hint, longest))
    }
}
