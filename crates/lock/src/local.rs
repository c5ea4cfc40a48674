//! Locks within one process. A holder cannot die without dropping its guard, so there is no lease.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use staunch_core::deadline::within_current;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Error;

#[derive(Debug, Default)]
pub(crate) struct Table(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// Each name's turn, and how many hold it or wait for it.
    names: HashMap<Arc<str>, (Arc<Semaphore>, usize)>,
    last_fence: u64,
}

/// A place in the queue for one name, and at last its turn.
#[derive(Debug)]
pub(crate) struct Place {
    turn: Option<OwnedSemaphorePermit>,
    table: Arc<Table>,
    name: Arc<str>,
}

impl Table {
    pub async fn acquire(
        self: &Arc<Self>,
        name: &str,
        wait: Duration,
    ) -> Result<(u64, Place), Error> {
        let place = self.enter(name, wait).await?;
        Ok((self.next_fence(), place))
    }

    /// Waits for the name's turn.
    pub async fn enter(self: &Arc<Self>, name: &str, wait: Duration) -> Result<Place, Error> {
        let name = Arc::<str>::from(name);
        let queue = {
            let mut state = self.0.lock();
            let entry = state.names.entry(Arc::clone(&name));
            let (queue, users) = entry.or_insert_with(|| (Arc::new(Semaphore::new(1)), 0));
            *users += 1;
            Arc::clone(queue)
        };
        let mut place = Place { turn: None, table: Arc::clone(self), name };
        place.turn = Arc::clone(&queue).try_acquire_owned().ok();
        if place.turn.is_none() && !wait.is_zero() {
            let turn = within_current(tokio::time::timeout(wait, queue.acquire_owned()));
            place.turn = turn.await?.ok().and_then(Result::ok);
        }
        place.turn.is_some().then_some(place).ok_or(Error::Busy)
    }

    /// Follows the clock, so that fences also rise from one run of the program to the next.
    fn next_fence(&self) -> u64 {
        let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let mut state = self.0.lock();
        state.last_fence = micros.max(state.last_fence + 1);
        state.last_fence
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        // The turn ends first: once the name is gone, a newcomer gets a new one at once.
        self.turn = None;
        let mut state = self.table.0.lock();
        if let Some((_, users)) = state.names.get_mut(&self.name) {
            *users -= 1;
            if *users == 0 {
                state.names.remove(&self.name);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_name_is_forgotten_with_its_last_holder_or_waiter() {
        let table = Arc::<Table>::default();
        let held = table.acquire("a", Duration::ZERO).await.unwrap();
        assert!(matches!(table.acquire("a", Duration::from_millis(1)).await, Err(Error::Busy)));
        assert_eq!(table.0.lock().names.len(), 1);
        drop(held);
        assert!(table.0.lock().names.is_empty());
    }
}
