//! How many jobs one worker holds.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

/// A worker that claims ahead holds as many more jobs as it has lately finished in this time.
const LOOK_AHEAD: Duration = Duration::from_millis(100);
const MOST_AHEAD: usize = 4096;
const MOST_IN_CLAIM: usize = 1024;
/// Nothing more is claimed while the jobs in hand take this much.
const MOST_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub(super) struct Room {
    at_once: usize,
    claims_ahead: bool,
    state: Mutex<State>,
    freed: Notify,
}

#[derive(Debug)]
struct State {
    held: usize,
    bytes: usize,
    period_began: Instant,
    /// In the period before, and in this one.
    finished: [usize; 2],
}

impl Room {
    pub fn new(at_once: usize, claims_ahead: bool) -> Arc<Self> {
        let state = State { held: 0, bytes: 0, period_began: Instant::now(), finished: [0; 2] };
        Arc::new(Self { at_once, claims_ahead, state: Mutex::new(state), freed: Notify::new() })
    }

    /// Waits for a free place, and takes as many as one claim can fill.
    pub async fn places(self: &Arc<Self>) -> Places {
        loop {
            let freed = self.freed.notified();
            match self.take_free() {
                0 => freed.await,
                count => return Places { room: self.clone(), count },
            }
        }
    }

    pub fn no_places(self: &Arc<Self>) -> Places {
        Places { room: self.clone(), count: 0 }
    }

    fn take_free(&self) -> usize {
        let mut state = self.state.lock();
        let age = state.period_began.elapsed();
        if age >= LOOK_AHEAD {
            state.finished = [if age < 2 * LOOK_AHEAD { state.finished[1] } else { 0 }, 0];
            state.period_began += age;
        }
        let lately = state.finished[0].max(state.finished[1]);
        let ahead = if self.claims_ahead { lately.min(MOST_AHEAD) } else { 0 };
        let free = self.at_once.saturating_add(ahead).saturating_sub(state.held);
        let taken = if state.bytes < MOST_BYTES { free.min(MOST_IN_CLAIM) } else { 0 };
        state.held += taken;
        taken
    }

    fn give_back(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.freed.notify_waiters();
    }
}

/// Room for the jobs of one claim. Dropping it frees the places that were not used.
#[derive(Debug)]
pub struct Places {
    room: Arc<Room>,
    count: usize,
}

impl Places {
    /// How many jobs may be claimed.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The place of a job of this size.
    pub fn take(&mut self, bytes: usize) -> Place {
        let mut state = self.room.state.lock();
        state.bytes += bytes;
        match self.count.checked_sub(1) {
            Some(left) => self.count = left,
            None => state.held += 1,
        }
        Place { room: self.room.clone(), bytes, is_finished: false }
    }
}

impl Drop for Places {
    fn drop(&mut self) {
        self.room.give_back(|state| state.held -= self.count);
    }
}

/// One job's place. Keep it until the store knows how the job ended.
#[derive(Debug)]
pub struct Place {
    room: Arc<Room>,
    bytes: usize,
    is_finished: bool,
}

impl Place {
    /// Frees the place of a job that succeeded. Only those let the worker claim further ahead.
    pub fn finish(mut self) {
        self.is_finished = true;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.room.give_back(|state| {
            (state.held, state.bytes) = (state.held - 1, state.bytes - self.bytes);
            state.finished[1] += usize::from(self.is_finished);
        });
    }
}
