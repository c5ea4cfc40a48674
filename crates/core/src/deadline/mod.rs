//! How long the caller will wait.

pub(crate) mod ambient;
mod bounded;
mod scope;
mod tokens;

use std::time::Duration;

pub use bounded::Bounded;
pub use scope::{Run, Scope};
use tokens::Tokens;
use tokio::{task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{
    Stop,
    internal::{Alarm, earlier, later},
};

/// The time by which work must end, and the tokens that can end it sooner.
///
/// A deadline is a plain value. [`scope`](Self::scope) makes it current for a future, and every
/// policy inside then obeys it. The current deadline does not cross `tokio::spawn` or tower's
/// `Buffer`: use [`spawn`](Self::spawn), or scope it again.
///
/// ```
/// use staunch::{Deadline, Stop};
/// # use std::time::Duration;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// let outcome = Deadline::after(Duration::from_secs(1)).run(async {
///     let child = Deadline::current().child(Duration::from_secs(5));
///     assert_eq!(child.remaining(), Some(Duration::from_secs(1)));
///     std::future::pending::<()>().await
/// });
/// assert_eq!(outcome.await, Err(Stop::DeadlineExceeded));
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Deadline {
    at: Option<Instant>,
    tokens: Tokens,
}

impl Deadline {
    /// No time limit.
    #[inline]
    pub fn never() -> Self {
        Self::default()
    }

    /// This long from now. A time too distant for the clock is no limit.
    pub fn after(timeout: Duration) -> Self {
        Self::never().child(timeout)
    }

    /// At this instant, tokio's or the standard library's.
    pub fn at(instant: impl Into<Instant>) -> Self {
        Self::never().until(instant)
    }

    /// The deadline in scope, or [`never`](Self::never) if there is none. Inside a policy's
    /// attempt, it is that attempt's deadline.
    #[inline]
    pub fn current() -> Self {
        ambient::current()
    }

    /// Also ends when `token` is cancelled.
    #[must_use]
    pub fn with_token(self, token: CancellationToken) -> Self {
        Self { at: self.at, tokens: self.tokens.with(token) }
    }

    /// A deadline that ends after `timeout`, or when this one does.
    #[must_use]
    pub fn child(&self, timeout: Duration) -> Self {
        let at = earlier(self.at, later(Instant::now(), timeout));
        Self { at, tokens: self.tokens.clone() }
    }

    /// A deadline that ends at `instant`, or when this one does.
    #[must_use]
    pub fn until(&self, instant: impl Into<Instant>) -> Self {
        Self { at: earlier(self.at, Some(instant.into())), tokens: self.tokens.clone() }
    }

    /// When the time runs out, if it does.
    #[inline]
    pub fn instant(&self) -> Option<Instant> {
        self.at
    }

    /// The time left, which is zero once the deadline has ended. `None` if there is no limit.
    pub fn remaining(&self) -> Option<Duration> {
        if self.is_cancelled() {
            return Some(Duration::ZERO);
        }
        Some(self.at?.saturating_duration_since(Instant::now()))
    }

    /// Whether one of its tokens has been cancelled.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.tokens.as_slice().iter().any(CancellationToken::is_cancelled)
    }

    /// Whether it can end at all, by time or by token.
    #[inline]
    pub fn can_end(&self) -> bool {
        self.at.is_some() || !self.tokens.as_slice().is_empty()
    }

    /// Fails with [`Stop::Cancelled`] or [`Stop::DeadlineExceeded`] once the deadline has ended.
    #[inline]
    pub fn check(&self) -> Result<(), Stop> {
        if self.is_cancelled() {
            Err(Stop::Cancelled)
        } else if self.at.is_some_and(|at| at <= Instant::now()) {
            Err(Stop::DeadlineExceeded)
        } else {
            Ok(())
        }
    }

    /// Waits until the deadline ends, and says how it did.
    pub async fn ended(&self) -> Stop {
        let mut alarm = Alarm::default();
        std::future::poll_fn(|cx| alarm.poll(self.at, self, cx)).await
    }

    /// Makes this the current deadline while `future` runs, without cutting it off.
    /// An enclosing deadline still holds.
    pub fn scope<F: IntoFuture>(&self, future: F) -> Scope<F::IntoFuture> {
        Scope::inside_current(self.clone(), future.into_future())
    }

    /// Like [`scope`](Self::scope), but an enclosing deadline does not hold. This is for clean-up
    /// that must happen even though the caller has run out of time.
    pub fn detach<F: IntoFuture>(&self, future: F) -> Scope<F::IntoFuture> {
        Scope::alone(self.clone(), future.into_future())
    }

    /// Like [`scope`](Self::scope), but drops `future` when the deadline ends. If it has already
    /// ended, `future` is never polled.
    pub fn run<F: IntoFuture>(&self, future: F) -> Run<F::IntoFuture> {
        Run::new(self.scope(future))
    }

    /// Spawns a task whose current deadline is this one, within the one that is current here.
    pub fn spawn<F>(&self, future: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        tokio::spawn(self.and(&Self::current()).detach(future))
    }

    /// Puts an `AsyncRead`, an `AsyncWrite` or a `Stream` under this deadline.
    pub fn bound<T>(&self, inner: T) -> Bounded<T> {
        Bounded::new(self.clone(), inner)
    }

    #[inline]
    pub(crate) fn tokens(&self) -> &[CancellationToken] {
        self.tokens.as_slice()
    }

    fn and(&self, other: &Self) -> Self {
        Self { at: earlier(self.at, other.at), tokens: self.tokens.and(&other.tokens) }
    }
}

/// Runs `future` under the current deadline, and drops it when that ends.
///
/// The deadline is the one that is current when the result is first polled.
pub fn within_current<F: IntoFuture>(future: F) -> Run<F::IntoFuture> {
    Deadline::never().run(future)
}
