//! What a limiter knows of the limits that processes share. The module `shared` has the rest.

use std::{fmt, sync::Arc};

use staunch_core::{SettingError, Stop, events::Emitter};

use crate::{Limits, queue::Wait};

/// Where processes keep a limit that they share. Make it from a `&Redis`, with the feature `redis`.
///
/// The default is no store. A limit that is shared through that refuses every call.
#[derive(Clone, Debug, Default)]
pub struct LimitStore {
    #[cfg(feature = "redis")]
    pub(crate) redis: Option<staunch_redis::Redis>,
}

#[cfg(feature = "redis")]
impl From<&staunch_redis::Redis> for LimitStore {
    fn from(redis: &staunch_redis::Redis) -> Self {
        Self { redis: Some(redis.clone()) }
    }
}

impl LimitStore {
    pub(crate) fn is_missing(&self) -> bool {
        #[cfg(feature = "redis")]
        if self.redis.is_some() {
            return false;
        }
        true
    }
}

/// The settings that say whether and how a limit is shared.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sharing {
    /// `None` for a limit of one process.
    pub store: Option<LimitStore>,
    pub processes: Option<u32>,
}

impl Sharing {
    pub(crate) fn is_on(&self) -> bool {
        self.store.is_some()
    }

    pub(crate) fn check(&self) -> Result<(), SettingError> {
        let Some(processes) = self.processes else { return Ok(()) };
        SettingError::if_zero("processes", processes)?;
        SettingError::unless(self.is_on(), "processes", processes, "the limit is not `shared`")
    }
}

impl fmt::Display for Sharing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_on() { " for all processes together" } else { "" })
    }
}

/// One key's side, in this process, of a bulkhead or a rate limit that processes share.
pub(crate) trait SharedLimit: Send + Sync {
    /// Joins the queue for a slot, or for a turn of this cost.
    fn take(self: Arc<Self>, cost: u32) -> Result<Wait, Stop>;

    fn for_key(&self, key: &str) -> Arc<dyn SharedLimit>;

    /// Takes its part of `limits` for all its keys. Returns false if they no longer share it, or
    /// share it through another store.
    fn configure(&self, limits: &Limits) -> bool;

    fn usage(&self) -> Usage;
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// The slots that this process holds, or the cost of its calls that still count.
    pub own: u64,
    pub waiting: u32,
}

/// The shared limits of one limiter.
#[derive(Clone, Default)]
pub(crate) struct SharedLimits {
    pub slots: Option<Arc<dyn SharedLimit>>,
    pub rate: Option<Arc<dyn SharedLimit>>,
}

impl SharedLimits {
    /// Takes new settings. A limit that stays in its store keeps its count.
    pub(crate) fn configure(&mut self, _events: &Emitter, limits: &Limits) {
        self.slots.take_if(|it| !it.configure(limits));
        self.rate.take_if(|it| !it.configure(limits));
        #[cfg(feature = "redis")]
        crate::shared::start_missing(self, _events, limits);
    }

    /// Makes these the limits of `key` under `parent`, which was `before` until now.
    pub(crate) fn follow(&mut self, key: &str, before: &Self, parent: &Self) {
        for (own, before, parent) in [
            (&mut self.slots, &before.slots, &parent.slots),
            (&mut self.rate, &before.rate, &parent.rate),
        ] {
            let is_kept =
                before.as_ref().zip(parent.as_ref()).is_some_and(|(a, b)| Arc::ptr_eq(a, b));
            if !is_kept || own.is_none() {
                *own = parent.as_ref().map(|it| it.for_key(key));
            }
        }
    }
}
