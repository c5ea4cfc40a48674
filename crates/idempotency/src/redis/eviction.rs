//! Noticing that a server has begun to evict keys, as after a failover or an operator's change.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use staunch_redis::{Forgetful, Redis};
use tokio::time::Instant;

const CHECK_EVERY: Duration = Duration::from_secs(2);

/// What the last look at the server found. Clones share it.
#[derive(Clone, Debug)]
pub(super) struct EvictionWatch(Arc<Mutex<LastLook>>);

#[derive(Debug)]
struct LastLook {
    at: Instant,
    connections: u64,
    evicts: Option<Forgetful>,
}

impl EvictionWatch {
    /// For a server that has just been found not to evict.
    pub(super) fn new(redis: &Redis) -> Self {
        let look = LastLook { at: Instant::now(), connections: redis.connections(), evicts: None };
        Self(Arc::new(Mutex::new(look)))
    }

    /// Says why the server would drop a new record. If the last look is old, or was on another
    /// connection, it starts the next, which no claim waits for.
    pub(super) fn why_unsafe(&self, redis: &Redis) -> Option<Forgetful> {
        let (now, connections, mut last) = (Instant::now(), redis.connections(), self.0.lock());
        if now - last.at >= CHECK_EVERY || connections != last.connections {
            (last.at, last.connections) = (now, connections);
            tokio::spawn(self.clone().look(redis.clone()));
        }
        last.evicts.clone()
    }

    async fn look(self, redis: Redis) {
        if let Ok(found) = redis.why_forgetful().await {
            self.0.lock().evicts = found.filter(|why| matches!(why, Forgetful::Evicts { .. }));
        }
    }
}
