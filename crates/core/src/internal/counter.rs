//! Keeping threads off each other's cache lines.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use thread_local::ThreadLocal;

/// A value alone on its cache line, and on the neighbouring line that is fetched with it.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Padded<T>(pub T);

/// A counter with a part for each thread. The parts only grow, and outlive their threads.
#[derive(Debug, Default)]
pub struct StripedCounter(ThreadLocal<Padded<AtomicU64>>);

impl StripedCounter {
    /// Adds one, and returns this thread's part.
    #[inline]
    pub fn increment(&self) -> u64 {
        // Only this thread writes it, which spares a locked instruction.
        let part = &self.0.get_or_default().0;
        let count = part.load(Relaxed) + 1;
        part.store(count, Relaxed);
        count
    }

    /// The sum of the parts.
    pub fn total(&self) -> u64 {
        self.0.iter().map(|part| part.0.load(Relaxed)).sum()
    }
}
