//! Tasks that outlive their callers: detached work, and steps that the store has yet to take.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use staunch_store::{Backlog, background};
use tokio::runtime::Handle;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::{
    Idempotency,
    store::{Action, RecordId, Reply, Step, StoreError},
};

/// How long a step is tried again. After that its record stays in doubt, which repeats nothing.
const PATIENCE: Duration = Duration::from_secs(15 * 60);
/// While the steps that wait for the store take up this much, no new claim is made. No step is
/// dropped for want of room, so the calls already under way come on top.
const MOST_OWED_BYTES: usize = 256 << 20;
/// What each step and its task count for, beside a result.
const STEP_BYTES: usize = 2 << 10;
/// A claim that got no answer may still be on its way, and arrive after its release.
const LATE_CLAIM: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Background {
    tasks: TaskTracker,
    detached: Arc<AtomicUsize>,
    owed_bytes: Arc<AtomicUsize>,
    /// Apart, so that no result waits behind releases.
    results: Backlog,
    other_steps: Backlog,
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
    fn place(&self, used: &Arc<AtomicUsize>, amount: usize) -> (usize, Place) {
        let before = used.fetch_add(amount, SeqCst);
        (before, Place { used: used.clone(), amount, _task: self.tasks.token() })
    }

    pub(crate) fn place_for_work(&self, limit: usize) -> Option<Place> {
        let (others, place) = self.place(&self.detached, 1);
        (others < limit && !self.tasks.is_closed()).then_some(place)
    }

    /// Fails if too much is owed to the store to take on more.
    pub(crate) fn check_room(&self) -> Result<(), StoreError> {
        if self.owed_bytes.load(SeqCst) < MOST_OWED_BYTES {
            return Ok(());
        }
        Err(StoreError::not_sent("too many results and releases are waiting for the store"))
    }

    pub(crate) async fn shutdown(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// Sends a step until the store answers. If that cannot be done, the lease runs out by itself.
pub(crate) fn send(idempotency: &Idempotency, id: &RecordId, step: Step) {
    let Ok(runtime) = Handle::try_current() else {
        return idempotency.0.events.store_failed("give_up", "there is no runtime to send it from");
    };
    let result_bytes = match &step.action {
        Action::Complete(payload) => payload.as_bytes().len(),
        _ => step.detail.len(),
    };
    let owed = &idempotency.0.background;
    let (_, place) = owed.place(&owed.owed_bytes, STEP_BYTES + result_bytes);
    let (idempotency, id) = (idempotency.clone(), id.clone());
    background::spawn_on(&runtime, async move {
        let Background { results, other_steps, .. } = &*idempotency.0.background;
        let (backlog, patience) = match step.action {
            Action::Complete(_) => (results, PATIENCE),
            // The lease ends by itself, so this is worth sending later only for its detail.
            Action::Renew { .. } if step.detail.is_empty() => {
                (other_steps, idempotency.0.settings.lease)
            }
            _ => (other_steps, PATIENCE),
        };
        let send = || backlog.deliver(patience, || Box::pin(idempotency.apply(&id, &step)));
        let mut reply = send().await;
        if matches!((&step.action, &reply), (Action::Release, Some(Reply::Refused(None)))) {
            tokio::time::sleep(LATE_CLAIM).await;
            reply = send().await;
        }
        match reply {
            Some(Reply::Applied) => idempotency.0.waiters.wake(&id),
            Some(Reply::Refused(_)) => {}
            None => idempotency.0.events.store_failed("give_up", StoreError::TimedOut),
        }
        drop(place);
    });
}
