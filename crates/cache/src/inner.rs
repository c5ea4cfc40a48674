//! What the clones of a cache share.

use std::{
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use staunch_core::events::{Emitter, What};
use tokio::{runtime::Handle, sync::Semaphore, time::Instant};

use crate::{
    Cacheable,
    backlog::Backlog,
    doubt::Doubts,
    entry::Entry,
    filter::Filter,
    hot::{Heat, Tracker},
    loader_permits::LoaderPermits,
    local::Local,
    settings::{Settings, TtlOf},
    shared::SharedTier,
    stats::{Telemetry, Tier},
};

/// Past this many loads in the queue, more are refused.
const MAX_WAITING_LOADS: usize = 10_000;

pub(crate) struct Inner<V> {
    pub settings: Settings,
    pub local: Local<V>,
    pub shared: Option<Arc<dyn SharedTier>>,
    pub filter: Arc<dyn Filter>,
    pub ttl_of: Option<TtlOf<V>>,
    pub backlog: Backlog,
    pub doubts: Doubts,
    pub telemetry: Telemetry,
    pub running_loads: LoaderPermits,
    pub admitted_loads: Semaphore,
    /// An entry tells the tracker of its reads this many at a time, to spare it the lock.
    reads_per_count: u32,
    pub runtime: Handle,
    /// Owns the task that hears other processes, and starts it again if its runtime has stopped.
    pub keep_listening: OnceLock<Box<dyn Fn() + Send + Sync>>,
    pub hot: Mutex<Tracker>,
}

impl<V: Cacheable> Inner<V> {
    pub fn start(
        settings: Settings,
        ttl_of: Option<TtlOf<V>>,
        events: Emitter,
        shared: Option<Arc<dyn SharedTier>>,
        filter: Arc<dyn Filter>,
    ) -> Arc<Self> {
        let max_loads = (settings.max_loads as usize).min(Semaphore::MAX_PERMITS / 2);
        Arc::new(Self {
            local: Local::new(settings.local_capacity, settings.max_value_bytes),
            ttl_of,
            doubts: Doubts::default(),
            backlog: Backlog::default(),
            telemetry: Telemetry::new(events),
            running_loads: LoaderPermits::new(max_loads),
            admitted_loads: Semaphore::new(max_loads + MAX_WAITING_LOADS),
            reads_per_count: (settings.hot_threshold / 64).clamp(1, 16).next_power_of_two(),
            runtime: Handle::current(),
            keep_listening: OnceLock::new(),
            hot: Mutex::new(Tracker::new(settings.hot_threshold, Instant::now())),
            settings,
            shared,
            filter,
        })
    }

    /// How long a value, or "not found", may be kept.
    pub fn ttl_of(&self, value: Option<&V>) -> Duration {
        match (value, &self.ttl_of) {
            (Some(value), Some(ttl_of)) => ttl_of(value).min(self.settings.ttl),
            (Some(_), None) => self.settings.ttl,
            (None, _) => self.settings.not_found_ttl,
        }
    }

    /// The key's fresh entry in memory, and whether this caller is the one to refresh it.
    #[inline]
    pub fn hit(&self, key: &str) -> Option<(Arc<Entry<V>>, bool)> {
        self.hit_at(key, Instant::now)
    }

    #[inline]
    pub fn hit_at(
        &self,
        key: &str,
        now: impl FnOnce() -> Instant,
    ) -> Option<(Arc<Entry<V>>, bool)> {
        let (entry, now) = (self.local.get(key)?, now());
        if now >= entry.fresh_until {
            return None;
        }
        self.telemetry.read(Tier::Local);
        if entry.reads.fetch_add(1, Relaxed) & (self.reads_per_count - 1) != 0 {
            return Some((entry, false));
        }
        let due = self.heat(&entry, self.reads_per_count, now) != Heat::Cold
            && now >= entry.refresh_at
            && !entry.refreshing.swap(true, Relaxed);
        Some((entry, due))
    }

    /// Tells the tracker of reads, and says how hot their key is.
    pub fn heat(&self, entry: &Entry<V>, reads: u32, now: Instant) -> Heat {
        let heat = self.hot.lock().count(&entry.key, reads, now);
        if heat == Heat::BecameHot {
            self.telemetry.events.emit(What::HotKey);
        }
        heat
    }
}
