//! Locks on Redis: a key that holds its owner's token for one lease.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use parking_lot::Mutex;
use staunch_core::{
    Deadline,
    events::{Emitter, What},
    lease::{self, Owner, Renewal},
    wait::{self, Pauses},
};
use staunch_redis::{Redis, Script, key};
use tokio::{
    runtime::Handle,
    sync::{Notify, Semaphore},
    task::AbortHandle,
    time::Instant,
};

use crate::Error;

static ACQUIRE: Script = Script::new(2, include_str!("acquire.lua"));
static SETTLE: Script = Script::new(1, include_str!("settle.lua"));

/// A Cluster's locks are spread over this many slots, each with one key for its last fence.
/// Processes must agree on the number and on the hash, so neither can ever change.
const SHARDS: u32 = 64;
/// Each shard's hash tag and the key of its last fence.
static SHARD_KEYS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let keys = |tag: String| (tag.clone(), key("fence", &[&tag], &[]));
    (0..SHARDS).map(|shard| keys(shard.to_string())).collect()
});

/// Past this many releases in the background, a lock is left to run out instead.
static BACKGROUND_RELEASES: Semaphore = Semaphore::const_new(10_000);

#[derive(Clone, Debug)]
pub(crate) struct Store {
    pub redis: Redis,
    pub lease: Duration,
    pub replicas: usize,
    pub events: Emitter,
}

/// What a guard shares with the task that renews its lease.
#[derive(Debug)]
struct Tenure {
    store: Arc<Store>,
    key: String,
    owner: Owner,
    /// `None` before the lock is won and after it is lost.
    safe_until: Mutex<Option<Instant>>,
    lost: Notify,
}

/// A lock that may be ours. Dropping it releases the lock in the background.
#[derive(Debug)]
pub(crate) struct Claim {
    tenure: Arc<Tenure>,
    may_hold: bool,
    renewing: Option<AbortHandle>,
    runtime: Handle,
}

impl Store {
    pub async fn acquire(
        self: &Arc<Self>,
        name: &str,
        wait: Duration,
    ) -> Result<(u64, Claim), Error> {
        let mut pauses = Pauses::new(Duration::from_millis(2), Duration::from_millis(100), wait);
        loop {
            if let Some(won) = Deadline::never().run(self.try_acquire(name)).await?? {
                return Ok(won);
            }
            if !pauses.pause().await? {
                return Err(Error::Busy);
            }
        }
    }

    async fn try_acquire(self: &Arc<Self>, name: &str) -> Result<Option<(u64, Claim)>, Error> {
        let shard = if self.redis.is_cluster() { fnv1a(name) % SHARDS } else { 0 };
        let (tag, last_fence) = &SHARD_KEYS[shard as usize];
        let tenure = Arc::new(Tenure {
            store: Arc::clone(self),
            key: key("lock", &[tag], &[name]),
            owner: Owner::random(),
            safe_until: Mutex::new(None),
            lost: Notify::new(),
        });
        let step = self.redis.step(&ACQUIRE).arg(&tenure.key).arg(last_fence);
        let step = step.arg(&tenure.owner.0[..]).arg(self.lease_millis());
        // Made before the step is sent, so that it cleans up if this future is dropped.
        let mut claim =
            Claim { tenure, may_hold: true, renewing: None, runtime: Handle::current() };
        let asked_at = Instant::now();
        match step.wait_for_replicas(self.replicas).run().await {
            Ok(Some(fence)) => {
                *claim.tenure.safe_until.lock() = Some(asked_at + lease::safe_for(self.lease));
                if !claim.is_held() {
                    // The reply took most of the lease to come.
                    return Ok(None);
                }
                let renewing = claim.runtime.spawn(Arc::clone(&claim.tenure).keep(asked_at));
                claim.renewing = Some(renewing.abort_handle());
                Ok(Some((fence, claim)))
            }
            Ok(None) => {
                claim.may_hold = false;
                Ok(None)
            }
            Err(error) => {
                claim.may_hold = error.may_have_applied();
                Err(Error::Store(error))
            }
        }
    }

    fn lease_millis(&self) -> u64 {
        self.lease.as_millis() as u64
    }
}

fn fnv1a(name: &str) -> u32 {
    name.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

impl Tenure {
    async fn keep(self: Arc<Self>, asked_at: Instant) {
        // Boxed, as most locks are released before their first renewal.
        lease::keep(self.store.lease, asked_at, || Box::pin(self.renew())).await;
        self.note_loss();
    }

    /// Whoever notices first reports it, once.
    fn note_loss(&self) {
        if self.safe_until.lock().take().is_some() {
            self.lost.notify_waiters();
            self.store.events.emit(What::LeaseLost);
        }
    }

    async fn renew(&self) -> Renewal {
        let (store, asked_at) = (&self.store, Instant::now());
        let step = store.redis.step(&SETTLE).arg(&self.key).arg(&self.owner.0[..]);
        match step.arg(store.lease_millis()).wait_for_replicas(store.replicas).run().await {
            Ok(true) => match &mut *self.safe_until.lock() {
                Some(until) if Instant::now() < *until => {
                    *until = asked_at + lease::safe_for(store.lease);
                    Renewal::Renewed
                }
                // The holder may already have been told, and a lost lease stays lost.
                _ => Renewal::Refused,
            },
            Ok(false) => Renewal::Refused,
            Err(_) => Renewal::Failed,
        }
    }

    async fn release(&self) -> Result<bool, staunch_redis::Error> {
        self.store.redis.step(&SETTLE).arg(&self.key).arg(&self.owner.0[..]).run().await
    }

    /// Reads the clock rather than trust the renewing task, which may not have run since a pause.
    fn held_until(&self) -> Option<Instant> {
        self.safe_until.lock().filter(|until| Instant::now() < *until)
    }
}

impl Claim {
    pub fn is_held(&self) -> bool {
        self.tenure.held_until().is_some()
    }

    pub async fn lost(&self) {
        loop {
            let refused = self.tenure.lost.notified();
            let Some(until) = self.tenure.held_until() else { return };
            let _ = tokio::time::timeout_at(until, refused).await;
        }
    }

    pub async fn release(mut self) -> Result<(), Error> {
        self.stop_renewing();
        let redis = &self.tenure.store.redis;
        let (was_held, resends) = (self.is_held(), redis.resends());
        let was_ours = self.tenure.release().await.map_err(Error::Store)?;
        // A release leaves nothing behind, so one that is sent twice finds the lock gone.
        let kept = was_held && (was_ours || redis.resends() != resends);
        self.may_hold = false;
        if kept {
            return Ok(());
        }
        self.tenure.note_loss();
        Err(Error::Lost)
    }

    fn stop_renewing(&mut self) {
        if let Some(renewing) = self.renewing.take() {
            renewing.abort();
            if !self.is_held() {
                self.tenure.note_loss();
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.stop_renewing();
        if self.may_hold
            && let Ok(room) = BACKGROUND_RELEASES.try_acquire()
        {
            let tenure = Arc::clone(&self.tenure);
            self.runtime.spawn(async move {
                if wait::persist(tenure.store.lease, || tenure.release()).await.is_err() {
                    tenure.store.events.emit(What::StoreFailed { operation: "release" });
                }
                drop(room);
            });
        }
    }
}
