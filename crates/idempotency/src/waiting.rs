//! Where duplicates wait. Those of one record take turns to look at the store, so it sees one
//! poller for each process however many wait.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use staunch_core::wait::Pauses;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::store::RecordId;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Rooms {
    by_record: Mutex<HashMap<RecordId, Arc<Room>>>,
    /// Spares the lock when no one waits, which is nearly always.
    open: AtomicUsize,
}

struct Room {
    turn: tokio::sync::Mutex<Pauses>,
    changed: Notify,
}

impl Rooms {
    pub(crate) fn enter<'a>(&'a self, id: &'a RecordId) -> Seat<'a> {
        let mut rooms = self.by_record.lock();
        let room = rooms.entry(id.clone()).or_insert_with(|| {
            let pauses = Pauses::new(FIRST_PAUSE, LONGEST_PAUSE, Duration::MAX);
            Arc::new(Room { turn: pauses.into(), changed: Notify::new() })
        });
        let seat = Seat { rooms: self, id, room: Some(room.clone()) };
        self.open.store(rooms.len(), Relaxed);
        seat
    }

    /// Makes everyone who waits for this record look now. One who misses it looks at their turn.
    pub(crate) fn wake(&self, id: &RecordId) {
        if self.open.load(Relaxed) > 0
            && let Some(room) = self.by_record.lock().get(id)
        {
            room.changed.notify_waiters();
        }
    }
}

pub(crate) struct Seat<'a> {
    rooms: &'a Rooms,
    id: &'a RecordId,
    /// Given up under the lock, so that the last to leave knows it.
    room: Option<Arc<Room>>,
}

impl Seat<'_> {
    /// Returns when it is time to look at the record again, at `until` at the latest.
    pub(crate) async fn pause(&self, until: Instant) {
        let Some(room) = &self.room else { return };
        tokio::select! {
            () = room.changed.notified() => {}
            _ = async { room.turn.lock().await.pause().await } => {}
            () = sleep_until(until) => {}
        }
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let mut rooms = self.rooms.by_record.lock();
        if self.room.take().is_some_and(|room| Arc::strong_count(&room) == 2) {
            rooms.remove(self.id);
            self.rooms.open.store(rooms.len(), Relaxed);
        }
    }
}
