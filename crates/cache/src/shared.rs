//! What the cache needs of the tier that processes share.
//!
//! A miss takes a lease, an invalidation voids it, and a fill needs it.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use staunch_store::{background, lease::Owner};

use crate::{StoreError, entry::Stamp};

pub(crate) type Key = Arc<str>;

pub(crate) enum Claim {
    /// The key has this entry, so no lease was taken.
    Found(Vec<u8>),
    /// The lease is ours, and a fill must show this token.
    Won {
        token: Vec<u8>,
        /// How old a write is that may still land.
        doubt_age: Option<Duration>,
    },
    /// Another process is loading.
    Busy,
    /// The tier did not answer.
    Unknown,
}

pub(crate) struct Fill<'a> {
    pub key: &'a str,
    pub token: &'a [u8],
    pub stored: &'a [u8],
    pub ttl: Duration,
}

/// Whether a call may be refused by the breaker.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    Guarded,
    /// For the backlog's one call at a time, which must land as soon as it can.
    Insistent,
}

#[async_trait]
pub(crate) trait SharedTier: Send + Sync {
    /// It may miss entries that `claim` would find.
    async fn get(&self, keys: &[&str]) -> Result<Vec<Option<Vec<u8>>>, StoreError>;
    /// One answer for each key. An entry with the given stamp counts as missing. If it `shares`, a
    /// lease that another process has is won too.
    async fn claim(&self, owner: Owner, keys: &[(Key, Option<Stamp>)], shares: bool) -> Vec<Claim>;
    async fn renew(&self, owner: Owner, keys: &[Key]) -> Result<(), StoreError>;
    async fn release(&self, owner: Owner, keys: &[Key]);
    /// For each fill, whether its lease still stood; `None` if that is unknown.
    async fn fill(&self, fills: &[Fill<'_>]) -> Vec<Option<bool>>;
    /// Notes writes of these ages that may still land.
    async fn note_doubts(
        &self,
        doubts: &[(&Key, Duration)],
        urgency: Urgency,
    ) -> Result<(), StoreError>;
    /// Removes entries and leases, adds the keys to the filter, and tells other processes.
    async fn invalidate(&self, keys: &[Key], urgency: Urgency) -> Result<(), StoreError>;
    /// Does the same for every key, and drops the filter.
    async fn clear(&self) -> Result<(), StoreError>;
}

/// Leases that may be ours. Dropping them releases them in the background, so that another process
/// need not wait for them to run out.
pub(crate) struct Leases<'a> {
    pub tier: &'a Arc<dyn SharedTier>,
    pub owner: Owner,
    pub keys: Vec<Key>,
}

impl Drop for Leases<'_> {
    fn drop(&mut self) {
        if !self.keys.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (tier, owner, keys) =
                (Arc::clone(self.tier), self.owner, std::mem::take(&mut self.keys));
            background::spawn_on(&runtime, async move { tier.release(owner, &keys).await });
        }
    }
}

pub(crate) const MAX_KEY_BYTES: usize = 1024;

/// A key that is too long to read has no entry to invalidate.
pub(crate) fn cacheable(keys: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Key> {
    let fitting = keys.into_iter().filter(|key| key.as_ref().len() <= MAX_KEY_BYTES);
    fitting.map(|key| key.as_ref().into()).collect()
}
