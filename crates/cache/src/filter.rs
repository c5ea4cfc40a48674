//! A Bloom filter of the keys that exist.
//!
//! It never rules out a key that exists, because:
//!
//! 1. It rules out nothing until a build has finished.
//! 2. A build lists the keys only after its empty filter is in place.
//! 3. From that moment, every invalidation in any process adds its key.
//! 4. It starts with the keys of the writes that are under way, which the listing may not see.

use std::{collections::BTreeMap, time::Duration};

use async_trait::async_trait;
use fastbloom::AtomicBloomFilter;
use parking_lot::{Mutex, RwLock};
use staunch_store::lease::{Owner, Renewal};
use tokio::time::Instant;

use crate::{StoreError, doubt, shared::Key};

/// How long a builder that has died keeps others from building.
pub(crate) const BUILD_LEASE: Duration = Duration::from_secs(30);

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
