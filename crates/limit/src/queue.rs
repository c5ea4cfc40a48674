//! What the waits for a slot and for a turn have in common.

use std::{
    any::Any,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use staunch_core::{Stop, deadline::within_current};

use crate::cost::{Meter, Receipt};

/// A call's wait in a queue. Dropping it leaves the queue.
pub(crate) type Wait = Pin<Box<dyn Future<Output = Result<Grant, Stop>> + Send + Sync>>;

/// Frees a slot when its last clone is dropped.
pub(crate) type SlotGuard = Arc<dyn Any + Send + Sync>;

/// What a wait ends with.
pub(crate) enum Grant {
    /// One of this process's own slots, which the call must release.
    Slot,
    #[cfg(feature = "redis")]
    SharedSlot(SlotGuard),
    Turn(Arc<dyn Meter>, Receipt),
}

/// The total cost of the calls in a queue.
#[derive(Debug, Default)]
pub(crate) struct Queue(Arc<AtomicU64>);

struct Place {
    total: Arc<AtomicU64>,
    cost: u64,
}

impl Queue {
    #[inline]
    pub(crate) fn cost(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Waits for `grant`, within the current deadline. Ends with `refusal` at once if the total
    /// would be over `room`, or else after `max_wait`.
    pub(crate) fn join(
        &self,
        (cost, room): (u64, u64),
        max_wait: Duration,
        refusal: Stop,
        grant: impl Future<Output = Result<Grant, Stop>> + Send + Sync + 'static,
    ) -> Result<Wait, Stop> {
        let with_this = |total| Some(total + cost).filter(|total| *total <= room);
        self.0.fetch_update(Relaxed, Relaxed, with_this).map_err(|_| refusal)?;
        let place = Place { total: self.0.clone(), cost };
        Ok(Box::pin(async move {
            let _place = place;
            within_current(tokio::time::timeout(max_wait, grant)).await?.map_err(|_| refusal)?
        }))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.total.fetch_sub(self.cost, Relaxed);
    }
}
