//! A Bloom filter of the keys that exist.
//!
//! It never rules out a key that exists, because:
//!
//! 1. It rules out nothing until a build has finished.
//! 2. A build lists the keys only after its empty filter is in place.
//! 3. From that moment, every invalidation in any process adds its key.
//! 4. It starts with the keys of the writes that are under way, which the listing may not see.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use fastbloom::AtomicBloomFilter;
use futures_util::{Stream, StreamExt};
use parking_lot::{Mutex, RwLock};
use staunch_core::{BoxError, SettingError, nested::Load};
use staunch_store::lease::{self, Owner, Renewal};
use tokio::time::Instant;

use crate::{
    Cache, Cacheable, StoreError, cache::Inner, doubt, invalidate::cacheable, shared::Key,
};

/// How long a builder that has died keeps others from building.
pub(crate) const BUILD_LEASE: Duration = Duration::from_secs(30);
const KEYS_PER_CALL: usize = 1024;

#[async_trait]
pub(crate) trait Filter: Send + Sync {
    /// Replaces the filter with one that has only the writes under way, unless one is being built.
    async fn begin(&self, builder: Owner, expected_keys: u32) -> Result<bool, StoreError>;
    /// Renews a builder's lease.
    async fn keep_building(&self, builder: Owner) -> Renewal;
    /// Discards the filter if this builder has yet to finish it.
    fn stop_building(&self, builder: Owner);
    async fn begin_write(&self, write: &Write);
    fn end_write(&self, write: &Write);
    async fn add(&self, keys: &[Key]) -> Result<(), StoreError>;
    /// Puts the filter to use, if it is still this builder's.
    async fn finish(&self, builder: Owner) -> Result<bool, StoreError>;
    async fn discard(&self) -> Result<(), StoreError>;
    async fn is_ready(&self) -> Result<bool, StoreError>;
    /// For each key in order, whether it cannot exist. Keys with no answer can.
    async fn rules_out(&self, keys: &[Key]) -> Vec<bool>;
}

pub(crate) struct Write {
    pub key: Key,
    pub began: Instant,
    pub number: u64,
}

/// Keeps a key in every filter that is built while this lives.
pub(crate) struct WriteUnderWay {
    filter: Arc<dyn Filter>,
    write: Write,
    may_land_later: AtomicBool,
}

impl WriteUnderWay {
    pub async fn begin<V>(cache: &Inner<V>, keys: &[Key]) -> Option<Arc<Self>> {
        let key = cache.settings.filter_keys.and(keys.first())?.clone();
        let write = Write { key, began: Instant::now(), number: rand::random() };
        let this = Self { filter: cache.filter.clone(), write, may_land_later: false.into() };
        this.filter.begin_write(&this.write).await;
        Some(Arc::new(this))
    }

    /// It is then left to run out.
    pub fn may_land_later(&self) {
        self.may_land_later.store(true, Relaxed);
    }
}

impl Drop for WriteUnderWay {
    fn drop(&mut self) {
        if !self.may_land_later.load(Relaxed) {
            self.filter.end_write(&self.write);
        }
    }
}

/// Lets another build begin at once if this one fails or is dropped.
struct Building<'a>(&'a dyn Filter, Owner);

impl Drop for Building<'_> {
    fn drop(&mut self) {
        self.0.stop_building(self.1);
    }
}

impl<V: Cacheable> Cache<V> {
    /// Builds the filter from every key that exists, and puts it to use. With Redis, one process
    /// builds it for all.
    ///
    /// `list` must start its query only when it is called, and must read the primary, which a
    /// transaction of `staunch::sql` sees to. Returns
    /// `false` if another build is under way, or if a [`clear`](Self::clear) overtook this one. Until
    /// a build has finished, every key gets through.
    ///
    /// # Errors
    /// The listing or Redis failed, or the cache has no [`filter`](crate::Builder::filter).
    pub async fn build_filter<K, E, S>(&self, list: impl FnOnce() -> S) -> Result<bool, StoreError>
    where
        S: Stream<Item = Result<K, E>>,
        K: AsRef<str>,
        E: Into<BoxError>,
    {
        let (filter, builder, size) =
            (&self.0.filter, Owner::random(), self.0.settings.filter_keys);
        SettingError::unless(size.is_some(), "filter", size, "building one needs its size")
            .map_err(StoreError::backend)?;
        let (building, asked_at) = (Building(&**filter, builder), Instant::now());
        if !filter.begin(builder, size.unwrap_or(1)).await? {
            return Ok(false);
        }
        let add_all = async {
            let (mut listed, mut keys) = (std::pin::pin!(list()), Vec::new());
            let failed = |error: E| StoreError::backend(format!("listing keys: {}", error.into()));
            loop {
                match listed.next().await.transpose().map_err(failed)? {
                    Some(key) => keys.append(&mut cacheable([key])),
                    None => break,
                }
                if keys.len() == KEYS_PER_CALL {
                    filter.add(&std::mem::take(&mut keys)).await?;
                }
            }
            filter.add(&keys).await
        };
        tokio::select! {
            (added, report) = Load::watch(add_all) => {
                added?;
                if !report.is_shareable {
                    let why = "the keys were listed in a transaction that may not see every row";
                    return Err(StoreError::backend(why));
                }
            }
            () = lease::keep(BUILD_LEASE, asked_at, || filter.keep_building(builder)) => return Ok(false),
        }
        let is_ready = filter.finish(builder).await?;
        std::mem::forget(building);
        Ok(is_ready)
    }

    /// Whether a filter is in use. One on Redis lasts a day, and not past a restart, a failover or
    /// a move of its slot. One in process cannot hear of other processes' new rows, so it lasts as
    /// long as "not found" is remembered. Build it again when this turns false.
    pub async fn filter_is_ready(&self) -> Result<bool, StoreError> {
        self.0.filter.is_ready().await
    }
}

/// The filter of a cache without Redis.
pub(crate) struct InProcess {
    life: Duration,
    filter: RwLock<Option<(AtomicBloomFilter, Stage)>>,
    writes: Mutex<BTreeMap<(Instant, u64), Key>>,
}

#[derive(PartialEq)]
enum Stage {
    Building(Owner),
    ReadyUntil(Instant),
}

impl Stage {
    fn is_ready(&self) -> bool {
        matches!(self, Self::ReadyUntil(end) if Instant::now() < *end)
    }
}

impl InProcess {
    pub fn new(life: Duration) -> Self {
        let life = life.max(Duration::from_secs(1));
        Self { life, filter: RwLock::default(), writes: Mutex::default() }
    }
}

#[async_trait]
impl Filter for InProcess {
    async fn begin(&self, builder: Owner, expected_keys: u32) -> Result<bool, StoreError> {
        let mut filter = self.filter.write();
        if let Some((_, Stage::Building(_))) = *filter {
            return Ok(false);
        }
        let bits = AtomicBloomFilter::with_false_pos(0.01).expected_items(expected_keys as usize);
        self.writes.lock().values().for_each(|key| _ = bits.insert(key));
        *filter = Some((bits, Stage::Building(builder)));
        Ok(true)
    }

    async fn keep_building(&self, _: Owner) -> Renewal {
        Renewal::Renewed
    }

    fn stop_building(&self, builder: Owner) {
        self.filter.write().take_if(|(_, stage)| *stage == Stage::Building(builder));
    }

    async fn begin_write(&self, write: &Write) {
        let mut writes = self.writes.lock();
        while let Some(old) =
            writes.first_entry().filter(|it| write.began - it.key().0 > doubt::LASTS)
        {
            old.remove();
        }
        writes.insert((write.began, write.number), write.key.clone());
    }

    fn end_write(&self, write: &Write) {
        self.writes.lock().remove(&(write.began, write.number));
    }

    async fn add(&self, keys: &[Key]) -> Result<(), StoreError> {
        if let Some((bits, _)) = &*self.filter.read() {
            keys.iter().for_each(|key| _ = bits.insert(key));
        }
        Ok(())
    }

    async fn finish(&self, builder: Owner) -> Result<bool, StoreError> {
        let mut filter = self.filter.write();
        let own = filter.as_mut().filter(|(_, stage)| *stage == Stage::Building(builder));
        Ok(own.map(|(_, stage)| *stage = Stage::ReadyUntil(Instant::now() + self.life)).is_some())
    }

    async fn discard(&self) -> Result<(), StoreError> {
        *self.filter.write() = None;
        Ok(())
    }

    async fn is_ready(&self) -> Result<bool, StoreError> {
        Ok(self.filter.read().as_ref().is_some_and(|(_, stage)| stage.is_ready()))
    }

    async fn rules_out(&self, keys: &[Key]) -> Vec<bool> {
        match &*self.filter.read() {
            Some((bits, stage)) if stage.is_ready() => {
                keys.iter().map(|key| !bits.contains(key)).collect()
            }
            _ => Vec::new(),
        }
    }
}
