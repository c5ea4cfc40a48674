//! Counting successes without a clock read or a shared write.
//!
//! The budget and the breaker both need to know roughly when each success happened. While calls
//! are few, each is timed and recorded under its owner's lock. Once they are many, one in 128 is,
//! and the others are only counted here; the next holder of the lock collects and dates them.
//!
//! 1. Each thread's counter only grows, and outlives the thread, so a success is collected exactly once, whatever it races with.
//! 2. No success is dated later than [`BEAT`] after the collection before it, so those from before
//!    a lull never pass for fresh ones.

#[cfg(not(staunch_loom))]
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{cell::Cell, sync::atomic::Ordering::Relaxed, time::Duration};

#[cfg(staunch_loom)]
use loom::sync::atomic::{AtomicBool, AtomicU64};
#[cfg(not(staunch_loom))]
use thread_local::ThreadLocal;
use tokio::time::Instant;

use crate::stripe::Padded;

/// The precision of the dates.
pub const BEAT: Duration = Duration::from_millis(100);
/// From this many in a beat, calls count as many.
const BUSY: f64 = if cfg!(staunch_loom) { 2.0 } else { 256.0 };

/// The side that callers share.
#[derive(Debug, Default)]
pub struct Tally {
    counts: ThreadLocal<Padded<AtomicU64>>,
    busy: AtomicBool,
}

impl Tally {
    /// Whether this call should be timed and recorded under the lock, and not [`add`](Self::add)ed.
    #[inline]
    pub fn wants_timing(&self) -> bool {
        // A model check replays its steps, so it cannot have chance in them.
        !self.busy.load(Relaxed) || (!cfg!(staunch_loom) && one_in_128())
    }

    /// Counts a success.
    #[inline]
    pub fn add(&self) {
        // Only this thread writes it, which spares a locked instruction.
        let count = &self.counts.get_or_default().0;
        count.store(count.load(Relaxed) + 1, Relaxed);
    }
}

/// Pseudo-random, because a plain counter could always pick the same one of two tallies that a
/// thread uses in turn.
#[inline]
fn one_in_128() -> bool {
    thread_local!(static STATE: Cell<u32> = const { Cell::new(0) });
    STATE.set(STATE.get().wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    STATE.get() >> 25 == 0
}

/// The side that the holder of the lock keeps.
#[derive(Debug, Default)]
pub struct Collector {
    collected: u64,
    last: Option<Instant>,
    /// When the current beat began, and the calls seen since.
    beat: Option<(Instant, u64)>,
}

impl Collector {
    /// The successes added since the last collection, and about when they happened.
    pub fn collect(&mut self, tally: &Tally, now: Instant) -> (u64, Instant) {
        let total = tally.counts.iter().map(|count| count.0.load(Relaxed)).sum();
        let count = total - std::mem::replace(&mut self.collected, total);
        let at = self.last.replace(now).map_or(now, |last| now.min(last + BEAT));

        let (since, calls) = self.beat.get_or_insert((now, 0));
        *calls += count + 1;
        let beats = (now - *since).div_duration_f64(BEAT);
        let busy = *calls as f64 >= BUSY * beats.max(1.0);
        if (busy || beats >= 1.0) && busy != tally.busy.load(Relaxed) {
            tally.busy.store(busy, Relaxed);
        }
        if beats >= 1.0 {
            self.beat = Some((now, 0));
        }
        (count, at)
    }
}

/// The lock that a tally's owner keeps its [`Collector`] behind. Model checks swap it for loom's.
#[derive(Debug)]
pub struct Mutex<T>(
    #[cfg(not(staunch_loom))] parking_lot::Mutex<T>,
    #[cfg(staunch_loom)] loom::sync::Mutex<T>,
);

impl<T> Mutex<T> {
    /// An unlocked lock.
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    /// Runs `step` under the lock.
    #[inline]
    pub fn with<R>(&self, step: impl FnOnce(&mut T) -> R) -> R {
        let guard = self.0.lock();
        #[cfg(staunch_loom)]
        let guard = guard.unwrap();
        let mut guard = guard;
        step(&mut guard)
    }
}

/// loom runs all its threads on one real thread, so it needs its own way to tell them apart.
#[cfg(staunch_loom)]
#[derive(Debug, Default)]
struct ThreadLocal<T>([T; loom::MAX_THREADS], std::sync::Mutex<Vec<loom::thread::ThreadId>>);

#[cfg(staunch_loom)]
impl<T> ThreadLocal<T> {
    fn get_or_default(&self) -> &T {
        let (thread, mut seen) = (loom::thread::current().id(), self.1.lock().unwrap());
        if !seen.contains(&thread) {
            seen.push(thread);
        }
        &self.0[seen.iter().position(|it| *it == thread).unwrap()]
    }

    fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}
