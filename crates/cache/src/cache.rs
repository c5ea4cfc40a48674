use std::{
    collections::HashMap,
    fmt,
    future::Pending,
    hash::BuildHasher,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{Either, MapOk, TryFutureExt};
use parking_lot::Mutex;
use staunch_core::{
    SettingError,
    events::{Emitter, What},
};
use tokio::{runtime::Handle, sync::Semaphore, time::Instant};

use crate::{
    Builder, Cacheable, Error, HotKey, Stats,
    backlog::Backlog,
    builder::{Settings, TtlOf},
    doubt::Doubts,
    entry::Entry,
    filter::Filter,
    hot::{Heat, Tracker},
    loader_permits::LoaderPermits,
    local::Local,
    read::Loader,
    shared::{Key, SharedTier},
    stats::{Telemetry, Tier},
};

pub(crate) const MAX_KEY_BYTES: usize = 1024;
const MAX_BATCH_KEYS: usize = 10_000;
/// Past this many loads in the queue, more are refused.
const MAX_WAITING_LOADS: usize = 10_000;
/// How long a reader lends itself to a refresh, unless there is a soft timeout.
const REFRESH_TIME: Duration = Duration::from_millis(250);

/// A cache of values of one type, by text keys of up to 1,024 bytes. Clones share it.
pub struct Cache<V>(pub(crate) Arc<Inner<V>>);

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
    hot: Mutex<Tracker>,
}

impl<V: Cacheable> Cache<V> {
    /// Starts the settings of a cache whose entries live for at most `ttl`. On one Redis, caches of
    /// the same name share entries as those of two processes do, so build each once and clone it.
    pub fn builder(name: impl AsRef<str>, ttl: Duration) -> Builder<V> {
        Builder::new(name.as_ref(), ttl)
    }

    /// The key's value from the nearest tier that has it, or else from `load`, whose `None` means
    /// "not found".
    ///
    /// If another caller is loading the key, this one waits for that load. Now and then the reader
    /// of a hot key runs `load` for up to 250 ms, shortly before the entry expires.
    ///
    /// What `load` reads on a transaction of `staunch::sql` is cached only if it was committed and
    /// current. Otherwise this caller alone gets it.
    ///
    /// # Cancel safety
    /// If the caller that is loading is dropped, one that was waiting takes over.
    pub async fn get_or_load<E, F>(
        &self,
        key: &str,
        load: impl FnOnce() -> F,
    ) -> Result<Option<V>, Error<E>>
    where
        F: Future<Output = Result<Option<V>, E>>,
        E: Send + Sync + 'static,
    {
        let hit = self.0.hit(key);
        if let Some((entry, false)) = &hit {
            return Ok(entry.value.clone());
        }
        // Boxed, so that a hit does not pay for the size of a miss.
        let entry = Box::pin(async move {
            let due = Vec::from_iter(hit.is_some().then_some(0));
            let mut answer = [hit.map(|(entry, _)| entry)];
            self.0.read_and_refresh(&[key], &mut answer, due, load_once(load)).await?;
            let [entry] = answer;
            Ok::<_, Error<E>>(entry)
        });
        Ok(entry.await?.and_then(take_value))
    }

    /// The values of up to 10,000 keys, in their order. The keys that memory lacks are looked up in
    /// one trip to Redis, and those still missing go to one call of `load`, which leaves out of its
    /// map any that it does not find.
    ///
    /// Keys that other callers are loading are waited for. `load` is called again only if such a caller
    /// gives up, or to refresh hot keys.
    pub async fn get_many_or_load<E, F, S: BuildHasher>(
        &self,
        keys: &[impl AsRef<str>],
        mut load: impl FnMut(Vec<String>) -> F,
    ) -> Result<Vec<Option<V>>, Error<E>>
    where
        F: Future<Output = Result<HashMap<String, V, S>, E>>,
        E: Send + Sync + 'static,
    {
        let fix = "a batch holds at most 10,000 keys";
        SettingError::unless(keys.len() <= MAX_BATCH_KEYS, "keys.len()", keys.len(), fix)?;
        let keys: Vec<&str> = keys.iter().map(AsRef::as_ref).collect();
        let (mut answers, mut due) = (Vec::with_capacity(keys.len()), Vec::new());
        let now = Instant::now();
        for (index, key) in keys.iter().enumerate() {
            let hit = self.0.hit_at(key, || now);
            due.extend(matches!(hit, Some((_, true))).then_some(index));
            answers.push(hit.map(|(entry, _)| entry));
        }
        let load = |missing: Vec<Key>| {
            load(missing.iter().map(|key| key.to_string()).collect())
                .map_ok(move |mut found| missing.iter().map(|key| found.remove(&**key)).collect())
        };
        self.0.read_and_refresh(&keys, &mut answers, due, load).await?;
        Ok(answers.into_iter().map(|entry| entry.and_then(take_value)).collect())
    }

    /// What has answered this process's reads so far.
    pub fn stats(&self) -> Stats {
        self.0.telemetry.stats()
    }

    /// The keys that were hot in this process in this minute or the last, hottest first.
    pub fn hot_keys(&self) -> Vec<HotKey> {
        self.0.hot.lock().hottest_first(Instant::now())
    }
}

type LoadingOne<F, V, E> =
    Either<MapOk<F, fn(Option<V>) -> Vec<Option<V>>>, Pending<Result<Vec<Option<V>>, E>>>;

/// A lone key is loaded at most once, since its load ends the read.
pub(crate) fn load_once<V, E, F: Future<Output = Result<Option<V>, E>>>(
    load: impl FnOnce() -> F,
) -> impl FnMut(Vec<Key>) -> LoadingOne<F, V, E> {
    let mut load = Some(load);
    move |_| match load.take() {
        Some(load) => Either::Left(load().map_ok((|value| vec![value]) as fn(_) -> _)),
        None => Either::Right(std::future::pending()),
    }
}

pub(crate) fn take_value<V: Clone>(entry: Arc<Entry<V>>) -> Option<V> {
    Arc::try_unwrap(entry).map_or_else(|shared| shared.value.clone(), |own| own.value)
}

impl<V: Cacheable> Inner<V> {
    pub fn start(
        settings: Settings,
        ttl_of: Option<TtlOf<V>>,
        events: Emitter,
        shared: Option<Arc<dyn SharedTier>>,
        filter: Arc<dyn Filter>,
    ) -> Cache<V> {
        let max_loads = (settings.max_loads as usize).min(Semaphore::MAX_PERMITS / 2);
        Cache(Arc::new(Self {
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
        }))
    }

    async fn read_and_refresh<E: Send + Sync + 'static>(
        &self,
        keys: &[&str],
        answers: &mut [Option<Arc<Entry<V>>>],
        due: Vec<usize>,
        mut load: impl Loader<V, E>,
    ) -> Result<(), Error<E>> {
        if answers.iter().any(Option::is_none) {
            self.read(keys, answers, &mut load, &AtomicBool::new(false)).await?;
        }
        if !due.is_empty() {
            let limit = self.settings.soft_timeout.unwrap_or(REFRESH_TIME);
            Box::pin(self.refresh(answers, due, &mut load, limit)).await;
        }
        Ok(())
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
    fn hit_at(&self, key: &str, now: impl FnOnce() -> Instant) -> Option<(Arc<Entry<V>>, bool)> {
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

impl<V> Clone for Cache<V> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<V> fmt::Debug for Cache<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.0.telemetry.events.name()).finish()
    }
}
