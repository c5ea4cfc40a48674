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
