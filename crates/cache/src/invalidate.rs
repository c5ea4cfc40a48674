//! Invalidation, which goes on whatever becomes of its caller.
//!
//! The shared tier goes first and this process second. In the other order, a reader could copy the
//! old entry back in between.

use std::{
    any::type_name,
    hash::{BuildHasher, RandomState},
    mem::discriminant,
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use staunch_core::{
    NestedCalls,
    nested::{EndHook, Ending, when_writers_end},
};
use tokio::time::Instant;

use crate::{
    Cache, Cacheable, StoreError,
    backlog::{Job, Scope},
    filter_build::WriteUnderWay,
    inner::Inner,
    settings::SECOND_INVALIDATION,
    shared::{Key, Urgency, cacheable},
};

pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(250);

impl<V: Cacheable> Cache<V> {
    /// Forgets a key everywhere. Call it after each change to the key's source, its creation
    /// included. If this task has a transaction of `staunch::sql` open, it is done again when that
    /// commits. It ignores the current deadline.
    ///
    /// Once it returns, with or without an error, this cache and its clones never read the old value.
    /// After `Ok`, other processes stop within their `local_ttl`, and usually at once.
    ///
    /// # Errors
    /// Redis did not confirm it. It is retried in the background until it lands, as it also is if
    /// this future is dropped. Until then other processes may read the old value.
    pub async fn invalidate(&self, key: &str) -> Result<(), StoreError> {
        self.invalidate_many(&[key]).await
    }

    /// Like [`invalidate`](Self::invalidate), for several keys at a time.
    pub async fn invalidate_many(&self, keys: &[impl AsRef<str>]) -> Result<(), StoreError> {
        Invalidation::new(&self.0, Some(cacheable(keys).into())).send().await
    }

    /// Like [`invalidate`](Self::invalidate), for every key. It also drops the filter. With Redis
    /// it scans all of the server's keys twice.
    pub async fn clear(&self) -> Result<(), StoreError> {
        Invalidation::new(&self.0, None).send().await
    }

    /// Runs `update` between two invalidations of `key`, and gives its result.
    ///
    /// If `update` runs on a transaction of `staunch::sql` that is still open, there is a third when
    /// that commits. If it gives an `Err`, panics or is dropped, it may still land, so the key's next
    /// entries are short-lived. An invalidation that fails is reported as an event and retried, but
    /// is no error here: that would invite a repeat of an update that succeeded.
    pub async fn write<F: Future>(&self, key: &str, update: impl FnOnce() -> F) -> F::Output {
        let keys: Arc<[Key]> = cacheable([key]).into();
        let write = WriteUnderWay::begin(&self.0, &keys).await;
        // If this process dies after the commit, the old entry is at least gone already.
        let mut before = Invalidation::new(&self.0, Some(keys.clone()));
        (before.again, before.has_told_transactions) = (None, true);
        let _ = before.send().await;

        let mut after = Invalidation::new(&self.0, Some(keys));
        // An update that is dropped most often commits a moment later.
        let again = after.again.replace(after.again.unwrap_or(SECOND_INVALIDATION));
        (after.in_doubt, after.write) = (true, write);
        let (output, nested) = NestedCalls::observe(update()).await;
        (after.in_doubt, after.again) = (nested.in_doubt || is_err(&output), again);
        let _ = after.send().await;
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

/// Whether `output` is a `Result`'s `Err`. An update may give any type, so no bound can tell.
fn is_err<T>(output: &T) -> bool {
    let (err, hasher) = (Err::<(), ()>(()), RandomState::new());
    let outer = |name: &'static str| name.split('<').next();
    outer(type_name::<T>()) == outer(type_name::<Result<(), ()>>())
        && hasher.hash_one(discriminant(output)) == hasher.hash_one(discriminant(&err))
}

/// An invalidation that takes effect in this process when dropped, and goes to the backlog then
/// unless it has landed.
pub(crate) struct Invalidation<V: Cacheable> {
    cache: Arc<Inner<V>>,
    /// `None` is every key.
    keys: Option<Arc<[Key]>>,
    /// The delay after which to repeat it.
    pub again: Option<Duration>,
    /// Whether the change may land after this.
    in_doubt: bool,
    write: Option<Arc<WriteUnderWay>>,
    has_told_transactions: bool,
    landed: bool,
}

impl<V: Cacheable> Invalidation<V> {
    pub fn new(cache: &Arc<Inner<V>>, keys: Option<Arc<[Key]>>) -> Self {
        let (cache, again) = (cache.clone(), cache.settings.second_invalidation);
        Self {
            cache,
            keys,
            again,
            in_doubt: false,
            write: None,
            has_told_transactions: false,
            landed: false,
        }
    }

    fn scope(&self) -> Scope<'_> {
        self.keys.as_deref().map_or(Scope::All, Scope::Keys)
    }

    pub async fn send(mut self) -> Result<(), StoreError> {
        self.prepare_for_later_changes();
        self.cache.send(self.scope(), Urgency::Guarded).await?;
        self.landed = true;
        Ok(())
    }

    /// The change may be in a transaction that has yet to commit, or may land at any time.
    fn prepare_for_later_changes(&mut self) {
        if std::mem::replace(&mut self.has_told_transactions, true) {
            return;
        }
        let at_commit = || -> EndHook {
            let (cache, keys, write) = (self.cache.clone(), self.keys.clone(), self.write.clone());
            Box::new(move |ending| {
                let mut invalidation = Self::new(&cache, keys);
                (invalidation.in_doubt, invalidation.write) = (ending == Ending::Unknown, write);
                invalidation.send().map(drop).boxed()
            })
        };
        if when_writers_end(at_commit) || self.in_doubt {
            self.cache.doubts.note(self.scope());
            self.write.iter().for_each(|write| write.may_land_later());
        }
    }
}

impl<V: Cacheable> Drop for Invalidation<V> {
    fn drop(&mut self) {
        self.prepare_for_later_changes();
        if !self.landed {
            // Before forgetting, so that the next reader already distrusts the shared tier.
            self.cache.owe(self.scope(), None);
        }
        self.cache.forget(self.scope());
        if let Some(delay) = self.again {
            self.cache.owe(self.scope(), Some(Instant::now() + delay));
        }
    }
}

impl<V: Cacheable> Inner<V> {
    async fn send(&self, scope: Scope<'_>, urgency: Urgency) -> Result<(), StoreError> {
        let sent = async {
            match (&self.shared, scope) {
                (Some(tier), Scope::Keys(keys)) => {
                    let now = Instant::now();
                    let doubts =
                        keys.iter().filter_map(|key| Some((key, self.doubts.age_at(key, now)?)));
                    // First, so that every lease from now on is told of them.
                    tier.note_doubts(&Vec::from_iter(doubts), urgency).await?;
                    tier.invalidate(keys, urgency).await
                }
                (Some(tier), Scope::All) => tier.clear().await,
                (None, Scope::Keys(keys)) => self.filter.add(keys).await,
                (None, Scope::All) => self.filter.discard().await,
            }
        };
        sent.await.inspect_err(|error| self.telemetry.events.store_failed("invalidate", error))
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
