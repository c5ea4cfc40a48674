//! A bounded map whose entries expire, and leave in no other way unless they are removed.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use hashbrown::HashTable;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::room::{Room, Scope, Size};
use crate::store::{Change, StoreError};

/// Enough that growing one shard of a million records stalls its callers for about a millisecond.
const SHARDS: usize = 64;
/// Each update frees up to this many expired entries, which outruns the one that it may add.
const FREED_PER_UPDATE: usize = 16;

/// An entry's share of the two indexes with their spare room, and of the allocator's headers.
const OVERHEAD: usize = 160;

pub(super) trait Stored {
    /// The bytes that the value keeps on the heap.
    fn weight(&self) -> usize;

    /// Whether [`Table::for_each_pending`] shows it.
    fn is_pending(&self) -> bool;
}

pub(super) struct Table<V> {
    shards: Box<[Mutex<Shard<V>>]>,
    hasher: RandomState,
    epoch: Instant,
    room: Room,
}

/// When an entry expires in nanoseconds, and a number that makes the pair unique.
type Expiry = (u64, u64);

struct Slot<V> {
    key: Box<str>,
    value: V,
    scope: Scope,
    expiry: Expiry,
}

/// The indexes keep the key's hash, so that a key is hashed once and growing reads no keys.
struct Shard<V> {
    slots: HashTable<(u64, Box<Slot<V>>)>,
    /// The settled entries, and then the pending ones, so that those can be listed alone.
    by_expiry: [BTreeMap<Expiry, u64>; 2],
    writes: u64,
}

fn nanos(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}

impl<V: Stored> Table<V> {
    pub(super) fn new() -> Self {
        let shard = |_| Shard { slots: HashTable::new(), by_expiry: Default::default(), writes: 0 };
        Self {
            shards: (0..SHARDS).map(shard).map(Mutex::new).collect(),
            hasher: RandomState::new(),
            epoch: Instant::now(),
            room: Room::default(),
        }
    }

    /// Changes one entry atomically. `decide` gets the live entry and the time. A new entry is
    /// refused if the table is at its `limits`, or the entry's `scope` has had its share.
    pub(super) fn update<R>(
        &self,
        key: &str,
        scope: Option<&str>,
        limits: Option<Size>,
        decide: impl FnOnce(Option<&V>, Duration) -> (Change<V>, R),
    ) -> Result<R, StoreError> {
        let scope = scope.map(|scope| self.hasher.hash_one(scope));
        let full = || limits.is_some_and(|most| self.room.is_full_for(scope, most));
        if full() {
            self.free_everywhere(FREED_PER_UPDATE);
        }
        let hash = self.hasher.hash_one(key);
        // The table inside uses the hash's lowest and highest bits.
        let mut guard = self.shards[(hash >> 32) as usize % SHARDS].lock();
        let shard = &mut *guard;
        let now = self.epoch.elapsed();
        self.free(shard, now, FREED_PER_UPDATE);

        let found = shard.slots.find_mut(hash, |(same, slot)| *same == hash && *slot.key == *key);
        let slot = found.map(|(_, slot)| slot);
        let live = slot.as_ref().filter(|slot| slot.expiry.0 > nanos(now));
        let (change, reply) = decide(live.map(|slot| &slot.value), now);
        match (change, slot) {
            (Change::Keep, _) | (Change::Remove, None) => {}
            (Change::Remove, Some(slot)) => {
                let expiry = slot.expiry;
                self.remove(shard, hash, expiry);
            }
            (Change::Put { .. }, None) if full() => return Err(StoreError::Full),
            (Change::Put { entry: value, expires }, slot) => {
                shard.writes += 1;
                let expiry = (nanos(expires), shard.writes);
                shard.by_expiry[usize::from(value.is_pending())].insert(expiry, hash);
                if let Some(slot) = slot {
                    let before = Self::cost(slot);
                    shard.by_expiry[usize::from(slot.value.is_pending())].remove(&slot.expiry);
                    (slot.value, slot.expiry) = (value, expiry);
                    self.room.change(slot.scope, Some(before), Some(Self::cost(slot)));
                } else {
                    let slot = Box::new(Slot { key: key.into(), value, scope, expiry });
                    self.room.change(scope, None, Some(Self::cost(&slot)));
                    shard.slots.insert_unique(hash, (hash, slot), |(hash, _)| *hash);
                }
            }
        }
        Ok(reply)
    }

    /// Shows each live pending entry with the time, a shard at a time.
    pub(super) fn for_each_pending(&self, mut visit: impl FnMut(&str, &V, Duration)) {
        for shard in &self.shards {
            let Shard { slots, by_expiry: [_, pending], .. } = &*shard.lock();
            let now = self.epoch.elapsed();
            for (expiry, hash) in pending.range((nanos(now).saturating_add(1), 0)..) {
                if let Some((_, slot)) = slots.find(*hash, |(_, slot)| slot.expiry == *expiry) {
                    visit(&slot.key, &slot.value, now);
                }
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.free_everywhere(usize::MAX);
        self.room.entries()
    }

    fn cost(slot: &Slot<V>) -> usize {
        OVERHEAD + size_of::<Slot<V>>() + slot.key.len() + slot.value.weight()
    }

    fn free_everywhere(&self, most_per_shard: usize) {
        let now = self.epoch.elapsed();
        self.shards.iter().for_each(|shard| self.free(&mut shard.lock(), now, most_per_shard));
    }

    fn free(&self, shard: &mut Shard<V>, now: Duration, most: usize) {
        for _ in 0..most {
            match shard.by_expiry.iter().filter_map(BTreeMap::first_key_value).min() {
                Some((&expiry, &hash)) if expiry.0 <= nanos(now) => {
                    self.remove(shard, hash, expiry)
                }
                _ => break,
            }
        }
    }

    fn remove(&self, shard: &mut Shard<V>, hash: u64, expiry: Expiry) {
        if let Ok(found) = shard.slots.find_entry(hash, |(_, slot)| slot.expiry == expiry) {
            let ((_, slot), _) = found.remove();
            shard.by_expiry[usize::from(slot.value.is_pending())].remove(&expiry);
            self.room.change(slot.scope, Some(Self::cost(&slot)), None);
        }
        if shard.slots.capacity() > 8 * shard.slots.len().max(64) {
            shard.slots.shrink_to(2 * shard.slots.len(), |(hash, _)| *hash);
        }
    }
}
