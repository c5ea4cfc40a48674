//! A stream that is opened again when it breaks.

use std::{fmt, future::ready, ops::ControlFlow, pin::Pin, time::Duration};

use futures_util::{
    Stream, StreamExt,
    stream::{Peekable, unfold},
};
use staunch_core::{
    ByClass, Class, Classifier, Classify, Deadline, Error, Failure, NestedCalls, Stop,
    deadline::within_current,
};
use tokio::time::{Instant, sleep, timeout};

use super::{Amended, may_call_again};
use crate::{Backoff, Call, Delays, Gates, Jitter, engine::CallState};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Many servers accept a stream and then fail it. One that lasts this long counts as open.
const SETTLING: Duration = Duration::from_secs(1);
/// A stream with an end that gives this many items is at work, however soon it breaks.
const ENOUGH_ITEMS: u32 = 16;

/// A stream that is being described. Get one from `policy.stream()`.
///
/// Each opening is a call of the policy, and is taken to be safe to repeat. An item starts the
/// attempts and the backoff afresh. The stream gives at most one error, and then ends.
///
/// ```
/// use staunch::retry;
/// # use {futures_util::{Stream, StreamExt, stream}, std::io};
/// # async fn rows_after(id: u32) -> io::Result<impl Stream<Item = io::Result<u32>>> {
/// #     Ok(stream::iter((id + 1..4).map(Ok)))
/// # }
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
/// let mut rows = retry().stream().resume(|last| rows_after(last.unwrap_or(0)));
/// while let Some(row) = rows.next().await {
///     println!("{}", row?);
/// }
/// # Ok(()) }
/// ```
///
/// # Cancel safety
/// A `next()` that is dropped loses no item.
#[must_use = "nothing is opened until the stream from `resume` is read"]
pub struct Streaming<G, C = ByClass> {
    /// Never begun: each opening is another like it.
    call: CallState<G, (), ()>,
    classifier: C,
    idle_timeout: Option<Duration>,
    is_endless: bool,
}

impl<G: Gates, C> Call<'_, G, C> {
    /// Starts a stream that is opened again when it breaks. See [`Streaming`].
    pub fn stream(self) -> Streaming<G, C> {
        let call = self.engine.new_call(true);
        Streaming { call, classifier: self.classifier, idle_timeout: None, is_endless: false }
    }
}

impl<G: Gates, C> Streaming<G, C> {
    /// Opens the stream again if a reader has waited this long for an item. The default is 60 s, and
    /// no limit for a stream that goes on [`forever`](Self::forever), which may well be quiet.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: Some(timeout), ..self }
    }

    /// For a subscription: opens it again when it ends too, and outlasts any outage, with pauses
    /// that grow to 30 s. Only a deadline, or a failure that must not be retried, ends it.
    pub fn forever(self) -> Self {
        Self { is_endless: true, ..self }
    }

    /// `open` is given the last item, if there has been one, and opens the stream just after it.
    pub fn resume<T: Clone, E, S, Fut, Open>(
        self,
        open: Open,
    ) -> impl Stream<Item = Result<T, Error<E>>> + Unpin
    where
        Open: FnMut(Option<T>) -> Fut,
        Fut: Future<Output = Result<S, E>>,
        S: Stream<Item = Result<T, E>>,
        C: Classifier<(), E>,
    {
        self.resume_by(T::clone, open)
    }

    /// As [`resume`](Self::resume), but keeps only the `position` of each item, such as its ID.
    pub fn resume_by<T, P: Clone, E, S, Fut, Position, Open>(
        self,
        position: Position,
        open: Open,
    ) -> impl Stream<Item = Result<T, Error<E>>> + Unpin
    where
        Position: FnMut(&T) -> P,
        Open: FnMut(Option<P>) -> Fut,
        Fut: Future<Output = Result<S, E>>,
        S: Stream<Item = Result<T, E>>,
        C: Classifier<(), E>,
    {
        let stalls = Stalls { is_endless: self.is_endless, ..Stalls::default() };
        let reader = Reader { settings: self, open, last: None, stream: None, stalls };
        let items = unfold(Some(Box::new((reader, position))), |state| async move {
            let mut state = state?;
            let (reader, position) = &mut *state;
            let item = reader.next().await.transpose()?;
            reader.last = item.as_ref().ok().map(position);
            let rest = item.is_ok().then_some(state);
            Some((item, rest))
        });
        Box::pin(items.fuse())
    }
}

impl<G, C> fmt::Debug for Streaming<G, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streaming").finish_non_exhaustive()
    }
}

struct Reader<G, C, Open, P, S: Stream> {
    settings: Streaming<G, C>,
    open: Open,
    last: Option<P>,
    stream: Option<Pin<Box<Peekable<S>>>>,
    stalls: Stalls,
}

/// How the latest streams have fared.
#[derive(Default)]
struct Stalls {
    is_endless: bool,
    /// The streams that have broken since the last item.
    count: u32,
    pauses: Option<Delays>,
    /// When the latest stream was opened, and how many items it has given.
    opened: Option<Instant>,
    items: u32,
}

impl<G: Gates, C, Open, P: Clone, S, T, E, Fut> Reader<G, C, Open, P, S>
where
    Open: FnMut(Option<P>) -> Fut,
    Fut: Future<Output = Result<S, E>>,
    S: Stream<Item = Result<T, E>>,
    C: Classifier<(), E>,
{
    async fn next(&mut self) -> Result<Option<T>, Error<E>> {
        let Streaming { is_endless, idle_timeout, .. } = self.settings;
        let idle_timeout =
            idle_timeout.unwrap_or(if is_endless { Duration::MAX } else { IDLE_TIMEOUT });
        loop {
            let Some(stream) = &mut self.stream else {
                Box::pin(self.reopen(None)).await?;
                continue;
            };
            let read = within_current(timeout(idle_timeout, stream.next())).await?;
            let error = match read {
                Ok(Some(Ok(item))) => {
                    self.stalls.count = 0;
                    self.stalls.items = self.stalls.items.saturating_add(1);
                    return Ok(Some(item));
                }
                Ok(Some(Err(error))) => Some(error),
                Ok(None) if !is_endless => return Ok(None),
                Ok(None) | Err(_) => None,
            };
            self.stream = None;
            self.stalls.count = self.stalls.count.saturating_add(1);
            let attempts = self.settings.call.most_attempts(Class::Uncertain);
            if error.is_none() && !is_endless && self.stalls.count >= attempts {
                let reason = Stop::AttemptTimedOut;
                return Err(Error::stopped(reason, None, reason.failure().given_up()));
            }
            // After a steady stream, an error gets only the policy's own delay.
            if !self.stalls.end_stream() || error.is_none() {
                self.stalls.pause(None).await?;
            }
            Box::pin(self.reopen(error)).await?;
        }
    }

    /// Makes one call, or for an endless stream as many as it takes.
    async fn reopen(&mut self, mut broke_with: Option<E>) -> Result<(), Error<E>> {
        loop {
            let mut opens = 0;
            let (outcome, nested) =
                NestedCalls::contain(self.call(broke_with.take(), &mut opens)).await;
            let spent = self.stalls.count.saturating_add(opens.max(1));
            match outcome {
                Ok(()) => return Ok(()),
                Err(error) if self.settings.is_endless && may_call_again(&error, true) => {
                    self.stalls.pause(error.retry_after()).await?;
                }
                // The reader may have used the call's time up, by dropping `next()` for a while.
                Err(error)
                    if error.reason() == Some(Stop::DeadlineExceeded)
                        && may_call_again(&error, true)
                        && spent < self.settings.call.most_attempts(error.class()) =>
                {
                    self.stalls.count = spent;
                    self.stalls.pause(error.retry_after()).await?;
                }
                Err(error) => {
                    nested.report();
                    return Err(error);
                }
            }
        }
    }

    /// The error that broke the last stream is the call's first attempt, so that the attempt loop
    /// decides what follows it.
    async fn call(&mut self, broke_with: Option<E>, opens: &mut u32) -> Result<(), Error<E>> {
        let Self { settings, open, last, stream, stalls } = self;
        let spent =
            if settings.is_endless { 0 } else { stalls.count - u32::from(broke_with.is_some()) };
        let (call, caller) = (settings.call.another().after_attempts(spent), Deadline::current());
        let local = |failure: Option<Failure>| failure.map(Failure::local);
        let mut next = match broke_with {
            // The stream did open, so the breaker has had its answer.
            Some(error) => {
                call.attempt_once(Amended(&settings.classifier, local), ready(Err(error))).await
            }
            None => ControlFlow::Continue(call),
        };
        loop {
            let call = match next {
                ControlFlow::Continue(call) => call,
                ControlFlow::Break(outcome) => return outcome,
            };
            let attempt = async {
                *opens = opens.saturating_add(1);
                // A server that is told of the attempt's time limit would end the stream at it.
                let opened = caller.detach(async { open(last.clone()).await }).await?;
                stalls.opened = Some(Instant::now());
                let mut opened = Box::pin(opened.peekable());
                let half_time = Deadline::current().remaining().map(|left| left / 2);
                let settling = [half_time, settings.idle_timeout]
                    .into_iter()
                    .flatten()
                    .fold(SETTLING, Duration::min);
                let first = caller.detach(opened.as_mut().next_if(Result::is_err));
                if let Ok(Some(Err(error))) = timeout(settling, first).await {
                    return Err(error);
                }
                *stream = Some(opened);
                Ok(())
            };
            next = call.attempt_once(Amended(&settings.classifier, |same| same), attempt).await;
        }
    }
}

impl Stalls {
    /// Returns whether the stream was steady. A server that greets and then fails gives items too.
    fn end_stream(&mut self) -> bool {
        let has_lasted = self.opened.is_some_and(|opened| opened.elapsed() >= SETTLING);
        let needed = match has_lasted {
            true => 1,
            false if self.is_endless => u32::MAX,
            false => ENOUGH_ITEMS,
        };
        let was_steady = std::mem::take(&mut self.items) >= needed;
        self.pauses.take_if(|_| was_steady);
        was_steady
    }

    /// The time for which the last stream stayed open counts towards the pause.
    async fn pause(&mut self, hint: Option<Duration>) -> Result<(), Stop> {
        let longest = if self.is_endless { Duration::from_secs(30) } else { SETTLING };
        let backoff = || Backoff::default().max(longest).jitter(Jitter::Equal).delays();
        let pause = self.pauses.get_or_insert_with(backoff).next().unwrap_or_default();
        let open_for = self.opened.take().map(|opened| opened.elapsed()).unwrap_or_default();
        within_current(sleep(pause.saturating_sub(open_for).max(hint.unwrap_or_default()))).await
    }
}
