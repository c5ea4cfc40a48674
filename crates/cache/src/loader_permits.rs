//! The limit on loaders that run at once.
//!
//! A loader may read its own cache. If it kept its permit while it waited for that read's load, enough
//! such loaders would take every permit and wait for ever. So it gives the permit up meanwhile.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

tokio::task_local! {
    /// The permits of the loaders that this code runs inside, outermost first.
    static INSIDE: Vec<Arc<HeldPermit>>;
}

pub(crate) struct LoaderPermits(Arc<Semaphore>);

struct HeldPermit {
    of: Arc<Semaphore>,
    /// Empty while its loader waits for a read, each of which holds a clone of `away`.
    permit: Mutex<Option<OwnedSemaphorePermit>>,
    away: Arc<()>,
}

impl LoaderPermits {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count)))
    }

    /// Waits for a permit, and runs a loader with it, or without one if `patience` gives a limit and
    /// that passes.
    pub async fn run<F: Future>(
        &self,
        loader: F,
        patience: impl FnOnce() -> Option<Duration>,
    ) -> F::Output {
        let mut permit = self.0.clone().try_acquire_owned().ok();
        if permit.is_none() {
            let waited =
                timeout(patience().unwrap_or(Duration::MAX), self.0.clone().acquire_owned());
            permit = waited.await.ok().and_then(Result::ok);
        }
        let permit = Mutex::new(permit);
        let mut inside = INSIDE.try_with(Vec::clone).unwrap_or_default();
        inside.push(Arc::new(HeldPermit { of: self.0.clone(), permit, away: Arc::default() }));
        INSIDE.scope(inside, loader).await
    }

    /// Runs a read that missed. A loader of this cache that it is inside has no permit meanwhile.
    pub async fn released_during<F: Future>(&self, read: F) -> F::Output {
        let ours = |inside: &Vec<Arc<HeldPermit>>| {
            inside.iter().rfind(|it| Arc::ptr_eq(&it.of, &self.0)).cloned()
        };
        let held = INSIDE.try_with(ours).ok().flatten();
        let away = held.as_ref().map(|held| {
            held.permit.lock().take();
            held.away.clone()
        });
        let output = read.await;
        drop(away);
        if let Some(held) = held {
            let is_back = || Arc::strong_count(&held.away) == 1;
            if is_back() {
                let permit = self.0.clone().acquire_owned().await.ok();
                *held.permit.lock() = permit.filter(|_| is_back());
            }
        }
        output
    }
}
