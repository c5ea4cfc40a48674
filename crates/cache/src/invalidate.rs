//! Invalidation, which goes on whatever becomes of its caller.
//!
//! The shared tier goes first and this process second. In the other order, a reader could copy the
//! old entry back in between.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    Cache, Cacheable, StoreError,
    backlog::{Job, Scope},
    builder::SECOND_INVALIDATION,
    cache::{Inner, MAX_KEY_BYTES},
    shared::{Key, Urgency},
};

pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(250);

impl<V: Cacheable> Cache<V> {
    /// Forgets a key everywhere. Call it after each change to the key's source is committed, its
    /// creation included. It ignores the current deadline.
    ///
    /// Once it returns, with or without an error, this cache and its clones never read the old value.
    /// After `Ok`, other processes stop within their `local_ttl`, and usually at once.
    ///
    /// # Errors
    /// Redis did not confirm it. It is retried in the background until it lands, as it also is if
    /// this future is dropped. Until then other processes may read the old value.
    pub async fn invalidate(&self, key: &str) -> Result<(), StoreError> {
        self.0.invalidate(Scope::Keys(&cacheable([key])), self.0.settings.second_invalidation).await
    }

    /// Like [`invalidate`](Self::invalidate), for several keys at a time.
    pub async fn invalidate_many(&self, keys: &[impl AsRef<str>]) -> Result<(), StoreError> {
        self.0.invalidate(Scope::Keys(&cacheable(keys)), self.0.settings.second_invalidation).await
    }

    /// Like [`invalidate`](Self::invalidate), for every key. It also drops the filter. With Redis
    /// it scans all of the server's keys twice.
    pub async fn clear(&self) -> Result<(), StoreError> {
        self.0.invalidate(Scope::All, self.0.settings.second_invalidation).await
    }

    /// Runs `update` between two invalidations of `key`, and gives its result.
    ///
    /// The second happens even if `update` fails, panics or is dropped, since it may have taken
    /// effect. An invalidation that fails is reported as an event and retried, but is no error here:
    /// that would invite a repeat of an update that succeeded.
    pub async fn write<F: Future>(&self, key: &str, update: impl FnOnce() -> F) -> F::Output {
        let keys = cacheable([key]);
        let scope = Scope::Keys(&keys);
        // If this process dies after the commit, the old entry is at least gone already.
        let _ = self.0.invalidate(scope, None).await;
        // An update that is dropped may still commit a moment later.
        let again = self.0.settings.second_invalidation;
        let mut invalidation =
            PendingInvalidation::new(&self.0, scope, again.or(Some(SECOND_INVALIDATION)));
        let output = update().await;
        invalidation.again = again;
        let _ = invalidation.send().await;
        output
    }

    /// Waits until no invalidation is owed, whether failed or delayed. Call it at shutdown, under a
    /// time limit.
    pub async fn flush(&self) {
        loop {
            let changed = self.0.backlog.changed.notified();
            if self.0.backlog.is_empty() {
                return;
            }
            changed.await;
        }
    }
}

/// A key that is too long to read has no entry to invalidate.
pub(crate) fn cacheable(keys: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Key> {
    let fitting = keys.into_iter().filter(|key| key.as_ref().len() <= MAX_KEY_BYTES);
    fitting.map(|key| key.as_ref().into()).collect()
}

/// An invalidation that takes effect in this process when dropped, and goes to the backlog then
/// unless it has landed.
struct PendingInvalidation<'a, V: Cacheable> {
    cache: &'a Arc<Inner<V>>,
    scope: Scope<'a>,
    again: Option<Duration>,
    landed: bool,
}

impl<'a, V: Cacheable> PendingInvalidation<'a, V> {
    fn new(cache: &'a Arc<Inner<V>>, scope: Scope<'a>, again: Option<Duration>) -> Self {
        Self { cache, scope, again, landed: false }
    }

    async fn send(mut self) -> Result<(), StoreError> {
        self.cache.send(self.scope, Urgency::Guarded).await?;
        self.landed = true;
        Ok(())
    }
}

impl<V: Cacheable> Drop for PendingInvalidation<'_, V> {
    fn drop(&mut self) {
        if !self.landed {
            // Before forgetting, so that the next reader already distrusts the shared tier.
            self.cache.owe(self.scope, None);
        }
        self.cache.forget(self.scope);
        if let Some(delay) = self.again {
            self.cache.owe(self.scope, Some(Instant::now() + delay));
        }
    }
}

impl<V: Cacheable> Inner<V> {
    pub async fn invalidate(
        self: &Arc<Self>,
        scope: Scope<'_>,
        again: Option<Duration>,
    ) -> Result<(), StoreError> {
        PendingInvalidation::new(self, scope, again).send().await
    }

    async fn send(&self, scope: Scope<'_>, urgency: Urgency) -> Result<(), StoreError> {
        let sent = match (&self.shared, scope) {
            (Some(tier), Scope::Keys(keys)) => tier.invalidate(keys, urgency).await,
            (Some(tier), Scope::All) => tier.clear().await,
            (None, Scope::Keys(keys)) => self.filter.add(keys).await,
            (None, Scope::All) => self.filter.discard().await,
        };
        sent.inspect_err(|error| self.telemetry.events.store_failed("invalidate", error))
    }

    fn forget(&self, scope: Scope<'_>) {
        match scope {
            Scope::Keys(keys) => keys.iter().for_each(|key| self.local.forget(key)),
            Scope::All => self.local.forget_all(),
        }
    }

    fn owe(self: &Arc<Self>, scope: Scope<'_>, at: Option<Instant>) {
        if self.backlog.owe(scope, at) {
            // The runtime that made the cache may have stopped.
            let runtime =
                tokio::runtime::Handle::try_current().unwrap_or_else(|_| self.runtime.clone());
            staunch_store::background::spawn_on(&runtime, Arc::clone(self).work_off_backlog());
        }
    }

    async fn work_off_backlog(self: Arc<Self>) {
        fn scope(keys: &Option<Vec<Key>>) -> Scope<'_> {
            keys.as_deref().map_or(Scope::All, Scope::Keys)
        }
        // It outlives the last handle for other processes' sake, until old entries have expired.
        let mut in_use_at = Instant::now();
        loop {
            let changed = self.backlog.changed.notified();
            match self.backlog.next_job(Instant::now()) {
                None => return,
                Some(Job::Forget(keys)) => self.forget(scope(&keys)),
                Some(Job::SleepUntil(due)) => _ = tokio::time::timeout_at(due, changed).await,
                Some(Job::Retry(keys, serial)) => {
                    if Arc::strong_count(&self) > 1 {
                        in_use_at = Instant::now();
                    }
                    if self.send(scope(&keys), Urgency::Insistent).await.is_ok() {
                        self.backlog.paid(scope(&keys), serial);
                    } else if in_use_at.elapsed() < self.settings.ttl + self.settings.timeout {
                        tokio::time::sleep(RETRY_PAUSE).await;
                    } else {
                        return;
                    }
                }
            }
        }
    }
}
