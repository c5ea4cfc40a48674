//! A value that many calls share, and that is fetched again when the server refuses it.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use staunch_core::{BoxError, Deadline};
use tokio::{sync::watch, time::Instant};

const TIME_LIMIT: Duration = Duration::from_secs(30);
/// So that credentials which are always refused do not flood whoever issues them, the hook runs at
/// most `BURST` times in a row, and then once in each `PERIOD`.
const BURST: u32 = 3;
const PERIOD: Duration = Duration::from_secs(2);

/// A token, or any value that goes stale, with the async hook that fetches it. Clones share it.
///
/// When an attempt gets a 401, the hook runs, and the call tries once more. Calls that are refused
/// together share one run of the hook, which goes on even if they are dropped.
///
/// ```
/// use staunch::{Refresh, retry};
/// # use std::io;
/// # async fn log_in() -> io::Result<String> { Ok("secret".into()) }
/// # async fn orders(token: String) -> io::Result<u32> { Ok(1) }
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
/// let token = Refresh::new(log_in);
/// let orders = retry().refreshing(&token).call(|token| orders(token)).await?;
/// # Ok(()) }
/// ```
pub struct Refresh<V>(Arc<Shared<V>>);

struct Shared<V> {
    hook: Box<dyn Fn() -> BoxFuture<'static, Result<V, BoxError>> + Send + Sync>,
    state: watch::Sender<State<V>>,
}

struct State<V> {
    value: Option<V>,
    version: Version,
    is_running: bool,
    /// Why the latest run failed, if it did.
    error: Option<Arc<BoxError>>,
    /// When a whole burst of runs will be allowed again.
    rested_at: Option<Instant>,
}

/// How many values have been fetched.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Version(u64);

impl<V: Clone + Send + Sync + 'static> Refresh<V> {
    /// `hook` gets 30 s. Its first run is when the first call needs the value.
    pub fn new<F, E>(hook: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<V, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let state = State {
            value: None,
            version: Version(0),
            is_running: false,
            error: None,
            rested_at: None,
        };
        let hook = Box::new(move || hook().map_err(|error: E| error.into()).boxed());
        Self(Arc::new(Shared { hook, state: watch::Sender::new(state) }))
    }

    /// Uses `value` until it is refused. For a hook that keeps its result elsewhere, give `()`.
    #[must_use]
    pub fn starting_with(self, value: V) -> Self {
        self.0.state.send_modify(|state| state.value = Some(value));
        self
    }

    /// The value, once any run of the hook has ended. It must be newer than one that was `refused`.
    pub(super) async fn get(
        &self,
        refused: Option<Version>,
    ) -> Result<(V, Version), Arc<BoxError>> {
        if self.0.state.borrow().value.is_none() {
            self.replace(Version(0));
        }
        let mut changes = self.0.state.subscribe();
        let state = changes.wait_for(|state| !state.is_running).await;
        let state = state.expect("`self` holds the sender");
        match &state.value {
            Some(value) if refused != Some(state.version) => Ok((value.clone(), state.version)),
            _ => Err(state.error.clone().unwrap_or_else(|| failed("it was stopped"))),
        }
    }

    /// Runs the hook, unless `refused` is being replaced already. False if no newer value will come.
    pub(super) fn replace(&self, refused: Version) -> bool {
        let mut is_in_hand = false;
        let starts = self.0.state.send_if_modified(|state| {
            is_in_hand = state.is_running || state.version != refused;
            let now = Instant::now();
            let rested_at = state.rested_at.map_or(now, |at| at.max(now)) + PERIOD;
            let starts = !is_in_hand && rested_at <= now + PERIOD * BURST;
            if starts {
                (state.is_running, state.rested_at) = (true, Some(rested_at));
            }
            starts
        });
        if starts {
            tokio::spawn(Running(self.0.clone()).finish());
        }
        starts || is_in_hand
    }
}

/// A run of the hook. Dropping it lets the waiters go, even after a panic.
struct Running<V>(Arc<Shared<V>>);

impl<V> Running<V> {
    async fn finish(self) {
        self.0.state.send_modify(|state| state.error = None);
        let fetched = Deadline::after(TIME_LIMIT).run(async { (self.0.hook)().await }).await;
        self.0.state.send_modify(|state| match fetched {
            Ok(Ok(value)) => {
                (state.value, state.version) = (Some(value), Version(state.version.0 + 1))
            }
            Ok(Err(error)) => state.error = Some(failed(error)),
            Err(stop) => state.error = Some(failed(stop)),
        });
    }
}

impl<V> Drop for Running<V> {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| state.is_running = false);
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the refresh failed: {0}")]
struct Failed(#[source] BoxError);

fn failed(why: impl Into<BoxError>) -> Arc<BoxError> {
    Arc::new(Box::new(Failed(why.into())))
}

impl<V> Clone for Refresh<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The value is a secret.
impl<V> fmt::Debug for Refresh<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refresh").finish_non_exhaustive()
    }
}
