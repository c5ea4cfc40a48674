//! One owner's bid for a lock, and then its lease.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use parking_lot::Mutex;
use staunch_core::{Deadline, events::What};
use staunch_redis::{Script, driver::cmd, key};
use staunch_store::{
    StoreError, background,
    lease::{self, Owner, Renewal},
};
use tokio::{
    sync::{Notify, Semaphore},
    time::Instant,
};

use super::Store;
use crate::Error;

static ACQUIRE: Script =
    Script::new(3, concat!(include_str!("fence.lua"), include_str!("acquire.lua")))
        .without_waiting_for_moves();
static NEXT_FENCE: Script = Script::new(1, concat!(include_str!("fence.lua"), "return next_fence"));
static RENEW: Script = Script::new(1, include_str!("renew.lua"));
static RELEASE: Script =
    Script::new(3, include_str!("release.lua")).even_when_full().without_waiting_for_moves();

/// A Cluster's locks are spread over this many slots, each with one key for its last fence.
/// Processes must agree on the number and on the hash, so neither can ever change.
const SHARDS: u32 = 64;
static SHARD_KEYS: LazyLock<Vec<Shard>> = LazyLock::new(|| {
    let shard = |tag: String| Shard {
        last_fence: key("fence", &[&tag], &[]),
        log: key("released", &[&tag], &[]),
        tag,
    };
    (0..SHARDS).map(|number| shard(number.to_string())).collect()
});

#[derive(Debug)]
struct Shard {
    tag: String,
    last_fence: String,
    log: String,
}

/// Past this many releases in the background, a lock is left to run out instead.
static BACKGROUND_RELEASES: Semaphore = Semaphore::const_new(10_000);

/// What a guard shares with the task that renews its lease.
#[derive(Debug)]
struct HeldLease {
    store: Arc<Store>,
    shard: &'static Shard,
    key: String,
    queue: String,
    owner: Owner,
    /// `None` before the lock is won and after it is lost or let go.
    safe_until: Mutex<Option<Instant>>,
    ended: Notify,
}

/// A lock, or a place in its queue, that may be ours. Dropping it releases the lock in the background.
#[derive(Debug)]
pub(crate) struct Claim {
    held: Arc<HeldLease>,
    may_hold: bool,
}

fn fnv1a(name: &str) -> u32 {
    name.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

impl HeldLease {
    fn lease_millis(&self) -> u64 {
        self.store.lease.as_millis() as u64
    }

    /// Takes the lock if it is free or has been handed to this owner, and gives its fence.
    async fn take(&self, waited: Option<Duration>) -> Result<Option<u64>, StoreError> {
        let store = &self.store;
        let step =
            store.redis.step(&ACQUIRE).arg(&self.key).arg(&self.queue).arg(&self.shard.last_fence);
        let step = step.arg(&self.owner.0[..]).arg(self.lease_millis());
        let step = match waited {
            Some(waited) => step.arg(waited.as_micros() as u64).arg(&store.turns.channel),
            None => step.arg("").arg(""),
        };
        match step.wait_for_replicas(store.replicas).run().await {
            Err(error) if error.is_slot_moving() => {
                // After any of these steps has failed, an earlier one may have taken the lock.
                Box::pin(self.take_key_by_key()).await.map_err(StoreError::backend)
            }
            taken => Ok(taken?),
        }
    }

    /// The lock is seen to be ours both before and after its fence is drawn, so any later holder
    /// draws a higher one.
    async fn take_key_by_key(&self) -> Result<Option<u64>, staunch_redis::Error> {
        let (store, owner) = (&self.store, &self.owner.0[..]);
        let mut set = cmd("SET");
        set.arg(&self.key).arg(owner).arg("NX").arg("GET").arg("PX").arg(self.lease_millis());
        let holder: Option<Vec<u8>> = store.redis.command(&set).await?;
        if holder.is_some_and(|holder| holder != owner) {
            return Ok(None);
        }
        let draw = store
            .redis
            .step(&NEXT_FENCE)
            .arg(&self.shard.last_fence)
            .wait_for_replicas(store.replicas);
        let fence = draw.run().await?;
        Ok(self.extend().await?.then_some(fence))
    }

    /// Starts the lease again, and says whether the lock is still ours.
    async fn extend(&self) -> Result<bool, staunch_redis::Error> {
        let step = self.store.redis.step(&RENEW).arg(&self.key).arg(&self.owner.0[..]);
        step.arg(self.lease_millis()).wait_for_replicas(self.store.replicas).run().await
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

    /// Ends the lease from the holder's side. If it had lasted, says until when it would have.
    fn let_go(&self) -> Option<Instant> {
        let safe_until = self.end()?;
        let lasted = Instant::now() < safe_until;
        if !lasted {
            self.store.events.emit(What::LeaseLost);
        }
        lasted.then_some(safe_until)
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

    /// Says whether the lock was ours, now or when this was first sent.
    async fn release(&self) -> Result<bool, StoreError> {
        let step = |queue: &str, log: &str| {
            let step = self.store.redis.step(&RELEASE).arg(&self.key).arg(queue).arg(log);
            step.arg(&self.owner.0[..]).run::<Option<Vec<u8>>>()
        };
        let successor = match step(&self.queue, &self.shard.log).await {
            Err(error) if error.is_slot_moving() => Box::pin(step(&self.key, &self.key)).await?,
            reply => reply?,
        };
        Ok(successor.inspect(|owner| self.store.turns.wake(owner)).is_some())
    }

    /// Reads the clock rather than trust the renewing task, which may not have run since a pause.
    fn held_until(&self) -> Option<Instant> {
        self.safe_until.lock().filter(|until| Instant::now() < *until)
    }
}

impl Claim {
    /// The handle must know by now whether it is a Cluster's.
    pub(super) fn new(store: &Arc<Store>, name: &str) -> Self {
        let shard =
            &SHARD_KEYS[if store.redis.is_cluster() { (fnv1a(name) % SHARDS) as usize } else { 0 }];
        let held = HeldLease {
            store: Arc::clone(store),
            shard,
            key: key("lock", &[&shard.tag], &[name]),
            queue: key("waiting", &[&shard.tag], &[name]),
            owner: Owner::random(),
            safe_until: Mutex::new(None),
            ended: Notify::new(),
        };
        Self { held: Arc::new(held), may_hold: false }
    }

    pub(super) fn owner(&self) -> Owner {
        self.held.owner
    }

    /// Gives the fence if the lock is won. With `waited`, it queues if not.
    pub(super) async fn take(
        &mut self,
        waited: Option<Duration>,
    ) -> Result<Option<u64>, StoreError> {
        // Set before the step is sent, so that it is cleaned up if this future is dropped.
        let (held_before, asked_at) = (std::mem::replace(&mut self.may_hold, true), Instant::now());
        let taken = self.held.take(waited).await;
        self.may_hold = held_before
            || taken
                .as_ref()
                .map_or_else(StoreError::may_have_applied, |it| it.is_some() || waited.is_some());
        let safe_until = asked_at + lease::safe_for(self.held.store.lease);
        // A reply can take most of the lease to come.
        let Some(fence) = taken?.filter(|_| Instant::now() < safe_until) else { return Ok(None) };
        *self.held.safe_until.lock() = Some(safe_until);
        tokio::spawn(Arc::clone(&self.held).keep(asked_at));
        Ok(Some(fence))
    }

    pub fn is_held(&self) -> bool {
        self.held.held_until().is_some()
    }

    pub async fn lost(&self) {
        self.held.until_ended().await;
    }

    pub async fn release(mut self) -> Result<(), Error> {
        let lasted = self.held.let_go().is_some();
        let was_ours = self.held.release().await.map_err(Error::Store)?;
        self.released(lasted, was_ours)
    }

    /// Only Redis can say that nobody else has had the lock, so this asks until it does.
    pub async fn release_for_sure(mut self) -> Result<(), Error> {
        let safe_until = self.held.let_go().ok_or(Error::Lost)?;
        let held = &self.held;
        let was_ours = match held.release().await {
            Ok(was_ours) => was_ours,
            Err(_) => {
                let again = held.store.releases.deliver(Duration::MAX, || held.release());
                let answer = Deadline::at(safe_until).run(Box::pin(again)).await;
                answer.ok().flatten().ok_or(Error::Lost)?
            }
        };
        self.released(true, was_ours)
    }

    fn released(&mut self, lasted: bool, was_ours: bool) -> Result<(), Error> {
        self.may_hold = false;
        if lasted && !was_ours {
            self.held.store.events.emit(What::LeaseLost);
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
