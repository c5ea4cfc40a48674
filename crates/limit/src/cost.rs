//! Calls that cost more than 1.

use std::{
    cmp::Ordering,
    fmt,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A limiter or a policy for one call that costs more than 1. It dereferences to that.
///
/// Each attempt takes the cost from the rate limit. One that had no effect gets back all but 1,
/// and one that was never sent gets back everything.
///
/// ```
/// use staunch::RateLimit;
/// # use std::{io, time::Duration};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), staunch::BoxError> {
/// let tokens = RateLimit::new(90_000, Duration::from_secs(60)).strict().build("llm")?;
///
/// let question = tokens.costing(4_000);
/// let used = question.call(|| async { io::Result::Ok(1_250) }).await?;
/// question.settle(used);
/// # Ok(()) }
/// ```
pub struct Costing<L> {
    pub(crate) limited: L,
    pub(crate) cost: Arc<Cost>,
}

impl<L> Costing<L> {
    /// Replaces the cost of the last attempt with its true one. Without this the estimate stands.
    pub fn settle(self, true_cost: u32) {
        let charge = self.cost.last.lock().take();
        charge.inspect(|charge| charge.settle(true_cost));
    }

    /// The same cost, on something that is built from this.
    pub fn map<M>(self, build: impl FnOnce(L) -> M) -> Costing<M> {
        Costing { limited: build(self.limited), cost: self.cost }
    }
}

impl<L> Deref for Costing<L> {
    type Target = L;

    fn deref(&self) -> &L {
        &self.limited
    }
}

impl<L: fmt::Debug> fmt::Debug for Costing<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Costing").field(&self.limited).field(&self.cost.estimate).finish()
    }
}

pub(crate) struct Cost {
    pub estimate: u32,
    /// The charge of the latest attempt that has not been refunded.
    last: Mutex<Option<Arc<Charge>>>,
}

impl Cost {
    pub(crate) fn new(estimate: u32) -> Arc<Self> {
        Arc::new(Self { estimate: estimate.max(1), last: Mutex::default() })
    }

    /// Notes the charge of a new attempt.
    pub(crate) fn note(&self, charge: &Arc<Charge>) {
        *self.last.lock() = Some(charge.clone());
    }

    /// The attempt has been refunded, so it is not the one to settle.
    pub(crate) fn forget(&self, charge: &Arc<Charge>) {
        self.last.lock().take_if(|last| Arc::ptr_eq(last, charge));
    }
}

/// What one attempt took from a rate limit.
pub(crate) struct Charge {
    meter: Arc<dyn Meter>,
    receipt: Receipt,
    cost: AtomicU32,
}

impl Charge {
    pub(crate) fn new(meter: Arc<dyn Meter>, receipt: Receipt, cost: u32) -> Arc<Self> {
        Arc::new(Self { meter, receipt, cost: cost.into() })
    }

    /// Whether it is counted in a window, and so good only for a call that starts now.
    pub(crate) fn is_timed(&self) -> bool {
        self.receipt.own_entry.is_some()
    }

    pub(crate) fn settle(&self, cost: u32) {
        let before = self.cost.swap(cost, Relaxed);
        match cost.cmp(&before) {
            Ordering::Less => self.meter.clone().refund((before - cost).into(), self.receipt),
            Ordering::Greater => self.meter.clone().add((cost - before).into()),
            Ordering::Equal => {}
        }
    }
}

/// Where a cost was counted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Receipt {
    /// Its entry in this process's window.
    pub own_entry: Option<Instant>,
    /// Its entry in Redis.
    #[cfg(feature = "redis")]
    pub shared_entry: Option<u64>,
}

impl Receipt {
    pub(crate) fn own(entry: Instant) -> Self {
        Self {
            own_entry: Some(entry),
            #[cfg(feature = "redis")]
            shared_entry: None,
        }
    }
}

/// A rate limit's count, to correct after a call.
pub(crate) trait Meter: Send + Sync {
    /// Counts `cost` from now, even if that is over the limit.
    fn add(self: Arc<Self>, cost: u64);

    fn refund(self: Arc<Self>, cost: u64, receipt: Receipt);
}
