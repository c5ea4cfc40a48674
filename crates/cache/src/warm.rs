use futures_util::{StreamExt, stream::FuturesUnordered};

use crate::{Cache, Cacheable};

/// How far a warm-up has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Keys that were read.
    pub warmed: u64,
    /// Keys whose read failed.
    pub failed: u64,
}

impl<V: Cacheable> Cache<V> {
    /// Reads each key, `concurrency` at a time (at least one), and calls `report` after each. Keys
    /// that are cached already are not loaded, and a failure does not stop the rest.
    pub async fn warm<E, F>(
        &self,
        keys: impl IntoIterator<Item = impl Into<String>>,
        concurrency: usize,
        load: impl Fn(String) -> F,
        mut report: impl FnMut(Progress),
    ) -> Progress
    where
        F: Future<Output = Result<Option<V>, E>>,
        E: Send + Sync + 'static,
    {
        let (load, mut keys) = (&load, keys.into_iter().fuse());
        let (mut reads, mut progress) = (FuturesUnordered::new(), Progress::default());
        loop {
            while reads.len() < concurrency.max(1)
                && let Some(key) = keys.next().map(Into::<String>::into)
            {
                reads.push(
                    async move { self.get_or_load(&key, || load(key.clone())).await.is_ok() },
                );
            }
            match reads.next().await {
                Some(true) => progress.warmed += 1,
                Some(false) => progress.failed += 1,
                None => return progress,
            }
            report(progress);
        }
    }
}
