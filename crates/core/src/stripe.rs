//! Keeping threads off each other's cache lines.

use std::{fmt, ops::Deref, sync::Arc};

use thread_local::ThreadLocal;

/// A value alone on its cache line, and on the neighbouring line that is fetched with it.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Padded<T>(pub T);

/// Hands out owned references to a shared handle, such as a policy, for a service's futures.
/// Cloning one `Arc` for every request would have all threads write to its count.
pub struct Lender<T: Send + Sync>(Arc<(T, ThreadLocal<Loan<T>>)>);

impl<T: Clone + Send + Sync> Lender<T> {
    /// Lends `handle`, whose clones must share their state.
    pub fn new(handle: T) -> Self {
        Self(Arc::new((handle, ThreadLocal::new())))
    }

    /// An owned reference to the handle, counted apart from other threads'.
    #[inline]
    pub fn lend(&self) -> Loan<T> {
        let (handle, loans) = &*self.0;
        Loan(loans.get_or(|| Loan(Arc::new(Padded(handle.clone())))).0.clone())
    }
}

impl<T: Send + Sync> Clone for Lender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync> Deref for Lender<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.0
    }
}

impl<T: fmt::Debug + Send + Sync> fmt::Debug for Lender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

/// An owned reference from a [`Lender`].
#[derive(Debug)]
pub struct Loan<T>(Arc<Padded<T>>);

impl<T> Deref for Loan<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.0
    }
}

impl<T> AsRef<T> for Loan<T> {
    #[inline]
    fn as_ref(&self) -> &T {
        self
    }
}

/// A few copies of a value, of which each thread uses one.
#[derive(Debug)]
pub struct Stripes<T>(Box<[T]>);

impl<T> Stripes<T> {
    /// Makes one copy for each core, up to 16.
    pub fn new(make: impl FnMut() -> T) -> Self {
        static COUNT: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            cores.next_power_of_two().clamp(4, 16)
        });
        Self(std::iter::repeat_with(make).take(*COUNT).collect())
    }

    /// This thread's copy.
    #[inline]
    pub fn local(&self) -> &T {
        &self.0[thread_number() & (self.0.len() - 1)]
    }

    /// Every copy.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

#[inline]
fn thread_number() -> usize {
    static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
    thread_local!(static NUMBER: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
    }
    NUMBER.get()
}
