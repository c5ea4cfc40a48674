//! The in-process tier, and the one shared load that each missing key may have.
//!
//! A shared load is this process's lease on a key. Both of these happen under the key's shard lock:
//!
//! 1. An entry is inserted only by the shared load that is registered for its key.
//! 2. Forgetting a key removes its entry and unregisters its shared load.
//!
//! So nothing that was read before a key was forgotten is stored afterwards, and no later caller
//! joins that read.
//!
//! In front of moka is a small table of shortcuts to the entries that are read often, which spares
//! most hits moka's bookkeeping. A key's shortcut is set and cleared under the same shard lock.

use std::{
    any::Any,
    sync::{Arc, Weak},
    time::Duration,
};

use ahash::{HashMap, RandomState};
use parking_lot::{Mutex, RwLock};
use tokio::{sync::watch, time::Instant};

use crate::{Cacheable, entry::Entry};

const SHARDS: usize = 64;
const SHORTCUTS: usize = 8192;
/// About what moka and an [`Entry`] take beside the key and the value.
const ENTRY_OVERHEAD_BYTES: usize = 400;

/// An entry, or the loader's error.
pub(crate) type Outcome<V> = Result<Arc<Entry<V>>, Arc<dyn Any + Send + Sync>>;
/// Closes with no outcome if its leader gives up.
pub(crate) type SharedLoad<V> = watch::Receiver<Option<Outcome<V>>>;
type Shard<V> = Mutex<HashMap<Arc<str>, SharedLoad<V>>>;

pub(crate) struct Local<V> {
    entries: moka::sync::Cache<Arc<str>, Arc<Entry<V>>, RandomState>,
    /// Weak, so that moka alone decides what takes up memory.
    shortcuts: Box<[RwLock<Weak<Entry<V>>>]>,
    loads: [Shard<V>; SHARDS],
    hasher: RandomState,
}

pub(crate) enum Role<'a, V> {
    Hit(Arc<Entry<V>>),
    Follow(SharedLoad<V>),
    Lead(Ticket<'a, V>),
}

/// The duty to end a shared load. Dropping it lets a follower take over.
pub(crate) struct Ticket<'a, V> {
    pub key: Arc<str>,
    shard: &'a Shard<V>,
    outcome: watch::Sender<Option<Outcome<V>>>,
    load: Option<SharedLoad<V>>,
}

impl<V: Cacheable> Local<V> {
    pub fn new(capacity_bytes: u64, longest_life: Duration) -> Self {
        let weigh = |key: &Arc<str>, entry: &Arc<Entry<V>>| {
            u32::try_from(key.len() + entry.bytes + ENTRY_OVERHEAD_BYTES).unwrap_or(u32::MAX)
        };
        let entries = moka::sync::Cache::builder()
            .max_capacity(capacity_bytes)
            .weigher(weigh)
            // This only frees memory. Entries expire by tokio's clock, which tests can pause.
            .time_to_live(longest_life)
            .build_with_hasher(RandomState::new());
        Self {
            entries,
            shortcuts: (0..SHORTCUTS).map(|_| RwLock::default()).collect(),
            loads: std::array::from_fn(|_| Mutex::default()),
            hasher: RandomState::new(),
        }
    }

    /// The key's entry, fresh or not.
    #[inline]
    pub fn get(&self, key: &str) -> Option<Arc<Entry<V>>> {
        let nearby = self.shortcut(key).read().upgrade();
        nearby.filter(|entry| *entry.key == *key).or_else(|| self.entries.get(key))
    }

    /// Gives a key that is read often its shortcut, and reminds moka that it is in use.
    pub fn promote(&self, key: &str) {
        if let Some(_flights) = self.shard(key).try_lock() {
            let entry = self.entries.get(key);
            *self.shortcut(key).write() = entry.as_ref().map(Arc::downgrade).unwrap_or_default();
        }
    }

    #[inline]
    fn shortcut(&self, key: &str) -> &RwLock<Weak<Entry<V>>> {
        &self.shortcuts[self.hasher.hash_one(key) as usize % SHORTCUTS]
    }

    fn shard(&self, key: &str) -> &Shard<V> {
        &self.loads[self.hasher.hash_one(key) as usize % SHARDS]
    }

    /// Follows the key's shared load, or starts one unless an entry is fresh at `now`. With no `now`,
    /// no entry will do.
    pub fn join(&self, key: &str, now: Option<Instant>) -> Role<'_, V> {
        let shard = self.shard(key);
        let mut loads = shard.lock();
        // Under the lock, so that a shared load which has just ended is not run again.
        if let Some(entry) = now.and_then(|now| self.get(key).filter(|e| now < e.fresh_until)) {
            return Role::Hit(entry);
        }
        if let Some(load) = loads.get(key) {
            return Role::Follow(load.clone());
        }
        let (key, (outcome, load)) = (Arc::<str>::from(key), watch::channel(None));
        loads.insert(Arc::clone(&key), load.clone());
        Role::Lead(Ticket { key, shard, outcome, load: Some(load) })
    }

    /// Ends a shared load with an entry. If `keep`, it is stored unless the key was forgotten meanwhile.
    pub fn land(&self, mut ticket: Ticket<'_, V>, entry: &Arc<Entry<V>>, keep: bool) {
        ticket.unregister(|| {
            *self.shortcut(&entry.key).write() = Weak::new();
            match keep {
                true => self.entries.insert(Arc::clone(&entry.key), Arc::clone(entry)),
                // An older entry must not outlive the news that it is old.
                false => self.entries.invalidate(&*entry.key),
            }
        });
        ticket.tell(Ok(Arc::clone(entry)));
    }

    pub fn forget(&self, key: &str) {
        let mut loads = self.shard(key).lock();
        loads.remove(key);
        *self.shortcut(key).write() = Weak::new();
        self.entries.invalidate(key);
    }

    pub fn forget_all(&self) {
        let mut shards = self.loads.each_ref().map(Mutex::lock);
        shards.iter_mut().for_each(|loads| loads.clear());
        self.shortcuts.iter().for_each(|shortcut| *shortcut.write() = Weak::new());
        self.entries.invalidate_all();
    }
}

impl<V> Ticket<'_, V> {
    /// Ends a shared load with the loader's error.
    pub fn fail(mut self, error: Arc<dyn Any + Send + Sync>) {
        self.unregister(|| {});
        self.tell(Err(error));
    }

    fn tell(&self, outcome: Outcome<V>) {
        // It fails when nobody follows.
        let _ = self.outcome.send(Some(outcome));
    }

    fn unregister(&mut self, if_still_registered: impl FnOnce()) {
        let Some(own) = self.load.take() else { return };
        let mut loads = self.shard.lock();
        if loads.get(&self.key).is_some_and(|load| load.same_channel(&own)) {
            loads.remove(&self.key);
            if_still_registered();
        }
    }
}

impl<V> Drop for Ticket<'_, V> {
    fn drop(&mut self) {
        self.unregister(|| {});
    }
}
