//! Counts the calls that wait on a handle: to bound them, and to tell a call if it has company.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use redis::cluster_routing::Slot;

use crate::{Error, ErrorKind};

/// Slots that fall together here only queue without need.
const SLOT_COUNTERS: usize = 8192;

pub(crate) struct PendingCalls {
    limit: usize,
    taken: AtomicUsize,
    by_slot: Box<[AtomicUsize]>,
}

/// One waiting call.
pub(crate) struct PendingCall {
    pending_calls: Arc<PendingCalls>,
    slot: Option<usize>,
    /// No call that it could share a trip with was waiting when it came.
    pub alone: bool,
}

impl PendingCalls {
    pub fn new(limit: usize) -> Arc<Self> {
        let by_slot = (0..SLOT_COUNTERS).map(|_| 0.into()).collect();
        Arc::new(Self { limit, taken: 0.into(), by_slot })
    }

    /// Counts a call. With a `key`, only calls on its slot are company.
    pub fn take(self: &Arc<Self>, key: Option<&[u8]>) -> Result<PendingCall, Error> {
        const HASHER: ahash::RandomState = ahash::RandomState::with_seeds(1, 2, 3, 4);
        let slot = key.map(|key| HASHER.hash_one(Slot::for_key(key)) as usize % SLOT_COUNTERS);
        let others = self.taken.fetch_add(1, Relaxed);
        let company = slot.map_or(others, |slot| self.by_slot[slot].fetch_add(1, Relaxed));
        let pending = PendingCall { pending_calls: Arc::clone(self), slot, alone: company == 0 };
        if others >= self.limit {
            let message = format!("{} calls are waiting for Redis", self.limit);
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        Ok(pending)
    }
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        self.pending_calls.taken.fetch_sub(1, Relaxed);
        if let Some(slot) = self.slot {
            self.pending_calls.by_slot[slot].fetch_sub(1, Relaxed);
        }
    }
}
