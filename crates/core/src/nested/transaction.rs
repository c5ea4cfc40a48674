//! What SQL transactions and caches must know of each other.
//!
//! A cache may share a value only if its load saw nothing but committed, current data. And it must
//! invalidate a key when a change commits, not when the statement runs. A transaction is in no
//! scope, so the open ones are listed here by the task that last used them.

use std::{
    cell::Cell,
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task, thread,
};

use parking_lot::Mutex;

use crate::Failure;

static OPEN: Mutex<Vec<(User, Arc<Mutex<State>>)>> = Mutex::new(Vec::new());
/// Past this many, a transaction that sits idle is taken to stay with its task.
const MOST_HOOKS_IF_MOVED: usize = 1024;
static NEXT_LOAD: AtomicU64 = AtomicU64::new(1);

tokio::task_local! {
    static LOAD: Arc<Load>;
    static SHARED_FAILURE: Cell<Option<Failure>>;
}

/// A task, or a thread that is in `block_on`.
#[derive(Clone, Copy, PartialEq)]
enum User {
    Task(tokio::task::Id),
    Thread(thread::ThreadId),
}

impl User {
    fn current() -> Self {
        tokio::task::try_id().map_or_else(|| Self::Thread(thread::current().id()), Self::Task)
    }

    fn transactions(self) -> Vec<Arc<Mutex<State>>> {
        OPEN.lock().iter().filter(|(user, _)| *user == self).map(|(_, it)| it.clone()).collect()
    }
}

/// What a transaction's statements see of others' commits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum View {
    /// All that came before the statement.
    Latest,
    /// At least all that came before the transaction.
    Snapshot,
    /// Perhaps less, as on a replica.
    Lagging,
}

/// How a transaction ended, if it did not simply roll back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// It committed.
    Committed,
    /// It may have committed, or may yet.
    Unknown,
}

/// Is dropped without being called if its transaction rolls back.
pub type EndHook = Box<dyn FnOnce(Ending) -> Pin<Box<dyn Future<Output = ()> + Send>> + Send>;

#[derive(Default)]
struct State {
    ending: Option<Ending>,
    may_have_written: bool,
    /// Whether its connection has been lent, so that statements run on it unseen.
    is_lent: bool,
    last_load: Weak<Load>,
    hooks: Vec<EndHook>,
    /// From other tasks, since its last statement. They count only if it has been sent to one.
    hooks_if_moved: Vec<EndHook>,
}

/// A transaction that has a connection. Dropping it says that it has ended.
pub struct OpenTransaction {
    state: Arc<Mutex<State>>,
    user: User,
    view: View,
    /// The number of the load that it began in, or 0.
    begun_in: u64,
}

impl OpenTransaction {
    /// Lists a transaction that has just begun.
    pub fn begin(view: View) -> Self {
        let (state, user) = (Arc::<Mutex<State>>::default(), User::current());
        OPEN.lock().push((user, state.clone()));
        Self { state, user, view, begun_in: LOAD.try_with(|load| load.number).unwrap_or(0) }
    }

    /// Says that its isolation level may have been raised.
    pub fn keep_snapshot(&mut self) {
        if self.view == View::Latest {
            self.view = View::Snapshot;
        }
    }

    /// Call it before each statement, and before the connection is lent.
    pub fn note_use(&mut self, may_write: bool, is_lent: bool) {
        let has_moved = self.follow_user();
        let load = LOAD.try_with(Arc::clone).ok();
        for load in std::iter::successors(load.as_deref(), |load| load.outer.as_deref()) {
            let mut seen = load.seen.lock();
            seen.stale |= self.view == View::Lagging
                || (self.view == View::Snapshot && self.begun_in < load.number);
            if !seen.transactions.last().is_some_and(|last| Arc::ptr_eq(last, &self.state)) {
                seen.transactions.push(self.state.clone());
            }
        }
        let mut state = self.state.lock();
        (state.may_have_written, state.is_lent) = (state.may_have_written || may_write, is_lent);
        state.last_load = load.as_ref().map(Arc::downgrade).unwrap_or_default();
        let mut hooks = std::mem::take(&mut state.hooks_if_moved);
        if has_moved {
            state.hooks.append(&mut hooks);
        }
        // A hook may do anything as it is dropped.
        drop(state);
    }

    /// Says that it goes back to a savepoint, so a load may have read what will never commit.
    pub fn note_rewind(&mut self) {
        let load = LOAD.try_with(Arc::clone).ok().filter(|_| self.may_have_written());
        for load in std::iter::successors(load.as_deref(), |load| load.outer.as_deref()) {
            load.seen.lock().stale = true;
        }
    }

    /// Whether a load that runs now relies on its statements seeing the latest commits.
    pub fn is_older_than_load(&self) -> bool {
        self.view == View::Latest && LOAD.try_with(|it| self.begun_in < it.number) == Ok(true)
    }

    /// Whether any statement may have written.
    pub fn may_have_written(&self) -> bool {
        self.state.lock().may_have_written
    }

    /// The server has said that none has.
    pub fn note_nothing_written(&mut self) {
        self.state.lock().may_have_written = false;
    }

    /// Runs what was waiting for its end.
    pub async fn end(&mut self, ending: Ending) {
        self.follow_user();
        let hooks = {
            let mut state = self.state.lock();
            state.ending = Some(ending);
            std::mem::take(&mut state.hooks)
        };
        let mut running: Vec<_> = hooks.into_iter().map(|hook| hook(ending)).collect();
        std::future::poll_fn(|cx| {
            running.retain_mut(|hook| hook.as_mut().poll(cx).is_pending());
            if running.is_empty() { task::Poll::Ready(()) } else { task::Poll::Pending }
        })
        .await;
    }

    /// Says whether it has changed hands.
    fn follow_user(&mut self) -> bool {
        let user = User::current();
        let has_moved = std::mem::replace(&mut self.user, user) != user;
        if has_moved {
            let mut open = OPEN.lock();
            open.iter_mut()
                .filter(|(_, it)| Arc::ptr_eq(it, &self.state))
                .for_each(|it| it.0 = user);
        }
        has_moved
    }
}

impl Drop for OpenTransaction {
    fn drop(&mut self) {
        OPEN.lock().retain(|(_, state)| !Arc::ptr_eq(state, &self.state));
        let mut state = self.state.lock();
        let hooks = (std::mem::take(&mut state.hooks), std::mem::take(&mut state.hooks_if_moved));
        drop(state);
        drop(hooks);
    }
}

/// Gives a hook to each open transaction of this task that may have written. Says whether one has
/// ended already, in a way that is not known.
pub fn when_writers_end(mut hook: impl FnMut() -> EndHook) -> bool {
    let (mut is_unknown, mut has_own) = (false, false);
    for state in User::current().transactions() {
        let mut state = state.lock();
        has_own |= state.may_have_written;
        match state.ending {
            None if state.may_have_written => state.hooks.push(hook()),
            ending => is_unknown |= ending == Some(Ending::Unknown),
        }
    }
    if !has_own {
        // One of them may be this task's now, which shows at its next statement or its commit.
        let all = Vec::from_iter(OPEN.lock().iter().map(|(_, state)| state.clone()));
        for state in all {
            let mut state = state.lock();
            let is_writing = state.ending.is_none() && state.may_have_written;
            if is_writing && state.hooks_if_moved.len() < MOST_HOOKS_IF_MOVED {
                state.hooks_if_moved.push(hook());
            }
        }
    }
    is_unknown
}

/// Whether this caller has a transaction open, whose connection or locks another's load may need.
pub fn holds_a_transaction() -> bool {
    // A transaction that a load is using belongs to another future of this task.
    let is_held = |state: &State| state.ending.is_none() && state.last_load.strong_count() == 0;
    User::current().transactions().iter().any(|it| is_held(&it.lock()))
}

/// One run of a cache's loader.
pub struct Load {
    number: u64,
    outer: Option<Arc<Load>>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    transactions: Vec<Arc<Mutex<State>>>,
    stale: bool,
    failure: Option<Failure>,
}

/// What the transactions in a load have said of it.
#[derive(Clone, Copy, Debug)]
pub struct LoadReport {
    /// Whether it could see nothing but committed, current data.
    pub is_shareable: bool,
    /// How its last statement failed, if it did.
    pub failure: Option<Failure>,
}

impl Load {
    /// Runs a loader.
    pub async fn watch<F: Future>(loader: F) -> (F::Output, LoadReport) {
        let (number, outer) = (NEXT_LOAD.fetch_add(1, Relaxed), LOAD.try_with(Arc::clone).ok());
        let load = Arc::new(Self { number, outer, seen: Mutex::default() });
        let output = LOAD.scope(load.clone(), loader).await;
        let seen = load.seen.lock();
        let is_open = |state: &State| state.ending != Some(Ending::Committed);
        let is_dirty = |state: &State| state.may_have_written && is_open(state);
        // A connection that was lent before the load may have been used in it.
        let is_lent = |state: &State| state.is_lent && is_open(state);
        let is_shareable = !seen.stale
            && !seen.transactions.iter().any(|it| is_dirty(&it.lock()))
            && !User::current().transactions().iter().any(|it| is_lent(&it.lock()));
        (output, LoadReport { is_shareable, failure: seen.failure })
    }

    /// Whether this code runs inside a loader.
    pub fn is_running() -> bool {
        LOAD.try_with(|_| ()).is_ok()
    }

    /// Tells the load around this code how a statement ended.
    pub fn note_statement(failure: Option<Failure>) {
        let _ = LOAD.try_with(|load| load.seen.lock().failure = failure);
    }

    /// Tells the work around this code that it has been given the error of another caller's load.
    pub fn note_shared_failure(failure: Failure) {
        let _ = SHARED_FAILURE.try_with(|slot| slot.set(Some(failure)));
    }

    /// Runs `work`, and gives the last such failure in it.
    pub async fn catch_shared_failure<F: Future>(work: F) -> (F::Output, Option<Failure>) {
        SHARED_FAILURE
            .scope(Cell::new(None), async { (work.await, SHARED_FAILURE.with(Cell::get)) })
            .await
    }
}
