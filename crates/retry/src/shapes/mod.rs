//! Calls that are more than one request and its reply. Each drives the one attempt loop.

mod batch;
mod poll;
mod refresh;
mod refreshing;
mod stream;

use std::time::Duration;

pub use batch::ItemOutcome;
pub use poll::Polling;
pub use refresh::Refresh;
pub use refreshing::Refreshing;
use staunch_core::{ByClass, Class, Classifier, Classify, Deadline, Error, Failure, Kind};
pub use stream::Streaming;

use crate::{Calling, Engine, Gates};

impl<G: Gates> Engine<G> {
    /// Starts a call that looks for a value until it is ready. See [`Call::poll`](crate::Call::poll).
    pub fn poll(&self, within: Duration) -> Polling<'_, G> {
        self.classify(ByClass).poll(within)
    }

    /// Starts a stream that is opened again when it breaks. See [`Streaming`].
    pub fn stream(&self) -> Streaming<G> {
        self.classify(ByClass).stream()
    }

    /// Starts a call that needs a token. See [`Refresh`].
    pub fn refreshing<'a, V, E>(
        &'a self,
        refresh: &'a Refresh<V>,
    ) -> Refreshing<'a, G, ByClass, V, E> {
        self.classify(ByClass).refreshing(refresh)
    }

    /// Sends items that fail separately. See [`Call::batch`](crate::Call::batch).
    pub fn batch<I: Clone, T, E: Classify, Fut>(
        &self,
        items: impl IntoIterator<Item = I>,
        send: impl FnMut(Vec<I>) -> Fut,
    ) -> Calling<'_, impl Future<Output = Vec<ItemOutcome<T, E>>>>
    where
        Fut: Future<Output = Result<Vec<Result<T, E>>, E>>,
    {
        self.classify(ByClass).batch(items, send)
    }
}

/// Whether what failed so may be tried again at all, now or later.
fn may_try_again(failure: Failure, idempotent: bool) -> bool {
    !matches!(failure.class, Class::Permanent | Class::Broken)
        && !failure.retry_forbidden
        && (idempotent || !failure.may_have_taken_effect)
}

/// Whether a call that gave up may be followed by another.
fn may_call_again<E>(error: &Error<E>, idempotent: bool) -> bool {
    may_try_again(error.failure(), idempotent) && Deadline::current().check().is_ok()
}

/// A classifier, with a function that changes what it finds.
struct Amended<'a, C, F>(&'a C, F);

impl<C, F: Clone> Clone for Amended<'_, C, F> {
    fn clone(&self) -> Self {
        Self(self.0, self.1.clone())
    }
}

impl<T, E, C: Classifier<T, E>, F: Fn(Option<Failure>) -> Option<Failure>> Classifier<T, E>
    for Amended<'_, C, F>
{
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        self.1(self.0.classify(result))
    }

    fn reached_service(&self, value: &T) -> bool {
        self.0.reached_service(value)
    }

    fn kind(&self, result: &Result<T, E>) -> Option<Kind> {
        self.0.kind(result)
    }

    fn text(&self, result: &Result<T, E>) -> Option<String> {
        self.0.text(result)
    }
}
