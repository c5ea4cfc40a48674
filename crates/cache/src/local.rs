//! The in-process tier, and the one shared load that each missing key may have.
//!
//! A shared load is this process's lease on a key. Both of these happen under the key's shard lock:
//!
//! 1. An entry is inserted only by the shared load that is registered for its key.
//! 2. Forgetting a key removes its entry and unregisters its shared load.
//!
//! So nothing that was read before a key was forgotten is stored afterwards, and no later caller
//! joins that read.

use std::{
    any::Any,
    sync::{Arc, OnceLock},
    time::Duration,
};

use ahash::{HashMap, RandomState};
use parking_lot::Mutex;
use quick_cache::{OptionsBuilder, Weighter, sync::DefaultLifecycle};
use staunch_core::Failure;
use tokio::{sync::Notify, time::Instant};

use crate::{Cacheable, entry::Entry, shared::Key};

const SHARDS: usize = 64;
/// About what the table and an [`Entry`] take beside the key and the value.
const ENTRY_OVERHEAD_BYTES: u64 = 400;

type Shard<V> = Mutex<HashMap<Key, Arc<SharedLoad<V>>>>;

pub(crate) struct Local<V> {
    entries: quick_cache::sync::Cache<Key, Arc<Entry<V>>, BySize, RandomState>,
    loads: [Shard<V>; SHARDS],
    hasher: RandomState,
}

#[derive(Clone)]
struct BySize;

impl<V> Weighter<Key, Arc<Entry<V>>> for BySize {
    fn weight(&self, key: &Key, entry: &Arc<Entry<V>>) -> u64 {
        (key.len() + entry.bytes) as u64 + ENTRY_OVERHEAD_BYTES
    }
}

pub(crate) struct SharedLoad<V> {
    /// Nobody waits for a refresh, since a tier may be able to answer meanwhile.
    is_refresh: bool,
    outcome: OnceLock<Outcome<V>>,
    ended: Notify,
}

/// What a shared load tells its followers.
pub(crate) enum Outcome<V> {
    Entry(Arc<Entry<V>>),
    Failed {
        error: Arc<dyn Any + Send + Sync>,
        /// Of the statement that failed, if it ran on a transaction of staunch's.
        failure: Option<Failure>,
        /// The time that the loader had. One with much more might have succeeded.
        allowed: Duration,
    },
    /// The value is only for the caller whose transaction read it.
    Private,
    GaveUp,
}

impl<V> SharedLoad<V> {
    pub async fn outcome(&self) -> &Outcome<V> {
        loop {
            let ended = self.ended.notified();
            if let Some(outcome) = self.outcome.get() {
                return outcome;
            }
            ended.await;
        }
    }
}

pub(crate) enum Role<'a, V> {
    Hit(Arc<Entry<V>>),
    Follow(Arc<SharedLoad<V>>),
    Lead(Ticket<'a, V>),
}

/// The duty to end a shared load. Dropping it lets a follower take over.
pub(crate) struct Ticket<'a, V> {
    pub key: Key,
    /// `None` once it has been unregistered.
    shard: Option<&'a Shard<V>>,
    load: Arc<SharedLoad<V>>,
}

impl<V: Cacheable> Local<V> {
    pub fn new(capacity_bytes: u64, largest_value: usize) -> Self {
        // Each part of the table must have room for several of the largest values.
        let parts = (capacity_bytes / 4 / (largest_value as u64).max(1)).clamp(1, SHARDS as u64);
        let options = OptionsBuilder::new()
            .shards(1 << parts.ilog2())
            .weight_capacity(capacity_bytes)
            .estimated_items_capacity((capacity_bytes >> 10).min(1 << 20) as usize)
            .build()
            .expect("every option is set, and in range");
        let (hasher, lifecycle) = (RandomState::new(), DefaultLifecycle::default());
        Self {
            entries: quick_cache::sync::Cache::with_options(options, BySize, hasher, lifecycle),
            loads: std::array::from_fn(|_| Mutex::default()),
            hasher: RandomState::new(),
        }
    }

    /// The key's entry, fresh or not.
    #[inline]
    pub fn get(&self, key: &str) -> Option<Arc<Entry<V>>> {
        self.entries.get(key)
    }

    fn shard(&self, key: &str) -> &Shard<V> {
        &self.loads[self.hasher.hash_one(key) as usize % SHARDS]
    }

    /// Follows the key's shared load, or starts one unless an entry is fresh at `now`. It takes the
    /// place of a refresh, and of the load that this caller has `given_up_on`.
    pub fn join(
        &self,
        key: &str,
        now: Instant,
        given_up_on: Option<&Arc<SharedLoad<V>>>,
    ) -> Role<'_, V> {
        let shard = self.shard(key);
        let mut loads = shard.lock();
        // Under the lock, so that a shared load which has just ended is not run again.
        let key = match self.get(key) {
            Some(entry) if now < entry.fresh_until => return Role::Hit(entry),
            Some(old) => old.key.clone(),
            None => key.into(),
        };
        let is_wanted = |load: &&Arc<SharedLoad<V>>| {
            !load.is_refresh && !given_up_on.is_some_and(|it| Arc::ptr_eq(it, load))
        };
        if let Some(load) = loads.get(&key).filter(is_wanted) {
            return Role::Follow(load.clone());
        }
        let ticket = Ticket::new(key, Some(shard), false);
        loads.insert(ticket.key.clone(), ticket.load.clone());
        Role::Lead(ticket)
    }

    /// Starts a refresh, unless the key is being loaded.
    pub fn begin_refresh(&self, key: &Key) -> Option<Ticket<'_, V>> {
        let shard = self.shard(key);
        let mut loads = shard.lock();
        (!loads.contains_key(key)).then(|| {
            let ticket = Ticket::new(key.clone(), Some(shard), true);
            loads.insert(key.clone(), ticket.load.clone());
            ticket
        })
    }

    /// Ends a shared load with an entry. If `keep`, it is stored unless the key was forgotten meanwhile.
    pub fn land(&self, mut ticket: Ticket<'_, V>, entry: &Arc<Entry<V>>, keep: bool) {
        ticket.unregister(|| match keep {
            true => self.entries.insert(entry.key.clone(), entry.clone()),
            // An older entry must not outlive the news that it is old.
            false => drop(self.entries.remove(&entry.key)),
        });
        ticket.end(|| Outcome::Entry(entry.clone()));
    }

    pub fn forget(&self, key: &str) {
        let mut loads = self.shard(key).lock();
        loads.remove(key);
        self.entries.remove(key);
    }

    pub fn forget_all(&self) {
        let mut shards = self.loads.each_ref().map(Mutex::lock);
        shards.iter_mut().for_each(|loads| loads.clear());
        self.entries.clear();
    }
}

impl<'a, V> Ticket<'a, V> {
    fn new(key: Key, shard: Option<&'a Shard<V>>, is_refresh: bool) -> Self {
        let load = SharedLoad { is_refresh, outcome: OnceLock::new(), ended: Notify::new() };
        Self { key, shard, load: Arc::new(load) }
    }

    /// For a load that nobody can follow, and whose value is not kept.
    pub fn alone(key: &str) -> Self {
        Self::new(key.into(), None, false)
    }

    pub fn end(&mut self, outcome: impl FnOnce() -> Outcome<V>) {
        self.unregister(|| {});
        // Nobody can begin to follow it now.
        if Arc::strong_count(&self.load) > 1 {
            self.load.outcome.get_or_init(outcome);
            self.load.ended.notify_waiters();
        }
    }

    fn unregister(&mut self, if_still_registered: impl FnOnce()) {
        let Some(mut loads) = self.shard.take().map(Mutex::lock) else { return };
        if loads.get(&self.key).is_some_and(|load| Arc::ptr_eq(load, &self.load)) {
            loads.remove(&self.key);
            if_still_registered();
        }
    }
}

impl<V> Drop for Ticket<'_, V> {
    fn drop(&mut self) {
        self.end(|| Outcome::GaveUp);
    }
}
