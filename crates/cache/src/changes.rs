//! Invalidation from a stream of changes.

use futures_util::{Stream, StreamExt};

use crate::{
    Cache, Cacheable,
    invalidate::{Invalidation, RETRY_PAUSE},
    settings::SECOND_INVALIDATION,
    shared::cacheable,
};

const CHANGES_AT_ONCE: usize = 256;

/// The keys that a change makes stale.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Affected {
    /// These keys, which may be none.
    Keys(Vec<String>),
    /// Every key, as after a truncation.
    All,
}

impl Affected {
    /// One key.
    pub fn key(key: impl Into<String>) -> Self {
        Self::Keys(vec![key.into()])
    }

    /// No key: the change is of no concern to this cache.
    pub fn nothing() -> Self {
        Self::Keys(Vec::new())
    }

    pub(crate) fn add(&mut self, other: Self) {
        match (&mut *self, other) {
            (Self::Keys(keys), Self::Keys(more)) => keys.extend(more),
            _ => *self = Self::All,
        }
    }
}

impl<V: Cacheable> Cache<V> {
    /// Invalidates what each of `changes` affects, and only then acknowledges it, in order. While
    /// Redis is down it waits, and takes no more changes. It returns when the stream ends.
    ///
    /// A log of changes can be ahead of what readers see, so each invalidation is repeated after
    /// 500 ms, or after the delay of [`invalidate_twice_after`](crate::Builder::invalidate_twice_after).
    ///
    /// # Errors
    /// An acknowledgement failed.
    pub async fn follow<C, E, F>(
        &self,
        changes: impl Stream<Item = C>,
        mut affected: impl FnMut(&C) -> Affected,
        mut acknowledge: impl FnMut(C) -> F,
    ) -> Result<(), E>
    where
        F: Future<Output = Result<(), E>>,
    {
        let again = self.0.settings.second_invalidation.unwrap_or(SECOND_INVALIDATION);
        let mut batches = std::pin::pin!(changes.ready_chunks(CHANGES_AT_ONCE));
        while let Some(batch) = batches.next().await {
            let mut stale = Affected::nothing();
            batch.iter().for_each(|change| stale.add(affected(change)));
            self.apply(stale, Some(again)).await;
            for change in batch {
                acknowledge(change).await?;
            }
        }
        Ok(())
    }

    /// Returns once the invalidation has landed.
    pub(crate) async fn apply(&self, stale: Affected, again: Option<std::time::Duration>) {
        let keys = match stale {
            Affected::Keys(keys) if keys.is_empty() => return,
            Affected::Keys(keys) => Some(std::sync::Arc::from(cacheable(keys))),
            Affected::All => None,
        };
        loop {
            let mut invalidation = Invalidation::new(&self.0, keys.clone());
            invalidation.again = again;
            if invalidation.send().await.is_ok() {
                return;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}
