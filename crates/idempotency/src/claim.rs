//! What running work can know and say about its record.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::sync::SetOnce;

use crate::store::RecordId;

tokio::task_local! {
    static CURRENT: Claim;
}

/// The running work's view of its record. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Claim(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    id: RecordId,
    lost: SetOnce<()>,
    nothing_happened: AtomicBool,
}

impl Claim {
    pub(crate) fn new(id: RecordId) -> Self {
        Self(Arc::new(Shared {
            id,
            lost: SetOnce::new(),
            nothing_happened: AtomicBool::new(false),
        }))
    }

    /// The claim of the detached work that this task runs, as under
    /// [`IdempotencyLayer`](crate::IdempotencyLayer). It does not cross `tokio::spawn`.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    pub(crate) fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    /// An idempotency key for the service that the work calls. It has the shape of a UUID, and is
    /// the same for every run of this key, in every process and release.
    pub fn downstream_key(&self) -> String {
        self.0.id.downstream_key()
    }

    /// Says that the failure about to be returned left no effect, which frees the key. It does
    /// nothing if the work then waits for anything, succeeds, panics or is dropped.
    pub fn nothing_happened(&self) {
        self.0.nothing_happened.store(true, SeqCst);
    }

    /// Whether the lease has run out or passed to someone else, who may settle the record and run
    /// the work again. Work that has not had its effect yet should stop.
    pub fn is_lost(&self) -> bool {
        self.0.lost.initialized()
    }

    /// Waits until [`is_lost`](Self::is_lost).
    pub async fn lost(&self) {
        self.0.lost.wait().await;
    }

    /// Runs the work. If it goes on after saying that nothing happened, it may yet have an effect.
    pub(crate) async fn watching<F: Future>(&self, work: F) -> F::Output {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|cx| {
            let polled = work.as_mut().poll(cx);
            if polled.is_pending() && self.says_nothing_happened() {
                self.0.nothing_happened.store(false, SeqCst);
            }
            polled
        })
        .await
    }

    /// Marks the lease lost. Returns true the first time.
    pub(crate) fn lose(&self) -> bool {
        self.0.lost.set(()).is_ok()
    }

    pub(crate) fn says_nothing_happened(&self) -> bool {
        self.0.nothing_happened.load(SeqCst)
    }
}
