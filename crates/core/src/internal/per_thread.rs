//! Owned references whose count threads do not share.

use std::{
    cell::RefCell,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::RwLock;
use thread_local::ThreadLocal;

/// A value that futures take owned references to, and that can be replaced.
///
/// Each thread has a copy in an `Arc` of its own. With one `Arc`, every call on every thread would
/// write to the same count.
pub struct PerThreadArc<T: Send + Sync> {
    /// How often the value has been replaced. It changes only under the value's lock.
    version: AtomicU64,
    copies: ThreadLocal<RefCell<(u64, Arc<T>)>>,
    value: RwLock<T>,
}

impl<T: Clone + Send + Sync> PerThreadArc<T> {
    /// Holds `value`, whose clones must share any state that can change.
    pub fn new(value: T) -> Self {
        Self { version: AtomicU64::new(0), copies: ThreadLocal::new(), value: RwLock::new(value) }
    }

    /// This thread's copy of the current value.
    #[inline]
    pub fn get(&self) -> Arc<T> {
        if let Some(own) = self.copies.get()
            && let (version, copy) = &*own.borrow()
            && *version == self.version.load(Relaxed)
        {
            return copy.clone();
        }
        self.copy_afresh()
    }

    #[cold]
    fn copy_afresh(&self) -> Arc<T> {
        let value = self.value.read();
        let fresh = (self.version.load(Relaxed), Arc::new(value.clone()));
        drop(value);
        self.copies.get_or(|| RefCell::new(fresh.clone())).replace(fresh.clone());
        fresh.1
    }

    /// Changes the value. References that were taken earlier keep the old one.
    pub fn update(&self, change: impl FnOnce(&mut T)) {
        let mut value = self.value.write();
        change(&mut value);
        self.version.fetch_add(1, Relaxed);
    }
}

impl<T: fmt::Debug + Send + Sync> fmt::Debug for PerThreadArc<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.read().fmt(f)
    }
}
