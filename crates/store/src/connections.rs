//! Borrowing from an sqlx pool in a way that survives overload, silence and a change of primary.
//!
//! sqlx closes a connection if `acquire` is dropped while it opens or pings one, so callers that
//! time out in a queue destroy the pool's connections as fast as it makes them. And it waits with
//! no limit for a connection that comes back, so a silent socket keeps its place for good.
//!
//! 1. Callers queue here, where leaving costs nothing. No more of them than the pool has
//!    connections go on to `acquire`, which runs to its end even if its caller leaves.
//! 2. A connection that does not answer in time is closed, with the idle ones beside it.

use std::{
    ops::{Deref, DerefMut},
    pin::Pin,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use sqlx::{Database, Pool, pool::PoolConnection};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

/// How long a server has to answer a ping.
const SILENCE: Duration = Duration::from_secs(3);
/// A server that refuses writes gets at most one poolful of new connections in this time.
const REPLACEMENT_PERIOD: Duration = Duration::from_secs(1);

/// A pool, and the queue in front of it. Clones share both.
#[derive(Debug)]
pub struct Connections<DB: Database>(Arc<Shared<DB>>);

#[derive(Debug)]
struct Shared<DB: Database> {
    pool: Pool<DB>,
    places: Arc<Semaphore>,
    silence: Duration,
    /// When the present period began, and the connections that were replaced in it.
    replaced: Mutex<(Instant, u32)>,
}

/// A borrowed connection. Dropping it gives it back in the background.
#[derive(Debug)]
pub struct HeldConnection<DB: Database> {
    /// `None` only once it is being dropped.
    held: Option<(PoolConnection<DB>, OwnedSemaphorePermit)>,
    from: Connections<DB>,
    must_close: bool,
}

impl<DB: Database> Connections<DB> {
    /// For a database across a network.
    pub fn new(pool: Pool<DB>) -> Self {
        Self::with_silence(pool, SILENCE)
    }

    /// For a database in this process. It cannot fall silent, and may live only in a connection.
    pub fn embedded(pool: Pool<DB>) -> Self {
        Self::with_silence(pool, Duration::MAX)
    }

    fn with_silence(pool: Pool<DB>, silence: Duration) -> Self {
        let size = pool.options().get_max_connections() as usize;
        let places = Arc::new(Semaphore::new(size.min(Semaphore::MAX_PERMITS)));
        Self(Arc::new(Shared { pool, places, silence, replaced: Mutex::new((Instant::now(), 0)) }))
    }

    /// The pool itself.
    pub fn pool(&self) -> &Pool<DB> {
        &self.0.pool
    }

    /// Borrows a connection, waiting for at most the pool's `acquire_timeout`.
    ///
    /// # Errors
    /// The pool's own. Nothing has been sent.
    pub async fn acquire(&self) -> sqlx::Result<HeldConnection<DB>> {
        let acquire = async {
            let place = self.0.places.clone().acquire_owned().await;
            let (mut place, mut limit) =
                (place.map_err(|_| sqlx::Error::PoolClosed)?, self.0.silence);
            loop {
                match finish(self.clone().ask_pool(place, limit)).await {
                    Ok(outcome) => return outcome,
                    // The server may only be slow to wake, or others may have the whole pool.
                    Err(kept) => (place, limit) = (kept, limit.saturating_mul(2)),
                }
            }
        };
        let limit = self.0.pool.options().get_acquire_timeout();
        timeout(limit, acquire).await.unwrap_or(Err(sqlx::Error::PoolTimedOut))
    }

    /// Gives the place back if the pool has not answered within `limit`.
    async fn ask_pool(
        self,
        place: OwnedSemaphorePermit,
        limit: Duration,
    ) -> Result<sqlx::Result<HeldConnection<DB>>, OwnedSemaphorePermit> {
        let Ok(outcome) = timeout(limit, self.0.pool.acquire()).await else {
            self.close_idle();
            return Err(place);
        };
        let held = |connection| Some((connection, place));
        Ok(outcome.map(|it| HeldConnection { held: held(it), from: self, must_close: false }))
    }

    /// Whatever befell one connection has most likely befallen the others.
    fn close_idle(&self) {
        let idle = std::iter::from_fn(|| self.0.pool.try_acquire());
        idle.take(self.0.pool.num_idle()).for_each(|connection| drop(connection.detach()));
    }

    fn may_replace(&self) -> bool {
        let (since, count) = &mut *self.0.replaced.lock();
        if since.elapsed() >= REPLACEMENT_PERIOD {
            (*since, *count) = (Instant::now(), 0);
        }
        let may = *count < self.0.pool.options().get_max_connections();
        if may {
            *count += 1 + self.0.pool.num_idle() as u32;
        }
        may
    }
}

impl<DB: Database> Clone for Connections<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<DB: Database> HeldConnection<DB> {
    /// Closes the connection at once, without a word to the server.
    pub fn close(mut self) {
        self.must_close = true;
    }

    /// The server is no longer the primary. This connection is closed when it is dropped, and the
    /// idle ones now, so that the pool looks the address up again.
    pub fn leave_server(&mut self) {
        if !self.must_close && self.from.may_replace() {
            self.must_close = true;
            self.from.close_idle();
        }
    }
}

impl<DB: Database> Deref for HeldConnection<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &Self::Target {
        &self.held.as_ref().expect("only `drop` takes it").0
    }
}

impl<DB: Database> DerefMut for HeldConnection<DB> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.held.as_mut().expect("only `drop` takes it").0
    }
}

impl<DB: Database> Drop for HeldConnection<DB> {
    fn drop(&mut self) {
        let Some((mut connection, place)) = self.held.take() else { return };
        let Some(runtime) = Handle::try_current().ok().filter(|_| !self.must_close) else {
            return drop(connection.detach());
        };
        // This is what sqlx's own `Drop` spawns. Dropping it closes the connection.
        let (giving_back, from) = (connection.return_to_pool(), self.from.clone());
        runtime.spawn(async move {
            if timeout(from.0.silence, giving_back).await.is_err() {
                from.close_idle();
            }
            drop(place);
        });
    }
}

/// Runs `work`, and hands it to a task of its own if this is dropped first.
async fn finish<F: Future<Output: Send> + Send + 'static>(work: F) -> F::Output {
    struct Unfinished<F: Future<Output: Send> + Send + 'static>(Option<Pin<Box<F>>>);

    impl<F: Future<Output: Send> + Send + 'static> Drop for Unfinished<F> {
        fn drop(&mut self) {
            if let (Some(work), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
                runtime.spawn(work);
            }
        }
    }

    let mut unfinished = Unfinished(None);
    let output = unfinished.0.insert(Box::pin(work)).await;
    unfinished.0 = None;
    output
}
