//! Work that outlives its caller, and the one call that waits for all of it.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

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

/// How many calls of [`shutdown`] are waiting, and when the last one ended.
static SHUTDOWNS: Mutex<(usize, Option<Instant>)> = Mutex::new((0, None));
/// The time that `main` has to return once [`shutdown`] has.
const TIME_TO_EXIT: Duration = Duration::from_secs(1);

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

/// Waits for all that staunch is doing in the background in this process: detached work, results
/// still to be recorded, releases, invalidations, commits and their hooks, sagas and deliveries.
/// Workers take no new sagas or messages meanwhile, nor for a second afterwards.
///
/// Call it once your server has stopped taking requests, before `main` returns. With a store down
/// it can take many minutes, so put a timeout around it.
pub async fn shutdown() {
    struct Waiting;

    impl Drop for Waiting {
        fn drop(&mut self) {
            let mut shutdowns = SHUTDOWNS.lock();
            *shutdowns = (shutdowns.0 - 1, Some(Instant::now()));
        }
    }

    SHUTDOWNS.lock().0 += 1;
    let _waiting = Waiting;
    TASKS.wait().await;
}

/// Whether the process is about to end, so that work which it takes now would be cut off.
pub fn is_shutting_down() -> bool {
    let (waiting, ended) = *SHUTDOWNS.lock();
    waiting > 0 || ended.is_some_and(|ended| ended.elapsed() < TIME_TO_EXIT)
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
