//! Tasks that outlive their callers: detached work, and steps that the store has yet to take.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use staunch_core::events::What;
use staunch_core::wait::persist;
use tokio::runtime::Handle;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::Idempotency;
use crate::store::{Action, RecordId, Reply, Step};

/// How long a step is tried again. After that its record stays in doubt, which repeats nothing.
const PATIENCE: Duration = Duration::from_secs(15 * 60);
/// The most bytes of results, and apart from them of other steps, that wait for the store.
const MAX_WAITING_BYTES: usize = 256 << 20;
/// What each step counts for beside its result. It makes the cap 8,192 small steps, which also
/// bounds the load on a store that is down.
const STEP_BYTES: usize = 32 << 10;
/// A claim that got no answer may still be on its way, and arrive after its release.
const LATE_CLAIM: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Background {
    tasks: TaskTracker,
    detached: Arc<AtomicUsize>,
    results: Arc<AtomicUsize>,
    other_steps: Arc<AtomicUsize>,
}

/// A share of a limit. Shutdown waits until it is dropped.
pub(crate) struct Place {
    used: Arc<AtomicUsize>,
    amount: usize,
    _task: TaskTrackerToken,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.used.fetch_sub(self.amount, SeqCst);
    }
}

impl Background {
    fn place(&self, used: &Arc<AtomicUsize>, amount: usize, limit: usize) -> Option<Place> {
        used.fetch_update(SeqCst, SeqCst, |used| (used < limit).then_some(used + amount)).ok()?;
        Some(Place { used: used.clone(), amount, _task: self.tasks.token() })
    }

    pub(crate) fn place_for_work(&self, limit: usize) -> Option<Place> {
        self.place(&self.detached, 1, limit).filter(|_| !self.tasks.is_closed())
    }

    pub(crate) async fn shutdown(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// Sends a step until the store answers. If that cannot be done, the lease runs out by itself.
pub(crate) fn send(idempotency: &Idempotency, id: &RecordId, step: Step) {
    let (background, settings) = (&idempotency.0.background, &idempotency.0.settings);
    let (used, bytes, patience) = match &step.action {
        Action::Complete(payload) => (&background.results, payload.as_bytes().len(), PATIENCE),
        Action::Renew { .. } => (&background.other_steps, 0, settings.lease),
        _ => (&background.other_steps, 0, PATIENCE),
    };
    let place = background.place(used, STEP_BYTES + bytes, MAX_WAITING_BYTES);
    let (Some(place), Ok(runtime)) = (place, Handle::try_current()) else {
        return idempotency.emit(What::StoreFailed { operation: "give_up" });
    };
    let (idempotency, id) = (idempotency.clone(), id.clone());
    runtime.spawn(async move {
        let send = || persist(patience, || idempotency.apply(&id, &step));
        let mut reply = send().await;
        if matches!((&step.action, &reply), (Action::Release, Ok(Reply::Refused(None)))) {
            tokio::time::sleep(LATE_CLAIM).await;
            reply = send().await;
        }
        match reply {
            Ok(Reply::Applied) => idempotency.0.waiters.wake(&id),
            Ok(Reply::Refused(_)) => {}
            Err(_) => idempotency.emit(What::StoreFailed { operation: "give_up" }),
        }
        drop(place);
    });
}
