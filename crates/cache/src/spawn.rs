//! A load that finishes when its callers have left.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use staunch_core::{Deadline, Stop, deadline::within_current};
use staunch_store::background;
use tokio::{runtime::Handle, time::timeout};

use crate::{
    Cache, Cacheable, Error,
    cache::{load_once, take_value},
};

impl<V: Cacheable> Cache<V> {
    /// Like [`get_or_load`](Self::get_or_load), but the load obeys only the cache's `timeout`, and
    /// goes on when its callers have left. So a load that is slower than their deadlines still fills
    /// the cache. A hot key is refreshed wholly in the background.
    ///
    /// With [`serve_stale`](crate::Builder::serve_stale), an expired entry stands in once the
    /// caller's deadline or the [`soft_timeout`](crate::Builder::soft_timeout) has passed.
    pub async fn get_or_spawn<E, F>(
        &self,
        key: &str,
        load: impl FnOnce() -> F + Send + 'static,
    ) -> Result<Option<V>, Error<E>>
    where
        F: Future<Output = Result<Option<V>, E>> + Send + 'static,
        E: Send + Sync + 'static,
    {
        if let Some((entry, is_due)) = self.0.hit(key) {
            if is_due {
                let (cache, mut answer) = (self.0.clone(), [Some(entry.clone())]);
                background::spawn(async move {
                    cache
                        .refresh(&mut answer, [0], &mut load_once(load), cache.settings.timeout)
                        .await;
                });
            }
            return Ok(entry.value.clone());
        }
        let (cache, own_key, has_led) =
            (self.0.clone(), key.to_owned(), Arc::<AtomicBool>::default());
        let mut read = Unfinished { read: None, has_led: has_led.clone() };
        let reading = read.read.insert(Box::pin(Deadline::never().detach(async move {
            let mut answer = [None];
            cache.read(&[&own_key], &mut answer, &mut load_once(load), &has_led).await?;
            let [entry] = answer;
            Ok(entry.and_then(take_value))
        })));
        let stale = || self.0.stale(key).map(take_value);
        let unless_slow = async {
            if let Some(limit) = self.0.settings.soft_timeout {
                match timeout(limit, &mut *reading).await {
                    Ok(result) => return Ok(result),
                    Err(_) => stale().map_or(Ok(()), Err)?,
                }
            }
            Ok(reading.await)
        };
        match within_current(unless_slow).await {
            Ok(Ok(result)) => {
                read.read = None;
                result
            }
            Ok(Err(stale)) => Ok(stale),
            Err(Stop::Cancelled) => Err(Stop::Cancelled.into()),
            Err(stop) => stale().ok_or(stop.into()),
        }
    }
}

/// Hands a read to a task when it is dropped, unless it was only waiting for another's load.
struct Unfinished<F: Future<Output: Send> + Send + 'static> {
    read: Option<Pin<Box<F>>>,
    has_led: Arc<AtomicBool>,
}

impl<F: Future<Output: Send> + Send + 'static> Drop for Unfinished<F> {
    fn drop(&mut self) {
        // A read that has panicked cannot go on.
        let is_needed = self.has_led.load(Relaxed) && !std::thread::panicking();
        if let (true, Some(read), Ok(runtime)) =
            (is_needed, self.read.take(), Handle::try_current())
        {
            background::spawn_on(&runtime, read);
        }
    }
}
