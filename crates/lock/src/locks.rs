use std::{fmt, sync::Arc, time::Duration};

use staunch_core::{Deadline, SettingError};

#[cfg(feature = "redis")]
use crate::remote::Store;
use crate::{Error, Guard, guard::Hold, local::Table};

const MAX_NAME_BYTES: usize = 1024;

/// Locks by name. Clones share them, as do all processes on the same Redis.
///
/// ```
/// # use std::time::Duration;
/// use staunch::lock::{Error, Locks};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Error> {
/// let locks = Locks::in_process(); // or Locks::new(redis)
/// let guard = locks.acquire("store-42", Duration::from_secs(3)).await?;
/// assert!(matches!(locks.try_acquire("store-42").await, Err(Error::Busy)));
/// let fence = guard.fence();
/// guard.release().await?;
/// assert!(locks.try_acquire("store-42").await?.fence() > fence);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Locks(Backend);

#[derive(Clone)]
enum Backend {
    Local(Arc<Table>),
    #[cfg(feature = "redis")]
    Remote(Arc<Store>),
}

#[cfg(feature = "redis")]
impl Locks {
    /// Locks on Redis. It must not evict keys, or else each acquisition is refused.
    pub fn new(redis: staunch_redis::Redis) -> Self {
        Self(Backend::Remote(Arc::new(Store::new(redis))))
    }

    /// Takes a server that evicts keys. A lock that it evicts has two holders, whom only their fences
    /// tell apart.
    #[must_use]
    pub fn allow_eviction(self) -> Self {
        self.configure(|store| store.eviction = None)
    }

    /// How long a holder that died keeps its lock: 100 ms to a day, and 30 s by default. A live
    /// holder renews it at each third. Locks in process have no lease.
    #[must_use]
    pub fn lease(self, lease: Duration) -> Self {
        self.configure(|store| store.lease = lease)
    }

    /// Counts an acquisition or a renewal only once this many replicas have it.
    #[must_use]
    pub fn wait_for_replicas(self, replicas: usize) -> Self {
        self.configure(|store| store.replicas = replicas)
    }

    /// Tells `listener` of lost leases and failed renewals and releases.
    #[must_use]
    pub fn listener(
        self,
        listener: impl Fn(&staunch_core::events::Event) + Send + Sync + 'static,
    ) -> Self {
        self.configure(|store| store.events.listen(listener))
    }

    fn configure(mut self, change: impl FnOnce(&mut Store)) -> Self {
        if let Backend::Remote(store) = &mut self.0 {
            change(Arc::make_mut(store));
        }
        self
    }
}

impl Locks {
    /// Locks that only this value and its clones share.
    pub fn in_process() -> Self {
        Self(Backend::Local(Arc::default()))
    }

    /// Takes the lock if it is free, or else fails with [`Error::Busy`].
    pub async fn try_acquire(&self, name: &str) -> Result<Guard, Error> {
        self.acquire(name, Duration::ZERO).await
    }

    /// Takes the lock, waiting up to `wait` for it, within the current [`Deadline`]. A name is any
    /// text of 1 to 1,024 bytes. Waiters get their turns in order. The lock is not reentrant.
    ///
    /// # Cancel safety
    /// If this future is dropped, a lock that it won is released in the background.
    pub async fn acquire(&self, name: &str, wait: Duration) -> Result<Guard, Error> {
        let fits = (1..=MAX_NAME_BYTES).contains(&name.len());
        SettingError::unless(fits, "name.len()", name.len(), "it must be 1 to 1,024 bytes")?;
        Deadline::current().check()?;
        match &self.0 {
            Backend::Local(table) => {
                let (fence, _place) = table.acquire(name, wait).await?;
                Ok(Guard { fence, hold: Hold::Local { _place } })
            }
            #[cfg(feature = "redis")]
            Backend::Remote(store) => {
                let sensible = Duration::from_millis(100)..=Duration::from_secs(24 * 3600);
                let fix = "it must be 100 ms to a day";
                SettingError::unless(sensible.contains(&store.lease), "lease", store.lease, fix)?;
                let (fence, claim) = store.acquire(name, wait).await?;
                Ok(Guard { fence, hold: Hold::Remote(claim) })
            }
        }
    }

    /// Acquires the lock, runs `work` with its fence, and releases it.
    ///
    /// If the lease is lost, `work` is dropped at the await it has reached and the error is
    /// [`Error::Lost`]. So it is, though the work has finished, if the release finds the lock gone,
    /// or Redis cannot confirm it before the lease or the current deadline ends.
    pub async fn run<F: Future>(
        &self,
        name: &str,
        wait: Duration,
        work: impl FnOnce(u64) -> F,
    ) -> Result<F::Output, Error> {
        let guard = self.acquire(name, wait).await?;
        let output = tokio::select! {
            // The lease comes first, so that work which wakes from a long pause takes no step.
            biased;
            () = until_lost(&guard) => return Err(Error::Lost),
            output = work(guard.fence()) => output,
        };
        match guard.hold {
            Hold::Local { .. } => Ok(output),
            #[cfg(feature = "redis")]
            Hold::Remote(claim) => claim.release_for_sure().await.map(|()| output),
        }
    }
}

/// Like [`Guard::lost`], but reads the clock at every poll, as the timer may be yet to fire.
async fn until_lost(guard: &Guard) {
    let mut lost = std::pin::pin!(guard.lost());
    std::future::poll_fn(|cx| match guard.is_held() {
        true => lost.as_mut().poll(cx),
        false => std::task::Poll::Ready(()),
    })
    .await
}

impl fmt::Debug for Locks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locks").finish_non_exhaustive()
    }
}
