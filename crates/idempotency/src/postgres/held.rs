//! Rows that someone's open transaction holds.
//!
//! Their duplicates ask again and again. They must not take a batch with them each time, nor fill
//! the pool with statements that wait for locks.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use crate::store::RecordId;

/// How many connections may wait for such rows.
const AT_ONCE: usize = 2;
/// Longer than a duplicate takes to ask again.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const MOST_REMEMBERED: usize = 100_000;

#[derive(Debug)]
pub(super) struct HeldRows {
    /// When each was last found to be held.
    seen: Mutex<HashMap<RecordId, Instant>>,
    turns: Semaphore,
}

impl Default for HeldRows {
    fn default() -> Self {
        Self { seen: Mutex::default(), turns: Semaphore::new(AT_ONCE) }
    }
}

impl HeldRows {
    pub(super) fn contains(&self, id: &RecordId) -> bool {
        self.seen.lock().get(id).is_some_and(|at| at.elapsed() < REMEMBERED_FOR)
    }

    pub(super) fn insert(&self, id: &RecordId) {
        let mut seen = self.seen.lock();
        if seen.len() >= MOST_REMEMBERED {
            seen.clear();
        }
        seen.insert(id.clone(), Instant::now());
    }

    pub(super) fn remove(&self, id: &RecordId) {
        self.seen.lock().remove(id);
    }

    pub(super) async fn turn(&self) -> impl Sized {
        self.turns.acquire().await
    }
}
