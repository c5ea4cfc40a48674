//! Where in the queue a claim begins to look.
//!
//! While any old transaction is open, Postgres keeps the index entries of delivered messages, and a
//! claim that began at the front would step over all of them. So most claims begin near where the
//! last one ended. A few begin further back, or at the front, for the rows whose transactions
//! committed late.

use std::time::Duration;

use tokio::time::Instant;

/// Most transactions commit within this time of their enqueue.
const OVERLAP: Duration = Duration::from_millis(250);
/// Nearly all the others commit within this time. Looking back so far stays quick, however long the
/// way from the front has grown.
const LOOK_BACK: Duration = Duration::from_secs(15);
const FAR_EVERY: Duration = Duration::from_secs(1);
/// Each kind of far look takes at most one part in this many of a worker's time.
const FAR_SHARE: u32 = 20;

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
    next_look_back: Instant,
}

impl Cursor {
    pub fn new(now: Instant) -> Self {
        Self { stopped_at: None, caught_up: now, next_from_front: now, next_look_back: now }
    }

    pub fn since(&self, now: Instant) -> Since {
        match self.stopped_at {
            _ if now >= self.next_from_front => Since::Front,
            Some(time) => Since::Time(time),
            None if now >= self.next_look_back => Since::Ago(now - self.caught_up + LOOK_BACK),
            None => Since::Ago(now - self.caught_up + OVERLAP),
        }
    }

    /// Notes a claim, even one that failed.
    pub fn note_look(&mut self, since: Since, began: Instant, ended: Instant) {
        let next = ended + FAR_EVERY.max((ended - began) * FAR_SHARE);
        match since {
            Since::Front => (self.next_from_front, self.next_look_back) = (next, ended + FAR_EVERY),
            Since::Ago(ago) if ago >= LOOK_BACK => self.next_look_back = next,
            _ => {}
        }
    }

    pub fn advance(&mut self, began: Instant, stopped_at: Option<f64>) {
        self.stopped_at = stopped_at;
        if stopped_at.is_none() {
            self.caught_up = began;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_commit_is_found_soon_though_the_front_is_far() {
        let (began, second) = (Instant::now(), Duration::from_secs(1));
        let mut cursor = Cursor::new(began);
        cursor.note_look(cursor.since(began), began, began + 3 * second);
        for now in (4..60).map(|seconds| began + seconds * second) {
            cursor.advance(now, None);
            assert_eq!(cursor.since(now), Since::Ago(LOOK_BACK));
            cursor.note_look(cursor.since(now), now, now);
            assert_eq!(cursor.since(now), Since::Ago(OVERLAP));
        }
        assert_eq!(cursor.since(began + 63 * second), Since::Front);
    }
}
