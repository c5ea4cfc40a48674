//! The loop that claims jobs as they fall due.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{Places, room::Room};
use crate::background;

/// Lets jobs gather when they come steadily, so that each claim carries many.
const GATHER: Duration = Duration::from_millis(5);
/// A wake can come just before its commit, which is often quicker than the timer's one millisecond.
const LOOKS_AFTER_WAKE: u32 = 3;
/// The pause after a failure of the store doubles from the first of these to the second.
const AFTER_FAILURE: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];

/// After an outage, owners whose leases ran out get this long to renew them.
pub fn grace(lease: Duration) -> Duration {
    Duration::from_secs(2).min(lease / 3)
}

/// How a [`Worker`] paces itself.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// How many jobs run at once.
    pub at_once: usize,
    /// Whether it may hold jobs that it cannot start yet. A crash leaves those in doubt too.
    pub claims_ahead: bool,
    /// The length of its leases.
    pub lease: Duration,
    /// The pause between looks after a job or a wake. It grows by half each time.
    pub first_pause: Duration,
    /// What that pause grows to.
    pub longest_pause: Duration,
}

/// What came of one claim.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    /// How many jobs it started.
    pub jobs: usize,
    /// Whether it may have left some that are due.
    pub has_more: bool,
}

/// Decides when to claim, and how much.
#[derive(Debug)]
pub struct Worker {
    pace: Pace,
    room: Arc<Room>,
    wake: Arc<Notify>,
    paused_until: Mutex<Instant>,
}

impl Worker {
    /// A worker that looks at once when `wake` is notified.
    pub fn new(pace: Pace, wake: Arc<Notify>) -> Self {
        let room = Room::new(pace.at_once, pace.claims_ahead);
        Self { pace, room, wake, paused_until: Mutex::new(Instant::now()) }
    }

    /// What wakes it.
    pub fn waker(&self) -> &Arc<Notify> {
        &self.wake
    }

    /// Claims nothing for this long.
    pub fn pause_for(&self, time: Duration) {
        let mut until = self.paused_until.lock();
        *until = (*until).max(Instant::now() + time);
    }

    /// Waits for room for at least one job.
    pub async fn places(&self) -> Places {
        self.room.places().await
    }

    /// Calls `claim` until a shutdown. That must start a job in each place that it fills, and give `None`
    /// if the store fails. It has a task of its own, so that dropping this strands no claimed job.
    pub async fn run<F>(&self, claim: impl Fn(Places) -> F)
    where
        F: Future<Output = Option<Found>> + Send + 'static,
    {
        let has_shut_down = background::watch_for_shutdown();
        let claim = |places| background::spawn(claim(places)).map(|it| it.ok().flatten());
        let busy = Rest { pause: self.pace.first_pause, after_looks: 0 };
        let (mut rest, mut answered_at) = (busy, Instant::now());
        while let places = self.ready().await
            && !has_shut_down()
        {
            let Some(found) = claim(places).await else {
                let [mut wait, longest] = AFTER_FAILURE;
                sleep(jittered(wait)).await;
                // An empty claim shows whether the store is back, and takes nobody's job.
                while !has_shut_down() && claim(self.room.no_places()).await.is_none() {
                    wait = longest.min(wait * 2);
                    sleep(jittered(wait)).await;
                }
                if answered_at.elapsed() >= self.pace.lease / 2 {
                    sleep(grace(self.pace.lease)).await;
                }
                continue;
            };
            answered_at = Instant::now();
            rest = match found {
                Found { has_more: true, .. } => busy,
                Found { jobs: 2.., .. } => {
                    sleep(GATHER).await;
                    busy
                }
                Found { jobs: 1, .. } => self.rest(busy).await,
                Found { .. } => self.rest(rest).await,
            };
        }
    }

    async fn ready(&self) -> Places {
        loop {
            let places = self.places().await;
            let paused_until = *self.paused_until.lock();
            if paused_until <= Instant::now() {
                return places;
            }
            drop(places);
            sleep_until(paused_until).await;
        }
    }

    /// Waits for the pause or a wake, and gives the next rest.
    async fn rest(&self, Rest { pause, after_looks }: Rest) -> Rest {
        if let Some(after_looks) = after_looks.checked_sub(1) {
            return Rest { pause, after_looks };
        }
        match timeout(jittered(pause), self.wake.notified()).await {
            Ok(()) => Rest { pause: self.pace.first_pause, after_looks: LOOKS_AFTER_WAKE },
            Err(_) => Rest { pause: (pause + pause / 2).min(self.pace.longest_pause), after_looks },
        }
    }
}

/// What follows a claim that finds nothing: more looks at once, and then a pause.
#[derive(Clone, Copy)]
struct Rest {
    pause: Duration,
    after_looks: u32,
}

fn jittered(pause: Duration) -> Duration {
    rand::random_range(pause / 2..=pause)
}
