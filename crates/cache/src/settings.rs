//! What a cache's builder has settled.

use std::time::Duration;

pub(crate) const SECOND_INVALIDATION: Duration = Duration::from_millis(500);

pub(crate) type TtlOf<V> = Box<dyn Fn(&V) -> Duration + Send + Sync>;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub ttl: Duration,
    pub jitter: f64,
    pub not_found_ttl: Duration,
    pub max_value_bytes: usize,
    pub local_capacity: u64,
    /// `None` without Redis, when no other process can invalidate.
    pub local_ttl: Option<Duration>,
    pub timeout: Duration,
    pub lease: Duration,
    pub max_loads: u32,
    pub serve_stale: Duration,
    pub soft_timeout: Option<Duration>,
    pub second_invalidation: Option<Duration>,
    pub hot_threshold: u32,
    pub filter_keys: Option<u32>,
}
