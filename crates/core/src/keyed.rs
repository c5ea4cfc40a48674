//! One value for each key, in bounded memory.

use std::{
    any::Any,
    borrow::Borrow,
    collections::HashMap,
    fmt,
    hash::Hash,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::RwLock;

/// A value that can say whether dropping it would lose anything.
pub trait Idle {
    /// True if nobody is using it and a fresh one would behave much the same.
    fn is_idle(&self) -> bool;

    /// True while a second value for the same key would break a promise, such as a limit's.
    fn is_irreplaceable(&self) -> bool {
        false
    }
}

/// A policy, breaker or limit for each key, such as a host or a tenant. Clones share them.
///
/// When it is full, the eighth that is easiest to lose makes room: idle ones first, and among
/// equals the least recently used. A limiter that has calls in flight is never dropped, even if that
/// takes more room.
pub struct Keyed<K, V>(Arc<Shared<K, V>>);

struct Shared<K, V> {
    capacity: usize,
    make: Box<dyn Fn(&K) -> V + Send + Sync>,
    map: RwLock<Map<K, V>>,
}

struct Map<K, V> {
    entries: HashMap<K, Entry<V>>,
    /// The clock for recency. It ticks only on inserts, so that look-ups seldom write.
    inserts: u64,
    /// The size at which room is next made, if irreplaceable values filled the capacity.
    stretched_to: usize,
}

struct Entry<V> {
    value: V,
    used: AtomicU64,
}

impl<K: Hash + Eq, V: Idle + Clone> Keyed<K, V> {
    /// Keeps up to `capacity` values, and at least one, each made by `make`.
    pub fn new(capacity: usize, make: impl Fn() -> V + Send + Sync + 'static) -> Self {
        Self::from_key(capacity, move |_| make())
    }

    /// As [`new`](Self::new), and `make` is told the key.
    pub fn from_key(capacity: usize, make: impl Fn(&K) -> V + Send + Sync + 'static) -> Self {
        let map = RwLock::new(Map { entries: HashMap::new(), inserts: 0, stretched_to: 0 });
        Self(Arc::new(Shared { capacity: capacity.max(1), make: Box::new(make), map }))
    }

    /// The value for `key`, made now if there is none.
    pub fn get<Q>(&self, key: &Q) -> V
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if let Some(value) = self.0.map.read().touch(key) {
            return value;
        }
        let mut map = self.0.map.write();
        if let Some(value) = map.touch(key) {
            return value;
        }
        if map.entries.len() >= self.0.capacity.max(map.stretched_to) {
            map.make_room(self.0.capacity);
        }
        let key = key.to_owned();
        let value = (self.0.make)(&key);
        let used = AtomicU64::new(map.inserts);
        map.entries.insert(key, Entry { value: value.clone(), used });
        map.inserts += 1;
        value
    }

    /// Every key that is kept now, with its value.
    pub fn entries(&self) -> Vec<(K, V)>
    where
        K: Clone,
    {
        let map = self.0.map.read();
        map.entries.iter().map(|(key, entry)| (key.clone(), entry.value.clone())).collect()
    }
}

impl<K: Send + Sync + 'static, V: Send + Sync + 'static> Keyed<K, V> {
    /// A handle that names neither type, and keeps nothing alive.
    pub fn downgrade(&self) -> Weak<dyn Any + Send + Sync> {
        Arc::<Shared<K, V>>::downgrade(&self.0)
    }

    /// The map behind a handle from [`downgrade`](Self::downgrade), if it has these types.
    pub fn downcast(handle: Arc<dyn Any + Send + Sync>) -> Option<Self> {
        handle.downcast().ok().map(Self)
    }
}

impl<K: Hash + Eq, V: Idle + Clone> Map<K, V> {
    fn touch<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let entry = self.entries.get(key)?;
        if entry.used.load(Relaxed) != self.inserts {
            entry.used.store(self.inserts, Relaxed);
        }
        Some(entry.value.clone())
    }

    /// Evicts in batches, so that the scan costs each insert a constant share.
    fn make_room(&mut self, capacity: usize) {
        let mut ranked: Vec<_> = (self
            .entries
            .extract_if(|_, entry| !entry.value.is_irreplaceable()))
        .map(|(key, entry)| ((!entry.value.is_idle(), entry.used.load(Relaxed)), key, entry))
        .collect();
        let irreplaceable = self.entries.len();
        let idle = ranked.iter().filter(|((busy, _), ..)| !busy).count();
        // A batch does not reach past the idle ones unless they are too few to be worth the scan.
        let batch = idle.clamp(capacity.div_ceil(64), capacity.div_ceil(8));
        let evict = irreplaceable + ranked.len() + batch - capacity;
        if evict < ranked.len() {
            ranked.select_nth_unstable_by_key(evict, |(rank, ..)| *rank);
            self.entries.extend(ranked.into_iter().skip(evict).map(|(_, key, entry)| (key, entry)));
        }
        self.stretched_to = irreplaceable + irreplaceable.div_ceil(64);
    }
}

impl<K, V> Clone for Keyed<K, V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, V> fmt::Debug for Keyed<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyed").field("capacity", &self.0.capacity).finish_non_exhaustive()
    }
}
