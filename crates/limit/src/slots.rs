//! Slots for the calls in flight, under a limit that can change.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use staunch_core::Stop;
use tokio::sync::Semaphore;

use crate::queue::{Grant, Queue, Wait};

#[derive(Debug)]
pub(crate) struct Slots {
    /// It hands a released slot straight to the oldest waiter, so a newcomer cannot jump the queue.
    free: Arc<Semaphore>,
    /// Slots that were in use when the limit fell, and that vanish when they are released.
    owed: AtomicU32,
    queue: Queue,
    settings: Mutex<Settings>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Settings {
    limit: u32,
    room: u32,
    max_wait: Duration,
}

impl Slots {
    pub(crate) fn new() -> Self {
        Self {
            free: Arc::new(Semaphore::new(0)),
            owed: AtomicU32::new(0),
            queue: Queue::default(),
            settings: Mutex::default(),
        }
    }

    /// Takes a slot now, or gives a wait that ends holding one.
    #[inline]
    pub(crate) fn take(&self) -> Result<Option<Wait>, Stop> {
        match self.free.try_acquire() {
            Ok(slot) => {
                slot.forget();
                Ok(None)
            }
            Err(_) => self.wait().map(Some),
        }
    }

    #[cold]
    fn wait(&self) -> Result<Wait, Stop> {
        let Settings { room, max_wait, .. } = *self.settings.lock();
        let free = self.free.clone();
        self.queue.join((1, room.into()), max_wait, Stop::at_capacity(None), async move {
            // The semaphore is never closed.
            if let Ok(slot) = free.acquire().await {
                slot.forget();
            }
            Ok(Grant::Slot)
        })
    }

    #[inline]
    pub(crate) fn release(&self) {
        if self.owed.fetch_update(Relaxed, Relaxed, |owed| owed.checked_sub(1)).is_err() {
            self.free.add_permits(1);
        }
    }

    pub(crate) fn set_queue(&self, room: u32, max_wait: Duration) {
        let mut settings = self.settings.lock();
        (settings.room, settings.max_wait) = (room, max_wait);
    }

    pub(crate) fn set_limit(&self, limit: u32) {
        let mut settings = self.settings.lock();
        let before = std::mem::replace(&mut settings.limit, limit);
        if let Some(cut) = before.checked_sub(limit) {
            let unused = self.free.forget_permits(cut as usize) as u32;
            self.owed.fetch_add(cut - unused, Relaxed);
        } else {
            let rise = limit - before;
            let (Ok(owed) | Err(owed)) =
                self.owed.fetch_update(Relaxed, Relaxed, |owed| Some(owed.saturating_sub(rise)));
            self.free.add_permits(rise.saturating_sub(owed) as usize);
        }
    }

    pub(crate) fn limit(&self) -> u32 {
        self.settings.lock().limit
    }

    pub(crate) fn in_flight(&self) -> u32 {
        let issued = self.limit() + self.owed.load(Relaxed);
        issued.saturating_sub(self.free.available_permits() as u32)
    }

    pub(crate) fn waiting(&self) -> u32 {
        self.queue.cost() as u32
    }
}
