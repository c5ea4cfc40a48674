//! How much of the store is in use, in all and by each scope.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

/// A scope takes no more once it holds this many times what is free. So one tenant can fill at
/// most nine tenths of what the others leave.
const MOST_HELD_PER_FREE: usize = 9;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Size {
    pub(super) entries: usize,
    pub(super) bytes: usize,
}

/// The hash of a record's name and scope, if it has a scope.
pub(super) type Scope = Option<u64>;

#[derive(Default)]
pub(super) struct Room {
    entries: AtomicUsize,
    bytes: AtomicUsize,
    /// A scope leaves with its last entry.
    by_scope: Mutex<HashMap<u64, Size>>,
}

impl Room {
    pub(super) fn entries(&self) -> usize {
        self.entries.load(Relaxed)
    }

    pub(super) fn is_full_for(&self, scope: Scope, most: Size) -> bool {
        let held = scope.and_then(|scope| self.by_scope.lock().get(&scope).copied());
        let Size { entries, bytes } = held.unwrap_or_default();
        let is_full = |held, used: &AtomicUsize, most: usize| {
            held >= most.saturating_sub(used.load(Relaxed)).saturating_mul(MOST_HELD_PER_FREE)
        };
        is_full(entries, &self.entries, most.entries) || is_full(bytes, &self.bytes, most.bytes)
    }

    /// Notes an entry's bytes `before` and `after` a change, where `None` is no entry.
    pub(super) fn change(&self, scope: Scope, before: Option<usize>, after: Option<usize>) {
        let entries = usize::from(after.is_some()).wrapping_sub(before.is_some().into());
        let bytes = after.unwrap_or(0).wrapping_sub(before.unwrap_or(0));
        if entries != 0 {
            self.entries.fetch_add(entries, Relaxed);
        }
        self.bytes.fetch_add(bytes, Relaxed);
        let Some(scope) = scope else { return };
        let mut by_scope = self.by_scope.lock();
        let held = by_scope.entry(scope).or_default();
        held.entries = held.entries.wrapping_add(entries);
        held.bytes = held.bytes.wrapping_add(bytes);
        if held.entries == 0 {
            by_scope.remove(&scope);
        }
    }
}
