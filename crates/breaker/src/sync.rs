//! The breaker's atomics and lock, which a model check swaps for loom's.

#[cfg(not(staunch_loom))]
pub(crate) use std::sync::atomic::AtomicU64;

#[cfg(staunch_loom)]
pub(crate) use loom::sync::atomic::AtomicU64;
#[cfg(not(staunch_loom))]
pub(crate) use parking_lot::Mutex;

#[cfg(staunch_loom)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(staunch_loom)]
impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}
