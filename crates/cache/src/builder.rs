use std::{fmt, sync::Arc, time::Duration};

use staunch_core::{
    SettingError,
    events::{Emitter, Event, Part},
};

use crate::{
    Cache, Cacheable,
    inner::Inner,
    settings::{SECOND_INVALIDATION, Settings, TtlOf},
};

const LONGEST_NOT_FOUND: Duration = Duration::from_secs(300);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// Settings for a [`Cache`], checked by [`build`](Self::build).
#[must_use]
pub struct Builder<V> {
    settings: Settings,
    events: Emitter,
    #[cfg(feature = "redis")]
    redis: crate::redis::Settings,
    ttl_of: Option<TtlOf<V>>,
}

impl<V: Cacheable> Cache<V> {
    /// Starts the settings of a cache whose entries live for at most `ttl`. On one Redis, caches of
    /// the same name share entries as those of two processes do, so build each once and clone it.
    pub fn builder(name: impl AsRef<str>, ttl: Duration) -> Builder<V> {
        Builder::new(name.as_ref(), ttl)
    }
}

impl<V: Cacheable> Builder<V> {
    fn new(name: &str, ttl: Duration) -> Self {
        let settings = Settings {
            ttl,
            jitter: 0.1,
            not_found_ttl: (ttl / 10).min(LONGEST_NOT_FOUND),
            max_value_bytes: 1 << 20,
            local_capacity: 64 << 20,
            local_ttl: None,
            timeout: Duration::from_secs(30),
            // Long enough to outlast a busy runtime, and about what a reader will wait.
            lease: Duration::from_secs(3),
            // A few times a usual connection pool, so that the pool is busy but its queue short.
            max_loads: 64,
            serve_stale: Duration::ZERO,
            soft_timeout: None,
            second_invalidation: None,
            hot_threshold: 1000,
            filter_keys: None,
        };
        Self {
            settings,
            events: Emitter::new(name).of(Part::Cache),
            #[cfg(feature = "redis")]
            redis: crate::redis::Settings::default(),
            ttl_of: None,
        }
    }

    /// Shortens each entry's TTL by a random share up to this, so that entries loaded together do
    /// not expire together. The default is 0.1.
    pub fn jitter(mut self, share: f64) -> Self {
        self.settings.jitter = share;
        self
    }

    /// Lets the loader choose each entry's TTL, up to the cache's own, by what it puts in the value:
    /// `.ttl_of(|token| token.expires_in)`. It counts from the start of the load.
    pub fn ttl_of(mut self, ttl: impl Fn(&V) -> Duration + Send + Sync + 'static) -> Self {
        self.ttl_of = Some(Box::new(ttl));
        self
    }

    /// How long "not found" is remembered: at most the TTL and 5 minutes, and zero for not at all.
    /// The default is a tenth of the TTL, up to that limit.
    pub fn not_found_ttl(mut self, ttl: Duration) -> Self {
        self.settings.not_found_ttl = ttl;
        self
    }

    /// A value that is larger when serialised is returned and reported, but not stored. The default
    /// is 1 MiB.
    pub fn max_value_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_value_bytes = bytes;
        self
    }

    /// The size of the in-process tier, counting values as serialised. The default is 64 MiB.
    pub fn local_capacity_bytes(mut self, bytes: u64) -> Self {
        self.settings.local_capacity = bytes;
        self
    }

    /// The limit on a read that misses, its waiting and its loader included. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// How many loaders may run at once in this process. The default is 64.
    pub fn max_loads(mut self, loads: u32) -> Self {
        self.settings.max_loads = loads;
        self
    }

    /// When a load fails, answers with this process's entry if it expired less than `window` ago.
    /// An invalidated entry is never served. Off by default.
    pub fn serve_stale(mut self, window: Duration) -> Self {
        self.settings.serve_stale = window;
        self
    }

    /// How long a read that has an older value waits for a new one. After that,
    /// [`get_or_spawn`](Cache::get_or_spawn) gives an entry that `serve_stale` allows while the load
    /// goes on, and `get_or_load` gives up a refresh. By default only the second happens, at 250 ms.
    pub fn soft_timeout(mut self, timeout: Duration) -> Self {
        self.settings.soft_timeout = Some(timeout);
        self
    }

    /// Repeats each invalidation after 500 ms, for loaders that read a replica without `staunch::sql`.
    pub fn invalidate_twice(self) -> Self {
        self.invalidate_twice_after(SECOND_INVALIDATION)
    }

    /// Repeats each invalidation after `delay`, which should exceed the replica's lag.
    pub fn invalidate_twice_after(mut self, delay: Duration) -> Self {
        self.settings.second_invalidation = Some(delay);
        self
    }

    /// A key with more reads than this in a minute is hot. The default is 1,000.
    pub fn hot_threshold(mut self, reads_per_minute: u32) -> Self {
        self.settings.hot_threshold = reads_per_minute;
        self
    }

    /// Turns away keys that cannot exist, once [`Cache::build_filter`] has listed those that do.
    /// With `expected_keys` in it, about 1% of the others still get through.
    pub fn filter(mut self, expected_keys: u32) -> Self {
        self.settings.filter_keys = Some(expected_keys);
        self
    }

    /// Sends `listener` the events of the cache and its breaker.
    pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        let listener = Arc::new(listener);
        #[cfg(feature = "redis")]
        self.redis.listeners.push(listener.clone());
        self.events.listen(move |event| listener(event));
        self
    }

    /// Builds the cache. It succeeds even while Redis is down.
    ///
    /// # Errors
    /// A setting makes no sense.
    pub async fn build(self) -> Result<Cache<V>, SettingError> {
        let name = self.events.name().to_owned();
        self.check().map_err(|error| error.of(&name))?;
        #[cfg(feature = "redis")]
        if let Some(redis) = self.redis.handle.clone() {
            let built =
                crate::redis::build(redis, self.redis, self.settings, self.ttl_of, self.events)
                    .await;
            return built.map_err(|error| error.of(&name));
        }
        let filter = Arc::new(crate::filter::InProcess::new(self.settings.not_found_ttl));
        Ok(Cache(Inner::start(self.settings, self.ttl_of, self.events, None, filter)))
    }

    fn check(&self) -> Result<(), SettingError> {
        let settings = &self.settings;
        let name = self.events.name().len();
        SettingError::unless((1..=255).contains(&name), "name.len()", name, "it must be 1 to 255")?;
        check_time("ttl", settings.ttl)?;
        check_time("timeout", settings.timeout)?;
        check_time("invalidate_twice_after", settings.second_invalidation.unwrap_or(YEAR))?;
        let (jitter, stale, absent) =
            (settings.jitter, settings.serve_stale, settings.not_found_ttl);
        SettingError::unless((0.0..1.0).contains(&jitter), "jitter", jitter, "it must be in 0..1")?;
        SettingError::unless(stale <= YEAR, "serve_stale", stale, "it must be at most a year")?;
        let fix = "it must be at most the TTL and 5 minutes";
        SettingError::unless(
            absent <= settings.ttl.min(LONGEST_NOT_FOUND),
            "not_found_ttl",
            absent,
            fix,
        )?;
        let (keys, fix) = (settings.filter_keys.unwrap_or(1), "it must be 1 to 100,000,000");
        SettingError::unless((1..=100_000_000).contains(&keys), "filter", keys, fix)?;
        SettingError::if_zero("max_loads", settings.max_loads)?;
        SettingError::if_zero("hot_threshold", settings.hot_threshold)
    }
}

pub(crate) fn check_time(setting: &str, value: Duration) -> Result<(), SettingError> {
    let sensible = (Duration::from_millis(1)..=YEAR).contains(&value);
    SettingError::unless(sensible, setting, value, "it must be 1 ms to a year")
}

#[cfg(feature = "redis")]
impl<V> Builder<V> {
    /// Shares entries, loads and invalidations with every cache of this name on that Redis.
    pub fn redis(mut self, redis: staunch_redis::Redis) -> Self {
        self.redis.handle = Some(redis);
        self
    }

    /// With Redis, how long this process answers from memory before it asks again. That bounds how
    /// stale it can be if it misses an invalidation's message. The default is 5 s; with zero, every
    /// read asks Redis.
    pub fn local_ttl(mut self, ttl: Duration) -> Self {
        self.redis.local_ttl = ttl;
        self
    }

    /// How long Redis gets to answer before a read goes on without it. The default is 250 ms.
    pub fn redis_timeout(mut self, timeout: Duration) -> Self {
        self.redis.timeout = timeout;
        self
    }

    /// The breaker in front of Redis. The default opens after 1 s of failures, and stays open for
    /// 1 s at first and 5 s at most.
    pub fn breaker(mut self, breaker: staunch_breaker::Breaker) -> Self {
        self.redis.breaker = breaker;
        self
    }

    /// How long other processes wait for a loader that died. For a live one they wait half as long
    /// again, and then load too. The default is 3 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// Counts an invalidation as landed only once this many replicas have it.
    pub fn wait_for_replicas(mut self, replicas: usize) -> Self {
        self.redis.replicas = replicas;
        self
    }
}

impl<V> fmt::Debug for Builder<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Builder").field(&self.events.name()).field(&self.settings).finish()
    }
}
