//! This process among those that share one limit, whatever the key.

use std::{
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use staunch_core::{events::Emitter, internal::WeakList};
use staunch_redis::{Redis, Script, key};
use staunch_store::{background::Daemon, lease::Owner};
use tokio::time::{Instant, sleep};

use super::{
    line::{Book, Line},
    membership::{Allowance, HEARTBEAT, Membership},
    micros, packed,
};

static BEAT: Script = Script::new(2, include_str!("heartbeat.lua"));

/// A process is counted for this long after its last heartbeat.
const COUNTED_FOR: Duration = Duration::from_secs(5);

pub(super) struct Fleet<B: Book> {
    pub redis: Redis,
    pub id: String,
    /// The key that holds this process's latest stamp, which shows how much Redis remembers.
    pub own_key: String,
    pub settings: RwLock<B::Settings>,
    pub lines: Mutex<WeakList<Line<B>>>,
    events: Emitter,
    membership: RwLock<Membership>,
    born: Instant,
    /// The latest stamp that Redis is known to have had.
    acknowledged: AtomicU64,
    /// Redis's clock at `born`, in microseconds, or a little later. It is 0 until that is known.
    redis_clock: AtomicU64,
    /// Twice the longest of the recent delays between asking and using a grant, in microseconds.
    slack: AtomicU64,
    heart: Daemon,
}

impl<B: Book> Fleet<B> {
    pub(super) fn join(redis: &Redis, events: &Emitter, settings: B::Settings) -> Arc<Self> {
        let id = Owner::random().to_string();
        let fleet = Arc::new(Self {
            redis: redis.clone(),
            own_key: key(B::KIND, &[events.name()], &["process", &id]),
            id,
            settings: RwLock::new(settings),
            lines: Mutex::default(),
            events: events.clone(),
            membership: RwLock::default(),
            born: Instant::now(),
            acknowledged: AtomicU64::new(0),
            redis_clock: AtomicU64::new(0),
            slack: AtomicU64::new(0),
            heart: Daemon::default(),
        });
        if tokio::runtime::Handle::try_current().is_ok() {
            fleet.keep_beating();
        }
        fleet
    }

    /// All of a limit's keys share a Cluster slot, so they are lost together with the heartbeats.
    pub(super) fn key(&self, parts: &[&str]) -> String {
        key(B::KIND, &[self.events.name()], parts)
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged.load(Relaxed)
    }

    /// The time, in microseconds since `born`. It is never 0.
    pub(super) fn stamp(&self) -> u64 {
        micros(self.born.elapsed()) + 1
    }

    pub(super) fn acknowledge(&self, stamp: u64) {
        self.acknowledged.fetch_max(stamp, Relaxed);
    }

    /// When a step with this stamp is given up, by Redis's clock. It is 0 if that is not known.
    pub(super) fn given_up_at(&self, stamp: u64) -> u64 {
        match self.redis_clock.load(Relaxed) {
            0 => 0,
            at_birth => at_birth + stamp + micros(self.redis.timeout()),
        }
    }

    /// See [`Membership::allowance`].
    pub(super) fn allowance(&self, others_count_for: Option<Duration>, now: Instant) -> Allowance {
        let fewest = B::sharing(&self.settings.read()).processes;
        self.membership.read().allowance(fewest, others_count_for, now)
    }

    pub(super) fn is_away(&self) -> bool {
        self.membership.read().is_away()
    }

    /// Redis is left alone until it answers a heartbeat.
    pub(super) fn failed(&self, cause: impl fmt::Display) {
        self.membership.write().failed(false, Instant::now());
        self.events.store_failed("share", cause);
    }

    pub(super) fn lost_data(&self) {
        self.membership.write().failed(true, Instant::now());
        self.events.store_failed("share", "Redis has lost some of this limit's counts");
    }

    /// Enough time to get a grant from Redis and use it.
    pub(super) fn slack(&self) -> Duration {
        Duration::from_micros(self.slack.load(Relaxed))
    }

    pub(super) fn note_delay(&self, delay: Duration) {
        let needed = 2 * micros(delay);
        let _ =
            self.slack.fetch_update(Relaxed, Relaxed, |slack| Some(needed.max(slack - slack / 8)));
    }

    pub(super) fn keep_beating(self: &Arc<Self>) {
        self.heart.keep_running(|| Self::beat_while_alive(Arc::downgrade(self)));
    }

    async fn beat_while_alive(fleet: Weak<Self>) {
        while let Some(alive) = fleet.upgrade() {
            alive.beat().await;
            let pause = if alive.is_away() { HEARTBEAT / 2 } else { HEARTBEAT };
            drop(alive);
            sleep(pause).await;
        }
    }

    async fn beat(&self) {
        let millis = |time: Duration| time.as_millis() as u64;
        let kept_for = B::counts_for(&self.settings.read()) + Duration::from_secs(60);
        let stamp = self.stamp();
        let numbers = packed([self.acknowledged(), stamp, millis(COUNTED_FOR), millis(kept_for)]);
        let step = self.redis.step(&BEAT).arg(self.key(&["processes"])).arg(&self.own_key);
        let lost_since = match step.arg(&self.id).arg(numbers).run::<(u32, u64)>().await {
            Err(error) => return self.failed(error),
            Ok((0, remembered)) => {
                self.lost_data();
                self.acknowledged.store(remembered, Relaxed);
                Some(self.born + Duration::from_micros(remembered.saturating_sub(1)))
            }
            Ok((processes, time)) => {
                self.acknowledge(stamp);
                self.redis_clock.store(time.saturating_sub(stamp), Relaxed);
                if !self.membership.write().heard(processes, Instant::now()) {
                    return;
                }
                None
            }
        };
        let lines: Vec<_> = self.lines.lock().iter().collect();
        lines.iter().for_each(|line| line.catch_up(lost_since));
    }
}
