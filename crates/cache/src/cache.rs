use std::{
    collections::HashMap,
    fmt,
    future::Pending,
    hash::BuildHasher,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use futures_util::future::{Either, MapOk, TryFutureExt};
use staunch_core::SettingError;
use tokio::time::Instant;

use crate::{
    Cacheable, Error, HotKey, Stats, entry::Entry, inner::Inner, loader::Loader, shared::Key,
};

const MAX_BATCH_KEYS: usize = 10_000;
/// How long a reader lends itself to a refresh, unless there is a soft timeout.
const REFRESH_TIME: Duration = Duration::from_millis(250);

/// A cache of values of one type, by text keys of up to 1,024 bytes. Clones share it.
///
/// ```
/// # use std::{io, time::Duration};
/// use staunch::cache::Cache;
///
/// # async fn price_of(_: u32) -> io::Result<Option<u64>> { Ok(Some(999)) }
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
/// let prices = Cache::<u64>::builder("price", Duration::from_secs(1800)).build().await?;
/// assert_eq!(prices.get_or_load("42", || price_of(42)).await?, Some(999));
/// prices.invalidate("42").await?;
/// # Ok(()) }
/// ```
pub struct Cache<V>(pub(crate) Arc<Inner<V>>);

impl<V: Cacheable> Cache<V> {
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
