//! Work that outlives its caller, and the one call that waits for all of it.

use std::sync::LazyLock;

use parking_lot::Mutex;
use tokio::{runtime::Handle, task::JoinHandle};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::Instrument;

static TASKS: LazyLock<TaskTracker> = LazyLock::new(|| {
    let tasks = TaskTracker::new();
    // A closed tracker still takes tasks, and its `wait` ends whenever it has none.
    tasks.close();
    tasks
});

/// How many calls of [`shutdown`] have begun, and how many of those have ended.
static SHUTDOWNS: Mutex<(u64, u64)> = Mutex::new((0, 0));

/// Runs `work` on the current runtime and in the current tracing span. [`shutdown`] waits for it.
pub fn spawn<F: Future<Output: Send> + Send + 'static>(work: F) -> JoinHandle<F::Output> {
    spawn_on(&Handle::current(), work)
}

/// As [`spawn`], for a `Drop` that may run outside a runtime.
pub fn spawn_on<F>(runtime: &Handle, work: F) -> JoinHandle<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    TASKS.spawn_on(work.in_current_span(), runtime)
}

/// [`shutdown`] waits until this is dropped.
pub fn unfinished_work() -> impl Send + Sync + 'static {
    TASKS.token()
}

/// Waits for all that staunch is doing in the background in this process: detached work, results
/// still to be recorded, releases, settled costs, invalidations, commits and their hooks, sagas and
/// deliveries. The workers of sagas and outboxes stop, so that they take no work which the exit would cut off.
///
/// Call it once your server has stopped taking requests, before `main` returns. With a store down
/// it can take many minutes, so put a timeout around it.
pub async fn shutdown() {
    struct Waiting;

    impl Drop for Waiting {
        fn drop(&mut self) {
            SHUTDOWNS.lock().1 += 1;
        }
    }

    SHUTDOWNS.lock().0 += 1;
    let _waiting = Waiting;
    TASKS.wait().await;
}

/// Gives a function that tells whether a [`shutdown`] is under way now, or has begun since.
pub fn watch_for_shutdown() -> impl Fn() -> bool + Send + Sync {
    let ended = SHUTDOWNS.lock().1;
    move || SHUTDOWNS.lock().0 > ended
}

/// A task that runs for as long as this value lives, such as a purge. [`shutdown`] does not wait
/// for it.
#[derive(Debug, Default)]
pub struct Daemon(Mutex<Option<AbortOnDropHandle<()>>>);

impl Daemon {
    /// Starts the task unless it is running. Call it at each use of the task's owner, which may
    /// outlive the runtime that started the task.
    pub fn keep_running<F: Future<Output = ()> + Send + 'static>(&self, task: impl FnOnce() -> F) {
        let mut running = self.0.lock();
        if running.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            *running = Some(AbortOnDropHandle::new(tokio::spawn(task())));
        }
    }
}
