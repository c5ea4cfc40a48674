//! A bounded map whose entries expire, and leave in no other way unless they are removed.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::store::{Change, StoreError};

/// Enough that growing one shard of a million records stalls its callers for about a millisecond.
const SHARDS: usize = 64;
/// Each update frees up to this many expired entries, which outruns the one that it may add.
const FREED_PER_UPDATE: usize = 16;

pub(super) trait Weigh {
    /// The bytes that the value keeps on the heap.
    fn weight(&self) -> usize;
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) entries: usize,
    pub(super) bytes: usize,
}

pub(super) struct Table<V> {
    shards: Box<[Mutex<Shard<V>>]>,
    hasher: RandomState,
    epoch: Instant,
    entries: AtomicUsize,
    bytes: AtomicUsize,
}

/// When an entry expires in nanoseconds, and a number that makes the pair unique.
type Expiry = (u64, u64);

struct Shard<V> {
    values: HashMap<Arc<str>, (V, Expiry)>,
    by_expiry: BTreeMap<Expiry, Arc<str>>,
    writes: u64,
}

fn nanos(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}

impl<V: Weigh> Table<V> {
    pub(super) fn new() -> Self {
        let shard = |_| Shard { values: HashMap::new(), by_expiry: BTreeMap::new(), writes: 0 };
        Self {
            shards: (0..SHARDS).map(shard).map(Mutex::new).collect(),
            hasher: RandomState::new(),
            epoch: Instant::now(),
            entries: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
        }
    }

    /// Changes one entry atomically. `decide` gets the live entry and the time. A new entry is
    /// refused if the table is at its `limits`.
    pub(super) fn update<R>(
        &self,
        key: &Arc<str>,
        limits: Option<Limits>,
        decide: impl FnOnce(Option<&V>, Duration) -> (Change<V>, R),
    ) -> Result<R, StoreError> {
        let full = || {
            limits.is_some_and(|most| {
                self.entries.load(Relaxed) >= most.entries || self.bytes.load(Relaxed) >= most.bytes
            })
        };
        if full() {
            self.free_everywhere(FREED_PER_UPDATE);
        }
        let mut guard = self.shards[self.hasher.hash_one(key) as usize % SHARDS].lock();
        let shard = &mut *guard;
        let now = self.epoch.elapsed();
        self.free(shard, now, FREED_PER_UPDATE);

        let slot = shard.values.get_mut(key);
        let live = slot.as_ref().filter(|(_, expiry)| expiry.0 > nanos(now));
        let (change, reply) = decide(live.map(|(value, _)| value), now);
        match change {
            Change::Keep => {}
            Change::Remove => self.remove(shard, key),
            Change::Put { entry, expires } => {
                if slot.is_none() && full() {
                    return Err(StoreError::Full);
                }
                shard.writes += 1;
                let expiry = (nanos(expires), shard.writes);
                self.bytes.fetch_add(Self::cost(key, &entry), Relaxed);
                let stored_key = if let Some(slot) = slot {
                    let (old, old_expiry) = std::mem::replace(slot, (entry, expiry));
                    self.bytes.fetch_sub(Self::cost(key, &old), Relaxed);
                    shard.by_expiry.remove(&old_expiry)
                } else {
                    self.entries.fetch_add(1, Relaxed);
                    shard.values.insert(key.clone(), (entry, expiry));
                    None
                };
                shard.by_expiry.insert(expiry, stored_key.unwrap_or_else(|| key.clone()));
            }
        }
        Ok(reply)
    }

    /// Shows each live entry with the time, a shard at a time.
    pub(super) fn for_each(&self, mut visit: impl FnMut(&str, &V, Duration)) {
        for shard in &self.shards {
            let mut shard = shard.lock();
            let now = self.epoch.elapsed();
            self.free(&mut shard, now, usize::MAX);
            shard.values.iter().for_each(|(key, (value, _))| visit(key, value, now));
        }
    }

    pub(super) fn len(&self) -> usize {
        self.free_everywhere(usize::MAX);
        self.entries.load(Relaxed)
    }

    /// Counts the slots twice, for the room that both maps keep spare.
    fn cost(key: &str, value: &V) -> usize {
        let slots = size_of::<(Arc<str>, (V, Expiry))>() + size_of::<(Expiry, Arc<str>)>();
        2 * slots + key.len() + value.weight()
    }

    fn free_everywhere(&self, most_per_shard: usize) {
        let now = self.epoch.elapsed();
        self.shards.iter().for_each(|shard| self.free(&mut shard.lock(), now, most_per_shard));
    }

    fn free(&self, shard: &mut Shard<V>, now: Duration, most: usize) {
        for _ in 0..most {
            let first = shard.by_expiry.first_entry().filter(|first| first.key().0 <= nanos(now));
            let Some(key) = first.map(|first| first.remove()) else { break };
            self.remove(shard, &key);
        }
    }

    fn remove(&self, shard: &mut Shard<V>, key: &str) {
        if let Some((value, expiry)) = shard.values.remove(key) {
            shard.by_expiry.remove(&expiry);
            self.entries.fetch_sub(1, Relaxed);
            self.bytes.fetch_sub(Self::cost(key, &value), Relaxed);
        }
        if shard.values.capacity() > 8 * shard.values.len().max(64) {
            shard.values.shrink_to(2 * shard.values.len());
        }
    }
}
