//! Building the filter, and keeping it true while keys are written.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::{Stream, StreamExt};
use staunch_core::{BoxError, SettingError, nested::Load};
use staunch_store::lease::{self, Owner};
use tokio::time::Instant;

use crate::{
    Cache, Cacheable, StoreError,
    filter::{BUILD_LEASE, Filter, Write},
    inner::Inner,
    shared::{Key, cacheable},
};

const KEYS_PER_CALL: usize = 1024;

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
