//! A list that keeps nothing alive.

use std::sync::{Arc, Weak};

/// Weak references, in memory that stays within a few times the living ones.
#[derive(Debug)]
pub struct WeakList<T: ?Sized>(Vec<Weak<T>>);

impl<T: ?Sized> WeakList<T> {
    /// Adds one.
    pub fn push(&mut self, item: Weak<T>) {
        // Sweeping only when the list is full costs each push a constant share.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|item| item.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push(item);
    }

    /// Those that are still alive.
    pub fn iter(&self) -> impl Iterator<Item = Arc<T>> {
        self.0.iter().filter_map(Weak::upgrade)
    }
}

impl<T: ?Sized> Default for WeakList<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}
