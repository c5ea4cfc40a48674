//! Borrowing from an sqlx pool in a way that survives overload, silence and a change of primary.
//!
//! sqlx closes a connection if `acquire` is dropped while it opens or pings one, so callers that
//! time out in a queue destroy the pool's connections as fast as it makes them. And it waits with
//! no limit for a connection that comes back, so a silent socket keeps its place for good.
//!
//! 1. Callers queue here, where leaving costs nothing. No more of them than the pool has
//!    connections go on to `acquire`, which runs to its end even if its caller leaves.
//! 2. A connection that does not answer in time is closed, with the idle ones beside it.
//! 3. A server can go on with a closed connection's statement. Only so many of those are allowed,
//!    and past that they keep their places, so the server never has over twice the pool. MySQL is
//!    told to stop them, because it does not notice that their clients have gone.

mod activity;
mod held;
#[cfg(feature = "mysql")]
mod mysql;

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

pub use activity::MySqlSession;
use activity::{Activity, Busy, Identity, LOOK_EVERY, Look};
use futures_util::{FutureExt, future::BoxFuture};
pub use held::{HeldConnection, SilenceWatch};
use parking_lot::Mutex;
use sqlx::{Database, Pool};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout},
};

use crate::background::Daemon;

/// How long a server has to answer a ping.
const SILENCE: Duration = Duration::from_secs(3);
/// A server that refuses writes gets at most one poolful of new connections in this time.
const REPLACEMENT_PERIOD: Duration = Duration::from_secs(1);
/// How long a place is kept after its connection could not be opened.
const REDIAL_PAUSE: Duration = Duration::from_millis(250);
/// After this many failures in a row to ask about it, an abandoned statement counts as ended.
const MOST_FAILED_LOOKS: u32 = 30;

/// A pool, and the queue in front of it. Clones share both.
#[derive(Debug)]
pub struct Connections<DB: Database>(Arc<Shared<DB>>);

#[derive(Debug)]
struct Shared<DB: Database> {
    pool: Pool<DB>,
    places: Arc<Semaphore>,
    /// How many callers have found no place free.
    queued: AtomicU64,
    silence: Duration,
    /// When the present period began, and the connections that were replaced in it.
    replaced: Mutex<(Instant, u32)>,
    /// `None` for a database in this process.
    activity: Option<Activity<DB>>,
    room_for_abandoned: Semaphore,
    /// A task that does nothing. It ends when the runtime does, and that runtime's sockets with it.
    sentinel: Daemon,
    has_had_runtime: AtomicBool,
}

#[cfg(feature = "postgres")]
impl Connections<sqlx::Postgres> {
    /// For a Postgres server.
    pub fn new(pool: sqlx::PgPool) -> Self {
        Self::to_server(pool, |pool, _| Box::pin(activity::look_at_postgres(pool)))
    }
}

#[cfg(feature = "mysql")]
impl Connections<sqlx::MySql> {
    /// For a MySQL or MariaDB server.
    pub fn to_mysql(pool: sqlx::MySqlPool) -> Self {
        Self::to_server(pool, |pool, abandoned| Box::pin(mysql::look(pool, abandoned)))
    }
}

impl<DB: Database> Connections<DB> {
    fn to_server(pool: Pool<DB>, look: Look<DB>) -> Self {
        let connections = Self::with(pool, SILENCE, Some(Activity::new(look)));
        if Handle::try_current().is_ok() {
            connections.follow_runtime();
        }
        connections
    }

    /// For a database in this process. It cannot fall silent, and may live only in a connection.
    pub fn embedded(pool: Pool<DB>) -> Self {
        Self::with(pool, Duration::MAX, None)
    }

    fn with(pool: Pool<DB>, silence: Duration, activity: Option<Activity<DB>>) -> Self {
        let size = (pool.options().get_max_connections() as usize).min(Semaphore::MAX_PERMITS);
        Self(Arc::new(Shared {
            pool,
            places: Arc::new(Semaphore::new(size)),
            queued: AtomicU64::new(0),
            silence,
            replaced: Mutex::new((Instant::now(), 0)),
            activity,
            // One is left for the connection that asks about them.
            room_for_abandoned: Semaphore::new(size.saturating_sub(1)),
            sentinel: Daemon::default(),
            has_had_runtime: AtomicBool::new(false),
        }))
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
        self.follow_runtime();
        if self.0.places.available_permits() == 0 {
            self.0.queued.fetch_add(1, Relaxed);
        }
        let acquire = async {
            let place = self.0.places.clone().acquire_owned().await;
            let (mut place, mut limit) =
                (place.map_err(|_| sqlx::Error::PoolClosed)?, self.0.silence);
            loop {
                match finish(self.clone().ask_pool(place, limit).boxed()).await {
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
        Ok(match outcome {
            Ok(connection) => Ok(HeldConnection::new(connection, place, self)),
            Err(error) => {
                if !matches!(error, sqlx::Error::PoolClosed | sqlx::Error::PoolTimedOut) {
                    tokio::spawn(async move {
                        sleep(REDIAL_PAUSE).await;
                        drop(place);
                    });
                }
                Err(error)
            }
        })
    }

    fn follow_runtime(&self) {
        self.0.sentinel.keep_running(|| {
            if self.0.has_had_runtime.swap(true, Relaxed) && self.0.activity.is_some() {
                self.close_idle();
            }
            std::future::pending()
        });
    }

    async fn busy(&self) -> Option<Arc<Busy>> {
        self.0.activity.as_ref()?.now(&self.0.pool).await
    }

    /// Counts a closed connection for as long as the server may still run its statement.
    async fn count_abandoned(self, place: OwnedSemaphorePermit, identity: Identity) {
        let _listed = self.0.activity.as_ref().map(|it| it.list_as_abandoned(&identity));
        let mut ended = pin!(async {
            let mut failed_looks = 0;
            while self.0.activity.is_some() && failed_looks < MOST_FAILED_LOOKS {
                sleep(LOOK_EVERY).await;
                failed_looks = match self.busy().await {
                    Some(busy) if busy.may_run(&identity) => 0,
                    Some(_) => return,
                    None => failed_looks + 1,
                };
            }
        });
        tokio::select! {
            () = &mut ended => {}
            _room = self.0.room_for_abandoned.acquire() => {
                drop(place);
                ended.await;
            }
        }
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

/// Runs `work`, and hands it to a task of its own if this is dropped first.
async fn finish<T: Send + 'static>(work: BoxFuture<'static, T>) -> T {
    struct Unfinished<T: Send + 'static>(Option<BoxFuture<'static, T>>);

    impl<T: Send + 'static> Drop for Unfinished<T> {
        fn drop(&mut self) {
            if let (Some(work), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
                runtime.spawn(work);
            }
        }
    }

    let mut unfinished = Unfinished(None);
    let output = unfinished.0.insert(work).await;
    unfinished.0 = None;
    output
}
