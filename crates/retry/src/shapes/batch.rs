//! A batch whose items fail separately.

use std::{ops::ControlFlow, sync::Arc};

use staunch_core::{
    ByClass, Class, Classifier, Classify, Error, Failure, Kind, NestedCalls, Stop, nested::Sign,
};

use super::may_try_again;
use crate::{Call, Calling, Gates};

/// What became of one item of a [batch](Call::batch). The items of a request that failed as a whole
/// share its error.
#[derive(Debug)]
pub enum ItemOutcome<T, E> {
    /// It succeeded.
    Done(T),
    /// It had no effect.
    Failed(Error<Arc<E>>),
    /// It may have taken effect.
    InDoubt(Error<Arc<E>>),
}

impl<T, E> ItemOutcome<T, E> {
    /// The same as a `Result`.
    ///
    /// # Errors
    /// The item failed, or is in doubt.
    pub fn into_result(self) -> Result<T, Error<Arc<E>>> {
        match self {
            Self::Done(value) => Ok(value),
            Self::Failed(error) | Self::InDoubt(error) => Err(error),
        }
    }

    fn of_error(error: Error<Arc<E>>) -> Self {
        if error.may_have_taken_effect() { Self::InDoubt(error) } else { Self::Failed(error) }
    }
}

impl<'a, G: Gates, C> Call<'a, G, C> {
    /// Sends `items`, and then again those that failed and may be retried. The outcomes are in the
    /// order of `items`.
    ///
    /// `send` gives one result for each item, in order, or an error for the whole request. Each
    /// sending is one attempt.
    ///
    /// ```
    /// use staunch::{ItemOutcome, retry};
    /// # use std::io;
    /// # async fn put(rows: Vec<u32>) -> io::Result<Vec<io::Result<u32>>> { Ok(rows.into_iter().map(Ok).collect()) }
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// for outcome in retry().batch([1, 2, 3], put).await {
    ///     match outcome {
    ///         ItemOutcome::Done(id) => println!("stored as {id}"),
    ///         ItemOutcome::Failed(error) => println!("not stored: {error}"),
    ///         ItemOutcome::InDoubt(error) => println!("look it up: {error}"),
    ///     }
    /// }
    /// # }
    /// ```
    ///
    /// # Cancel safety
    /// If the future is dropped, any item may have taken effect.
    pub fn batch<I: Clone, T, E, Fut>(
        self,
        items: impl IntoIterator<Item = I>,
        mut send: impl FnMut(Vec<I>) -> Fut,
    ) -> Calling<'a, impl Future<Output = Vec<ItemOutcome<T, E>>>>
    where
        Fut: Future<Output = Result<Vec<Result<T, E>>, E>>,
        C: Classifier<(), E>,
    {
        let Self { engine, classifier, idempotent } = self;
        let unsent = |(index, item)| Pending { index, item, last: None, in_doubt: false };
        let pending = Vec::from_iter(items.into_iter().enumerate().map(unsent));
        let mut batch =
            Batch { pending, ended: Vec::new(), classifier, idempotent, is_unanswered: false };
        let run = async move {
            let mut call = engine.new_call(idempotent);
            while !batch.pending.is_empty() {
                let attempt = batch.attempt(&mut send, call.proof());
                match call.attempt_once(ByClass, attempt).await {
                    ControlFlow::Continue(rest) => call = rest,
                    ControlFlow::Break(outcome) => return batch.finish(outcome.err()),
                }
            }
            batch.finish(None)
        };
        Calling { run, events: engine.events() }
    }
}

struct Batch<I, T, E, C> {
    pending: Vec<Pending<I, E>>,
    ended: Vec<(usize, ItemOutcome<T, E>)>,
    classifier: C,
    idempotent: bool,
    /// Whether the latest sending has had no reply.
    is_unanswered: bool,
}

struct Pending<I, E> {
    index: usize,
    item: I,
    last: Option<Classed<Arc<E>>>,
    /// Whether any of its sendings may have taken effect.
    in_doubt: bool,
}

/// An error, with what the classifier made of it.
#[derive(Clone)]
struct Classed<E> {
    error: E,
    failure: Failure,
    kind: Option<Kind>,
}

impl<E> Classify for Classed<E> {
    fn class(&self) -> Class {
        self.failure.class
    }

    fn failure(&self) -> Failure {
        self.failure
    }

    fn kind(&self) -> Option<Kind> {
        self.kind
    }
}

impl<I: Clone, T, E, C: Classifier<(), E>> Batch<I, T, E, C> {
    /// Sends what is pending. It fails if the request does, or if some items are still pending.
    async fn attempt<Fut>(
        &mut self,
        send: &mut impl FnMut(Vec<I>) -> Fut,
        note_answer: impl FnOnce(),
    ) -> Result<(), Classed<()>>
    where
        Fut: Future<Output = Result<Vec<Result<T, E>>, E>>,
    {
        self.note_cut_off();
        self.is_unanswered = true;
        let items = self.pending.iter().map(|it| it.item.clone()).collect();
        let (reply, nested) = NestedCalls::observe(async { send(items).await }).await;
        self.is_unanswered = false;
        let results = match reply {
            Ok(results) if results.len() == self.pending.len() => results,
            Ok(_) => {
                let reason = Stop::WrongResultCount;
                let ended = self
                    .pending
                    .drain(..)
                    .map(|it| (it.index, ItemOutcome::of_error(reason.into())));
                self.ended.extend(ended);
                return Err(Classed { error: (), failure: reason.failure(), kind: None });
            }
            Err(error) => {
                let classed = self.classify(error, nested);
                self.pending.iter_mut().for_each(|it| it.fail(classed.clone()));
                return Err(Classed { error: (), failure: classed.failure, kind: classed.kind });
            }
        };
        for (mut pending, result) in std::mem::take(&mut self.pending).into_iter().zip(results) {
            match result {
                Ok(value) => self.ended.push((pending.index, ItemOutcome::Done(value))),
                Err(error) => {
                    let classed = self.classify(error, nested);
                    let failure = classed.failure;
                    pending.fail(classed);
                    if may_try_again(failure, self.idempotent) && !failure.given_up {
                        self.pending.push(pending);
                    } else {
                        self.ended.push(pending.end(None));
                    }
                }
            }
        }
        // The longest hint holds for all.
        let errors = self.pending.iter().filter_map(|it| it.last.as_ref());
        let Some(worst) =
            errors.max_by_key(|it| (it.class().retry_after(), it.class() != Class::Conflict))
        else {
            return Ok(());
        };
        // A service that does some of the items is not down.
        let failure = if self.has_done_any() { worst.failure.local() } else { worst.failure };
        self.has_done_any().then(note_answer);
        Err(Classed { error: (), failure, kind: worst.kind })
    }

    fn classify(&self, error: E, nested: NestedCalls) -> Classed<Arc<E>> {
        let result = Err(error);
        let mut failure = self.classifier.classify(&result).unwrap_or(Class::Permanent.into());
        nested.add_to(&mut failure);
        let kind = self.classifier.kind(&result);
        let Err(error) = result else { unreachable!("it was made an `Err` above") };
        Classed { error: Arc::new(error), failure, kind }
    }

    fn has_done_any(&self) -> bool {
        self.ended.iter().any(|(_, outcome)| matches!(outcome, ItemOutcome::Done(_)))
    }

    fn note_cut_off(&mut self) {
        if self.is_unanswered {
            self.pending.iter_mut().for_each(|it| it.in_doubt = true);
        }
    }

    /// `ending` is the call's error, which ends the items that are still pending.
    fn finish(mut self, ending: Option<Error<Classed<()>>>) -> Vec<ItemOutcome<T, E>> {
        self.note_cut_off();
        if self.has_done_any() {
            if self.idempotent { Sign::Acted } else { Sign::Succeeded }.report();
        }
        let mut ended = self.ended;
        ended.extend(self.pending.into_iter().map(|it| it.end(ending.as_ref())));
        ended.sort_unstable_by_key(|(index, _)| *index);
        let outcomes = Vec::from_iter(ended.into_iter().map(|(_, outcome)| outcome));
        NestedCalls::report_failure(
            false,
            outcomes.iter().any(|it| matches!(it, ItemOutcome::InDoubt(_))),
        );
        outcomes
    }
}

impl<I, E> Pending<I, E> {
    fn fail(&mut self, classed: Classed<Arc<E>>) {
        self.in_doubt |= classed.failure.may_have_taken_effect;
        self.last = Some(classed);
    }

    fn end<T>(self, ending: Option<&Error<Classed<()>>>) -> (usize, ItemOutcome<T, E>) {
        let error = match (ending, self.last) {
            (Some(Error::Stopped { reason, failure, cause, .. }), last) => {
                let mut failure = failure.in_doubt(self.in_doubt);
                failure.class = last.as_ref().map_or(failure.class, Classify::class);
                let error = Error::stopped(*reason, last.map(|it| it.error), failure);
                cause.clone().into_iter().fold(error, Error::with_cause)
            }
            (_, Some(last)) => Error::failed(last.error, last.failure.in_doubt(self.in_doubt)),
            (_, None) => unreachable!("only a call that is stopped leaves an item with no result"),
        };
        (self.index, ItemOutcome::of_error(error))
    }
}
