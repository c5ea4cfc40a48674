use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use staunch_core::{
    events::{Emitter, What},
    internal::Padded,
};
use thread_local::ThreadLocal;

/// What answered a read.
#[derive(Clone, Copy)]
pub(crate) enum Tier {
    Local,
    Redis,
    Loader,
    Coalesced,
    Filter,
    Stale,
}

const TIER_NAMES: [&str; 6] = ["local", "redis", "loader", "coalesced", "filter", "stale"];

/// Counts since a cache was built. Each key that a read answers is in one of the first six.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Answered from this process's memory.
    pub local_hits: u64,
    /// Answered by Redis.
    pub redis_hits: u64,
    /// Answered by the caller's own loader.
    pub loaded: u64,
    /// Answered by another caller's trip to Redis or to the loader.
    pub coalesced: u64,
    /// Turned away by the filter.
    pub filtered: u64,
    /// Answered with an expired value, after the loader failed.
    pub stale: u64,
    /// Calls of a loader that ended.
    pub loads: u64,
    /// Those of them that failed.
    pub failed_loads: u64,
}

impl Stats {
    /// The share of answered reads that this process's memory answered.
    pub fn local_hit_rate(&self) -> f64 {
        let others = self.redis_hits + self.loaded + self.coalesced + self.filtered + self.stale;
        self.local_hits as f64 / (self.local_hits + others).max(1) as f64
    }

    /// The share that Redis answered, of the reads that it or the loader did.
    pub fn redis_hit_rate(&self) -> f64 {
        self.redis_hits as f64 / (self.redis_hits + self.loaded).max(1) as f64
    }
}

pub(crate) struct Telemetry {
    pub events: Emitter,
    reads: ThreadLocal<Padded<[AtomicU64; TIER_NAMES.len()]>>,
    loads: AtomicU64,
    failed_loads: AtomicU64,
}

impl Telemetry {
    pub fn new(events: Emitter) -> Self {
        Self { events, reads: ThreadLocal::new(), loads: 0.into(), failed_loads: 0.into() }
    }

    #[inline]
    pub fn read(&self, tier: Tier) {
        // Only this thread writes it, which spares a locked instruction.
        let count = &self.reads.get_or_default().0[tier as usize];
        count.store(count.load(Relaxed) + 1, Relaxed);
        if self.events.has_listeners() {
            self.events.emit(What::CacheRead { tier: TIER_NAMES[tier as usize] });
        }
    }

    pub fn load(&self, succeeded: bool) {
        self.loads.fetch_add(1, Relaxed);
        self.failed_loads.fetch_add((!succeeded).into(), Relaxed);
        self.events
            .emit(What::CacheLoad { outcome: if succeeded { "success" } else { "failure" } });
    }

    pub fn stats(&self) -> Stats {
        let count = |tier: Tier| self.reads.iter().map(|r| r.0[tier as usize].load(Relaxed)).sum();
        Stats {
            local_hits: count(Tier::Local),
            redis_hits: count(Tier::Redis),
            loaded: count(Tier::Loader),
            coalesced: count(Tier::Coalesced),
            filtered: count(Tier::Filter),
            stale: count(Tier::Stale),
            loads: self.loads.load(Relaxed),
            failed_loads: self.failed_loads.load(Relaxed),
        }
    }
}
