//! What the waits for a slot and for a turn have in common.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use staunch_core::{Stop, deadline::within_current};

/// A call's wait in a queue. Dropping it leaves the queue.
pub(crate) type Wait = Pin<Box<dyn Future<Output = Result<(), Stop>> + Send + Sync>>;

/// The length of a queue.
#[derive(Debug, Default)]
pub(crate) struct Queue(Arc<AtomicU32>);

struct Place(Arc<AtomicU32>);

impl Queue {
    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// Waits for `turn`, within the current deadline. Ends with `refusal` at once if `room` calls
    /// are already waiting, or else after `max_wait`.
    pub(crate) fn join(
        &self,
        room: u32,
        max_wait: Duration,
        refusal: Stop,
        turn: impl Future<Output = ()> + Send + Sync + 'static,
    ) -> Result<Wait, Stop> {
        let joined = self.0.fetch_update(Relaxed, Relaxed, |len| (len < room).then(|| len + 1));
        joined.map_err(|_| refusal)?;
        let place = Place(self.0.clone());
        Ok(Box::pin(async move {
            let _place = place;
            within_current(tokio::time::timeout(max_wait, turn)).await?.map_err(|_| refusal)
        }))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
