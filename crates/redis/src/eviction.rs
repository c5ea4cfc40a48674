//! Noticing that a server has begun to evict keys, as after a failover or an operator's change.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, ErrorKind, Forgetful, Redis};

const CHECK_EVERY: Duration = Duration::from_secs(2);

/// What the last look at a server found. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct EvictionWatch(Arc<Mutex<Option<LastLook>>>);

#[derive(Debug)]
struct LastLook {
    at: Instant,
    connections: u64,
    evicts: Option<Forgetful>,
    /// Whether the user may not run INFO, so that there is no point in looking.
    is_forbidden: bool,
}

impl EvictionWatch {
    /// For a server that has just been found not to evict.
    pub fn not_evicting(redis: &Redis) -> Self {
        let watch = Self::default();
        watch.note(redis, None, false);
        watch
    }

    /// Says why the server would drop a new key. Only the first call waits for a look. Later ones
    /// start the next if the last is old, or was on another connection.
    ///
    /// # Errors
    /// The first look failed.
    pub async fn check(&self, redis: &Redis) -> Result<Option<Forgetful>, Error> {
        if let Some(last) = &mut *self.0.lock() {
            let (now, connections) = (Instant::now(), redis.connections());
            if (now - last.at >= CHECK_EVERY && !last.is_forbidden)
                || connections != last.connections
            {
                (last.at, last.connections) = (now, connections);
                let (watch, redis) = (self.clone(), redis.clone());
                tokio::spawn(async move { watch.look(&redis).await });
            }
            return Ok(last.evicts.clone());
        }
        Box::pin(self.look(redis)).await
    }

    async fn look(&self, redis: &Redis) -> Result<Option<Forgetful>, Error> {
        let found = redis.why_forgetful().await;
        let is_forbidden = found.as_ref().is_err_and(|error| error.kind() == ErrorKind::Forbidden);
        let found = if is_forbidden { None } else { found? };
        let evicts = found.filter(|why| matches!(why, Forgetful::Evicts { .. }));
        self.note(redis, evicts.clone(), is_forbidden);
        Ok(evicts)
    }

    fn note(&self, redis: &Redis, evicts: Option<Forgetful>, is_forbidden: bool) {
        let (at, connections) = (Instant::now(), redis.connections());
        *self.0.lock() = Some(LastLook { at, connections, evicts, is_forbidden });
    }
}
