//! The limit on loaders that run at once.
//!
//! A loader may read its own cache. If it kept its seat while it waited for that read's load, enough
//! such loaders would fill every seat and wait for ever. So it gives the seat up meanwhile.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

tokio::task_local! {
    /// The seats of the loaders that this code runs inside, outermost first.
    static INSIDE: Vec<Arc<Seat>>;
}

pub(crate) struct Seats(Arc<Semaphore>);

struct Seat {
    of: Arc<Semaphore>,
    /// Empty while its loader waits for a read, each of which holds a clone of `away`.
    permit: Mutex<Option<OwnedSemaphorePermit>>,
    away: Arc<()>,
}

impl Seats {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count)))
    }

    /// Waits for a seat, and runs a loader in it.
    pub async fn run<F: Future>(&self, loader: F) -> F::Output {
        let permit = Mutex::new(self.0.clone().acquire_owned().await.ok());
        let mut inside = INSIDE.try_with(Vec::clone).unwrap_or_default();
        inside.push(Arc::new(Seat { of: self.0.clone(), permit, away: Arc::default() }));
        INSIDE.scope(inside, loader).await
    }

    /// Runs a read that missed. A loader of this cache that it is inside has no seat meanwhile.
    pub async fn step_out_for<F: Future>(&self, read: F) -> F::Output {
        let ours = |inside: &Vec<Arc<Seat>>| {
            inside.iter().rfind(|it| Arc::ptr_eq(&it.of, &self.0)).cloned()
        };
        let seat = INSIDE.try_with(ours).ok().flatten();
        let away = seat.as_ref().map(|seat| {
            seat.permit.lock().take();
            seat.away.clone()
        });
        let output = read.await;
        drop(away);
        if let Some(seat) = seat {
            let is_back = || Arc::strong_count(&seat.away) == 1;
            if is_back() {
                let permit = self.0.clone().acquire_owned().await.ok();
                *seat.permit.lock() = permit.filter(|_| is_back());
            }
        }
        output
    }
}
