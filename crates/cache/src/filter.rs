//! A Bloom filter of the keys that exist.
//!
//! It never rules out a key that exists, because:
//!
//! 1. It rules out nothing until a build has finished.
//! 2. A build lists the keys only after its empty filter is in place.
//! 3. From that moment, every invalidation in any process adds its key.

use async_trait::async_trait;
use fastbloom::AtomicBloomFilter;
use futures_util::{Stream, StreamExt};
use parking_lot::RwLock;
use staunch_core::{BoxError, SettingError};
use staunch_store::lease::Owner;

use crate::{Cache, Cacheable, StoreError, invalidate::cacheable, shared::Key};

const KEYS_PER_CALL: usize = 1024;

#[async_trait]
pub(crate) trait Filter: Send + Sync {
    /// Replaces the filter with an empty one that is being built.
    async fn begin(&self, builder: Owner, expected_keys: u32) -> Result<(), StoreError>;
    async fn add(&self, keys: &[Key]) -> Result<(), StoreError>;
    /// Puts the filter to use, if it is still this builder's.
    async fn finish(&self, builder: Owner) -> Result<bool, StoreError>;
    async fn discard(&self) -> Result<(), StoreError>;
    async fn is_ready(&self) -> Result<bool, StoreError>;
    /// For each key in order, whether it cannot exist. Keys with no answer can.
    async fn rules_out(&self, keys: &[Key]) -> Vec<bool>;
}

impl<V: Cacheable> Cache<V> {
    /// Builds the filter from every key that exists, and puts it to use. With Redis, one process
    /// builds it for all.
    ///
    /// `list` must start its query only when it is called, and must read the primary. Returns
    /// `false` if a later build or a [`clear`](Self::clear) overtook this one. Until a build has
    /// finished, every key gets through.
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
        filter.begin(builder, size.unwrap_or(1)).await?;
        let mut listed = std::pin::pin!(list());
        let mut keys = Vec::new();
        loop {
            match listed.next().await {
                Some(Ok(key)) => keys.append(&mut cacheable([key])),
                Some(Err(error)) => {
                    return Err(StoreError::backend(format!("listing keys: {}", error.into())));
                }
                None => break,
            }
            if keys.len() == KEYS_PER_CALL {
                filter.add(&std::mem::take(&mut keys)).await?;
            }
        }
        filter.add(&keys).await?;
        filter.finish(builder).await
    }

    /// Whether a filter is in use. One on Redis lasts a day, and not past a restart, a failover or
    /// a move of its slot; build it again when this turns false.
    pub async fn filter_is_ready(&self) -> Result<bool, StoreError> {
        self.0.filter.is_ready().await
    }
}

/// The filter of a cache without Redis, and who is still building it.
#[derive(Default)]
pub(crate) struct InProcess(RwLock<Option<(AtomicBloomFilter, Option<Owner>)>>);

#[async_trait]
impl Filter for InProcess {
    async fn begin(&self, builder: Owner, expected_keys: u32) -> Result<(), StoreError> {
        let bits = AtomicBloomFilter::with_false_pos(0.01).expected_items(expected_keys as usize);
        *self.0.write() = Some((bits, Some(builder)));
        Ok(())
    }

    async fn add(&self, keys: &[Key]) -> Result<(), StoreError> {
        if let Some((bits, _)) = &*self.0.read() {
            keys.iter().for_each(|key| _ = bits.insert(key));
        }
        Ok(())
    }

    async fn finish(&self, builder: Owner) -> Result<bool, StoreError> {
        Ok(self.0.write().as_mut().is_some_and(|(_, by)| by.take_if(|by| *by == builder).is_some()))
    }

    async fn discard(&self) -> Result<(), StoreError> {
        *self.0.write() = None;
        Ok(())
    }

    async fn is_ready(&self) -> Result<bool, StoreError> {
        Ok(matches!(*self.0.read(), Some((_, None))))
    }

    async fn rules_out(&self, keys: &[Key]) -> Vec<bool> {
        match &*self.0.read() {
            Some((bits, None)) => keys.iter().map(|key| !bits.contains(key)).collect(),
            _ => Vec::new(),
        }
    }
}
