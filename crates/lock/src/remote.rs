//! Locks on Redis: a key that holds its owner's token for one lease.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use parking_lot::Mutex;
use staunch_core::{
    deadline::within_current,
    events::{Emitter, What},
};
use staunch_redis::{Redis, Script, driver::cmd, key};
use staunch_store::{
    Backlog, StoreError, background,
    lease::{self, Owner, Renewal},
    wait::Pauses,
};
use tokio::{
    sync::{Notify, Semaphore},
    time::Instant,
};

use crate::Error;

static ACQUIRE: Script =
    Script::new(2, concat!(include_str!("fence.lua"), include_str!("acquire.lua")))
        .without_waiting_for_moves();
static NEXT_FENCE: Script = Script::new(1, concat!(include_str!("fence.lua"), "return next_fence"));
static RENEW: Script = Script::new(1, include_str!("renew.lua"));
static RELEASE: Script = Script::new(1, include_str!("release.lua"));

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
    pub releases: Arc<Backlog>,
}

/// What a guard shares with the task that renews its lease.
#[derive(Debug)]
struct HeldLease {
    store: Arc<Store>,
    key: String,
    owner: Owner,
    /// `None` before the lock is won and after it is lost or let go.
    safe_until: Mutex<Option<Instant>>,
    ended: Notify,
}

/// A lock that may be ours. Dropping it releases the lock in the background.
#[derive(Debug)]
pub(crate) struct Claim {
    held: Arc<HeldLease>,
    may_hold: bool,
}

impl Store {
    pub async fn acquire(
        self: &Arc<Self>,
        name: &str,
        wait: Duration,
    ) -> Result<(u64, Claim), Error> {
        let mut pauses = None;
        loop {
            if let Some(won) = within_current(self.try_acquire(name)).await?? {
                return Ok(won);
            }
            let (first, longest) = (Duration::from_millis(2), Duration::from_millis(100));
            if !pauses.get_or_insert_with(|| Pauses::new(first, longest, wait)).pause().await? {
                return Err(Error::Busy);
            }
        }
    }

    async fn try_acquire(self: &Arc<Self>, name: &str) -> Result<Option<(u64, Claim)>, Error> {
        self.redis.ready().await.map_err(|error| Error::Store(error.into()))?;
        let shard = if self.redis.is_cluster() { fnv1a(name) % SHARDS } else { 0 };
        let (tag, last_fence) = &SHARD_KEYS[shard as usize];
        let held = Arc::new(HeldLease {
            store: Arc::clone(self),
            key: key("lock", &[tag], &[name]),
            owner: Owner::random(),
            safe_until: Mutex::new(None),
            ended: Notify::new(),
        });
        // Made before the step is sent, so that it cleans up if this future is dropped.
        let mut claim = Claim { held, may_hold: true };
        let asked_at = Instant::now();
        match claim.held.take(last_fence).await {
            Ok(Some(fence)) => {
                let safe_until = asked_at + lease::safe_for(self.lease);
                if Instant::now() >= safe_until {
                    // The reply took most of the lease to come.
                    return Ok(None);
                }
                *claim.held.safe_until.lock() = Some(safe_until);
                tokio::spawn(Arc::clone(&claim.held).keep(asked_at));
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

impl HeldLease {
    /// Takes the lock if it is free, and gives its fence.
    async fn take(&self, last_fence: &str) -> Result<Option<u64>, StoreError> {
        let store = &self.store;
        let step = store.redis.step(&ACQUIRE).arg(&self.key).arg(last_fence);
        let step = step.arg(&self.owner.0[..]).arg(store.lease_millis());
        match step.wait_for_replicas(store.replicas).run().await {
            Err(error) if error.is_slot_moving() => {
                // After any of these steps has failed, an earlier one may have taken the lock.
                Box::pin(self.take_key_by_key(last_fence)).await.map_err(StoreError::backend)
            }
            taken => Ok(taken?),
        }
    }

    /// The lock is seen to be ours both before and after its fence is drawn, so any later holder
    /// draws a higher one.
    async fn take_key_by_key(&self, last_fence: &str) -> Result<Option<u64>, staunch_redis::Error> {
        let (store, owner) = (&self.store, &self.owner.0[..]);
        let mut set = cmd("SET");
        set.arg(&self.key).arg(owner).arg("NX").arg("GET").arg("PX").arg(store.lease_millis());
        let holder: Option<Vec<u8>> = store.redis.command(&set).await?;
        if holder.is_some_and(|holder| holder != owner) {
            return Ok(None);
        }
        let draw = store.redis.step(&NEXT_FENCE).arg(last_fence).wait_for_replicas(store.replicas);
        let fence = draw.run().await?;
        Ok(self.extend().await?.then_some(fence))
    }

    /// Starts the lease again, and says whether the lock is still ours.
    async fn extend(&self) -> Result<bool, staunch_redis::Error> {
        let step = self.store.redis.step(&RENEW).arg(&self.key).arg(&self.owner.0[..]);
        step.arg(self.store.lease_millis()).wait_for_replicas(self.store.replicas).run().await
    }

    async fn keep(self: Arc<Self>, asked_at: Instant) {
        tokio::select! {
            biased;
            () = self.until_ended() => {}
            () = lease::keep(self.store.lease, asked_at, || self.renew()) => {}
        }
        if self.end().is_some() {
            self.store.events.emit(What::LeaseLost);
        }
    }

    /// Stops the renewals. Only the first call learns until when the lease was safe.
    fn end(&self) -> Option<Instant> {
        let safe_until = self.safe_until.lock().take()?;
        self.ended.notify_waiters();
        Some(safe_until)
    }

    /// Ends the lease from the holder's side, and says whether it had lasted until now.
    fn let_go(&self) -> bool {
        let Some(safe_until) = self.end() else { return false };
        let lasted = Instant::now() < safe_until;
        if !lasted {
            self.store.events.emit(What::LeaseLost);
        }
        lasted
    }

    async fn until_ended(&self) {
        loop {
            let ended = self.ended.notified();
            let Some(until) = self.held_until() else { return };
            let _ = tokio::time::timeout_at(until, ended).await;
        }
    }

    async fn renew(&self) -> Renewal {
        let (store, asked_at) = (&self.store, Instant::now());
        match self.extend().await {
            Ok(true) => match &mut *self.safe_until.lock() {
                Some(until) if Instant::now() < *until => {
                    *until = asked_at + lease::safe_for(store.lease);
                    Renewal::Renewed
                }
                // The holder may already have been told, and a lost lease stays lost.
                _ => Renewal::Refused,
            },
            Ok(false) => Renewal::Refused,
            Err(error) => {
                store.events.store_failed("renew", error);
                Renewal::Failed
            }
        }
    }

    async fn release(&self) -> Result<bool, StoreError> {
        Ok(self.store.redis.step(&RELEASE).arg(&self.key).arg(&self.owner.0[..]).run().await?)
    }

    /// Reads the clock rather than trust the renewing task, which may not have run since a pause.
    fn held_until(&self) -> Option<Instant> {
        self.safe_until.lock().filter(|until| Instant::now() < *until)
    }
}

impl Claim {
    pub fn is_held(&self) -> bool {
        self.held.held_until().is_some()
    }

    pub async fn lost(&self) {
        self.held.until_ended().await;
    }

    pub async fn release(mut self) -> Result<(), Error> {
        let store = &self.held.store;
        let (lasted, resends) = (self.held.let_go(), store.redis.resends());
        let was_ours = self.held.release().await.map_err(Error::Store)?;
        self.may_hold = false;
        // A release leaves nothing behind, so one that is sent twice finds the lock gone.
        let was_ours = was_ours || store.redis.resends() != resends;
        if lasted && !was_ours {
            store.events.emit(What::LeaseLost);
        }
        if lasted && was_ours { Ok(()) } else { Err(Error::Lost) }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.held.let_go();
        if self.may_hold
            && let Ok(room) = BACKGROUND_RELEASES.try_acquire()
        {
            let held = Arc::clone(&self.held);
            background::spawn_on(&self.held.store.redis.runtime(), async move {
                let store = &held.store;
                if store.releases.deliver(store.lease, || held.release()).await.is_none() {
                    store.events.store_failed("release", StoreError::TimedOut);
                }
                drop(room);
            });
        }
    }
}
