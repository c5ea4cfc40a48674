//! Where duplicates wait. Those of one record take turns to look at the store, so it sees one
//! poller for each process however many wait.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use staunch_store::wait::Pauses;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use crate::store::RecordId;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Waiters {
    by_record: Mutex<HashMap<RecordId, Arc<RecordWaiters>>>,
    /// Spares the lock when no one waits, which is nearly always.
    open: AtomicUsize,
}

struct RecordWaiters {
    turn: tokio::sync::Mutex<Pauses>,
    changed: Notify,
}

impl Waiters {
    pub(crate) fn enter<'a>(&'a self, id: &'a RecordId) -> Waiter<'a> {
        let mut waiters = self.by_record.lock();
        let record = waiters.entry(id.clone()).or_insert_with(|| {
            let pauses = Pauses::new(FIRST_PAUSE, LONGEST_PAUSE, Duration::MAX);
            Arc::new(RecordWaiters { turn: pauses.into(), changed: Notify::new() })
        });
        let waiter = Waiter { waiters: self, id, record: Some(record.clone()) };
        self.open.store(waiters.len(), Relaxed);
        waiter
    }

    /// Makes everyone who waits for this record look now. One who misses it looks at their turn.
    pub(crate) fn wake(&self, id: &RecordId) {
        if self.open.load(Relaxed) > 0
            && let Some(record) = self.by_record.lock().get(id)
        {
            record.changed.notify_waiters();
        }
    }
}

pub(crate) struct Waiter<'a> {
    waiters: &'a Waiters,
    id: &'a RecordId,
    /// Given up under the lock, so that the last to leave knows it.
    record: Option<Arc<RecordWaiters>>,
}

impl Waiter<'_> {
    /// Returns when it is time to look at the record again, at `until` at the latest.
    pub(crate) async fn pause(&self, until: Instant) {
        let Some(record) = &self.record else { return };
        tokio::select! {
            () = record.changed.notified() => {}
            _ = async { record.turn.lock().await.pause().await } => {}
            () = sleep_until(until) => {}
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut waiters = self.waiters.by_record.lock();
        if self.record.take().is_some_and(|record| Arc::strong_count(&record) == 2) {
            waiters.remove(self.id);
            self.waiters.open.store(waiters.len(), Relaxed);
        }
    }
}
