//! Steps that are owed to a store, sent so that they cannot keep it down.

use std::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use staunch_core::Deadline;
use tokio::{
    sync::{Mutex, Semaphore},
    time::{sleep, timeout},
};

/// Enough to fill a Redis batch, and few enough that new calls do not queue for long behind them.
const AT_ONCE: usize = 64;
/// Between tries while the store fails.
const PAUSE: Range<Duration> = Duration::from_millis(50)..Duration::from_millis(250);

/// Paces the steps that one store has yet to take, such as results and releases.
///
/// While the store fails, one step at a time tries again, however many wait.
#[derive(Debug)]
pub struct Backlog {
    /// Apart from the others, so that steps for a node that is down hold up none for the rest.
    first_tries: Semaphore,
    later_tries: Semaphore,
    is_failing: AtomicBool,
    probe: Mutex<()>,
}

impl Default for Backlog {
    fn default() -> Self {
        Self {
            first_tries: Semaphore::new(AT_ONCE),
            later_tries: Semaphore::new(AT_ONCE),
            is_failing: AtomicBool::new(false),
            probe: Mutex::new(()),
        }
    }
}

impl Backlog {
    /// Sends a step until it succeeds, or gives `None` once `limit` has passed. It ignores the
    /// caller's deadline. `step` must be safe to repeat, and have a time limit of its own.
    pub async fn deliver<T, E, F>(&self, limit: Duration, mut step: impl FnMut() -> F) -> Option<T>
    where
        F: Future<Output = Result<T, E>>,
    {
        let tries = async {
            let first_turn = self.first_tries.acquire().await;
            if let Ok(reply) = step().await {
                return reply;
            }
            self.is_failing.store(true, Relaxed);
            drop(first_turn);
            loop {
                let _turn = self.later_tries.acquire().await;
                let probe = Some(self.probe.lock().await).filter(|_| self.is_failing.load(Relaxed));
                if probe.is_some() {
                    sleep(rand::random_range(PAUSE)).await;
                }
                let reply = step().await.ok();
                self.is_failing.store(reply.is_none(), Relaxed);
                if let Some(reply) = reply {
                    return reply;
                }
            }
        };
        Deadline::never().detach(timeout(limit, tries)).await.ok()
    }
}
