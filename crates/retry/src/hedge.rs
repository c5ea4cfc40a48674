//! When to send a second attempt beside a slow one.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use staunch_core::SettingError;
use tokio::time::Instant;

/// Sends a second attempt when the first is slow, takes whichever succeeds first, and drops the
/// other. Only idempotent calls are hedged, once each, and the retry budget pays.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
/// use staunch::{Hedge, Policy};
///
/// let search = Policy::builder("search").standard().hedge(Hedge::at_p95()).build()?;
/// search.idempotent().call(|| async { std::io::Result::Ok(["tea"]) }).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hedge {
    pub(crate) after: Option<Duration>,
}

impl Hedge {
    /// Hedges an attempt that has run this long.
    pub fn after(delay: Duration) -> Self {
        Self { after: Some(delay) }
    }

    /// Hedges an attempt that has run longer than 95% of the last 1,024 did. It hedges nothing
    /// until 64 have succeeded.
    pub fn at_p95() -> Self {
        Self { after: None }
    }

    pub(crate) fn check(&self) -> Result<(), SettingError> {
        self.after.map_or(Ok(()), |after| SettingError::if_instant("after", after))
    }
}

impl fmt::Display for Hedge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.after {
            Some(delay) => write!(f, "after {delay:?}"),
            None => f.write_str("after the observed p95"),
        }
    }
}

/// A running [`Hedge`]: it says how long a first attempt has.
#[derive(Debug)]
pub(crate) struct HedgeTimer {
    settings: Hedge,
    /// In nanoseconds, and 0 until it is known.
    p95: AtomicU64,
    latencies: Latencies,
}

impl HedgeTimer {
    pub(crate) fn new(settings: Hedge) -> Self {
        Self { settings, p95: AtomicU64::new(0), latencies: Latencies::default() }
    }

    pub(crate) fn is_for(&self, settings: Hedge) -> bool {
        self.settings == settings
    }

    #[inline]
    pub(crate) fn delay(&self) -> Option<Duration> {
        let p95 = || Some(self.p95.load(Relaxed)).filter(|nanos| *nanos > 0);
        self.settings.after.or_else(|| p95().map(Duration::from_nanos))
    }

    /// A call that began at `started` has succeeded with no failure on the way.
    pub(crate) fn learn(&self, started: Instant) {
        if self.settings.after.is_none()
            && let Some(p95) = self.latencies.add(started.elapsed())
        {
            self.p95.store((p95.as_nanos() as u64).max(1), Relaxed);
        }
    }
}

/// The latencies of recent calls.
#[derive(Debug, Default)]
struct Latencies(Mutex<Recent>);

#[derive(Debug, Default)]
struct Recent {
    nanos: Vec<u64>,
    seen: usize,
}

impl Latencies {
    const KEPT: usize = 1024;
    const FEWEST: usize = 64;

    /// Adds one, and now and then gives the new p95.
    fn add(&self, latency: Duration) -> Option<Duration> {
        // Under contention, a sample is as good as all of them.
        let mut recent = self.0.try_lock()?;
        let (slot, nanos) = (recent.seen % Self::KEPT, latency.as_nanos() as u64);
        match recent.nanos.get_mut(slot) {
            Some(oldest) => *oldest = nanos,
            None => recent.nanos.push(nanos),
        }
        recent.seen = recent.seen.wrapping_add(1);
        let every = if recent.seen < Self::KEPT { Self::FEWEST } else { Self::KEPT / 4 };
        recent.seen.is_multiple_of(every).then(|| {
            let mut nanos = recent.nanos.clone();
            let rank = nanos.len() * 95 / 100;
            Duration::from_nanos(*nanos.select_nth_unstable(rank).1)
        })
    }
}
