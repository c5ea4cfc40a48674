//! Keys whose last write may still land, as after a timeout.
//!
//! Nothing tells the cache when that happens. So their entries are short-lived, and less so as the
//! write grows older: the old value outlasts the write by at most an eighth of how late it was.

use std::time::Duration;

use ahash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{backlog::Scope, shared::Key};

/// After this long, a write is taken to have landed or died.
pub(crate) const LASTS: Duration = Duration::from_secs(15 * 60);
const MAX_KEYS: usize = 100_000;

/// The longest life of an entry that is loaded this long after such a write.
pub(crate) fn longest_life(age: Duration) -> Duration {
    (age / 8).max(Duration::from_millis(250))
}

/// This process's own such writes. The shared tier knows of every process's.
#[derive(Default)]
pub(crate) struct Doubts(Mutex<Since>);

#[derive(Default)]
struct Since {
    by_key: HashMap<Key, Instant>,
    /// Stands for every key, once there have been too many.
    all: Option<Instant>,
}

impl Doubts {
    pub fn note(&self, scope: Scope<'_>) {
        let (mut since, now) = (self.0.lock(), Instant::now());
        if since.by_key.len() >= MAX_KEYS {
            since.by_key.retain(|_, at| now - *at < LASTS);
            if since.by_key.len() > MAX_KEYS / 2 {
                since.all = since.by_key.drain().map(|(_, at)| at).max();
            }
        }
        match scope {
            Scope::Keys(keys) => since.by_key.extend(keys.iter().map(|key| (key.clone(), now))),
            Scope::All => since.all = Some(now),
        }
    }

    pub fn age_at(&self, key: &str, now: Instant) -> Option<Duration> {
        let since = self.0.lock();
        let age = now - since.by_key.get(key).copied().max(since.all)?;
        (age < LASTS).then_some(age)
    }
}
