//! Locks on Redis: a key that holds its owner's token for one lease.
//!
//! The waiters for a name queue in their own process, and the first of each process queues in Redis,
//! by how long it has waited in all. A release hands the lock to the first there, and wakes it.

mod held;
mod turns;

use std::{sync::Arc, time::Duration};

pub(crate) use held::Claim;
use staunch_core::{
    deadline::within_current,
    events::{Emitter, Part},
};
use staunch_redis::{ErrorKind, EvictionWatch, Redis};
use staunch_store::{Backlog, StoreError, wait::Pauses};
use tokio::time::{Instant, sleep};
use turns::Turns;

use crate::{Error, local::Table};

/// How often a waiter that would be woken asks all the same. That keeps its place in the queue, and
/// finds a lease that has run out.
const HEARTBEAT: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub(crate) struct Store {
    pub redis: Redis,
    pub lease: Duration,
    pub replicas: usize,
    pub events: Emitter,
    /// `None` if the user accepts a server that evicts.
    pub eviction: Option<EvictionWatch>,
    releases: Arc<Backlog>,
    queues: Arc<Table>,
    turns: Arc<Turns>,
}

impl Store {
    pub fn new(redis: Redis) -> Self {
        Self {
            redis,
            // Outlasts a Sentinel or Cluster failover, and a dead holder blocks for no longer.
            lease: Duration::from_secs(30),
            replicas: 0,
            events: Emitter::new("lock").of(Part::Lock),
            eviction: Some(EvictionWatch::default()),
            releases: Arc::default(),
            queues: Arc::default(),
            turns: Turns::new(),
        }
    }

    pub async fn acquire(
        self: &Arc<Self>,
        name: &str,
        wait: Duration,
    ) -> Result<(u64, Claim), Error> {
        let mut claim = None;
        let fence = match wait.is_zero() {
            true => {
                within_current(self.ask(name, &mut claim, None)).await?.map_err(Error::Store)?
            }
            false => Some(Box::pin(self.wait_for(name, &mut claim, wait)).await?),
        };
        fence.zip(claim).ok_or(Error::Busy)
    }

    async fn wait_for(
        self: &Arc<Self>,
        name: &str,
        claim: &mut Option<Claim>,
        wait: Duration,
    ) -> Result<u64, Error> {
        let began = Instant::now();
        let _first_here = self.queues.enter(name, wait).await?;
        let (first, longest) = (Duration::from_millis(2), Duration::from_millis(100));
        let mut pauses = Pauses::new(first, longest, wait.saturating_sub(began.elapsed()));
        let mut waiter = None;
        loop {
            let refusal = match within_current(self.ask(name, claim, Some(began.elapsed()))).await?
            {
                Ok(Some(fence)) => return Ok(fence),
                Ok(None) => Error::Busy,
                Err(error) if may_pass(&error) => Error::Store(error),
                Err(error) => return Err(Error::Store(error)),
            };
            let left = wait.saturating_sub(began.elapsed());
            if left.is_zero() {
                return Err(refusal);
            }
            match (&waiter, &*claim, refusal) {
                // Its turn may have come before it could hear of that, so it asks once more.
                (None, Some(claim), Error::Busy) => waiter = Some(self.turns.enter(claim.owner())),
                (Some(waiter), _, Error::Busy) => tokio::select! {
                    () = waiter.woken(&self.redis) => {}
                    waited = within_current(sleep(HEARTBEAT.min(left))) => waited?,
                    paused = pauses.pause(), if !waiter.is_heard() => paused.map(drop)?,
                },
                _ => _ = pauses.pause().await?,
            }
        }
    }

    /// Gives the fence if the lock is won. With `waited`, it queues if not.
    async fn ask(
        self: &Arc<Self>,
        name: &str,
        claim: &mut Option<Claim>,
        waited: Option<Duration>,
    ) -> Result<Option<u64>, StoreError> {
        self.redis.ready().await?;
        if let Some(eviction) = &self.eviction
            && let Some(reason) = eviction.check(&self.redis).await?
        {
            let reason = format!(
                "{reason}. An evicted lock has two holders. To accept that, use `allow_eviction()`"
            );
            return Err(StoreError::not_sent(reason));
        }
        claim.get_or_insert_with(|| Claim::new(self, name)).take(waited).await
    }
}

/// Whether this is an outage, which a wait may outlast.
fn may_pass(error: &StoreError) -> bool {
    let kind = error.downcast_ref().map(staunch_redis::Error::kind);
    matches!(error, StoreError::TimedOut)
        || kind.is_some_and(|it| {
            !matches!(it, ErrorKind::Config | ErrorKind::Forbidden | ErrorKind::Server)
        })
}
