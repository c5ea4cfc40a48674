//! Waking a waiter when a lock has been handed to it.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use staunch_redis::{Notice, Redis, key};
use staunch_store::{background::Daemon, lease::Owner};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

/// With no waiter for this long, the subscription and its connection are given up.
const IDLE: Duration = Duration::from_secs(5);

/// This process's waiters, and the channel on which it hears of their turns.
#[derive(Debug)]
pub(super) struct Turns {
    pub channel: String,
    waiters: Mutex<HashMap<Owner, Arc<Notify>>>,
    is_subscribed: AtomicBool,
    listener: Daemon,
}

/// Hears of one owner's turn for as long as it lives.
pub(super) struct Waiter<'a> {
    turns: &'a Arc<Turns>,
    owner: Owner,
    woken: Arc<Notify>,
}

impl Turns {
    pub fn new() -> Arc<Self> {
        let channel = key("lock-turn", &[], &[&Owner::random().to_string()]);
        let (waiters, is_subscribed, listener) = Default::default();
        Arc::new(Self { channel, waiters, is_subscribed, listener })
    }

    pub fn enter(self: &Arc<Self>, owner: Owner) -> Waiter<'_> {
        let woken = self.waiters.lock().entry(owner).or_default().clone();
        Waiter { turns: self, owner, woken }
    }

    /// `owner` may be one of another process, or none.
    pub fn wake(&self, owner: &[u8]) {
        if let Ok(owner) = owner.try_into()
            && let Some(waiter) = self.waiters.lock().get(&Owner(owner))
        {
            waiter.notify_one();
        }
    }

    fn wake_all(&self) {
        self.waiters.lock().values().for_each(|waiter| waiter.notify_one());
    }
}

impl Waiter<'_> {
    /// Whether it would hear of a release by another process.
    pub fn is_heard(&self) -> bool {
        self.turns.is_subscribed.load(Relaxed)
    }

    pub async fn woken(&self, redis: &Redis) {
        if redis.has_url() {
            self.turns.listener.keep_running(|| listen(Arc::downgrade(self.turns), redis.clone()));
        }
        self.woken.notified().await;
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.turns.waiters.lock().remove(&self.owner);
    }
}

async fn listen(turns: Weak<Turns>, redis: Redis) {
    let Some(channel) = turns.upgrade().map(|it| it.channel.clone()) else { return };
    let Ok(mut subscription) = redis.subscribe(&channel).await else { return sleep(IDLE).await };
    let mut notice = Ok(Some(Notice::Gap));
    while let Some(turns) = turns.upgrade() {
        turns.is_subscribed.store(true, Relaxed);
        match notice {
            Ok(Some(Notice::Message(owner))) => turns.wake(&owner),
            Ok(Some(Notice::Gap)) => turns.wake_all(),
            Err(_) if !turns.waiters.lock().is_empty() => {}
            Ok(None) | Err(_) => return turns.is_subscribed.store(false, Relaxed),
        }
        drop(turns);
        notice = timeout(IDLE, subscription.next()).await;
    }
}
