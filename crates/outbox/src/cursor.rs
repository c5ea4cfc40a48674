//! Where in the queue a claim begins to look.
//!
//! While any old transaction is open, Postgres keeps the index entries of delivered messages, and a
//! claim that began at the front would step over all of them. So most claims begin near where the
//! last one ended. A few begin at the front, for the rows whose transactions committed late.

use std::time::Duration;

use tokio::time::Instant;

/// Most transactions commit within this time of their enqueue.
const OVERLAP: Duration = Duration::from_millis(250);
const FRONT_EVERY: Duration = Duration::from_secs(1);
/// Looks from the front take at most one part in this many of a worker's time.
const FRONT_SHARE: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Since {
    Front,
    /// In seconds since 1970, by the server's clock.
    Time(f64),
    Ago(Duration),
}

pub(crate) struct Cursor {
    stopped_at: Option<f64>,
    /// When the last claim that reached the end of the queue began.
    caught_up: Instant,
    next_from_front: Instant,
}

impl Cursor {
    pub fn new(now: Instant) -> Self {
        Self { stopped_at: None, caught_up: now, next_from_front: now }
    }

    pub fn since(&self, now: Instant) -> Since {
        match self.stopped_at {
            _ if now >= self.next_from_front => Since::Front,
            Some(time) => Since::Time(time),
            None => Since::Ago(now - self.caught_up + OVERLAP),
        }
    }

    /// Notes a claim, even one that failed.
    pub fn note_look(&mut self, since: Since, began: Instant, ended: Instant) {
        if since == Since::Front {
            self.next_from_front = ended + FRONT_EVERY.max((ended - began) * FRONT_SHARE);
        }
    }

    pub fn advance(&mut self, began: Instant, stopped_at: Option<f64>) {
        self.stopped_at = stopped_at;
        if stopped_at.is_none() {
            self.caught_up = began;
        }
    }
}
