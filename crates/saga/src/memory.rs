//! The store in memory.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use staunch_core::BoxError;
use tokio::time::Instant;

use crate::store::{Claim, Entry, Lease, Owner, Record, Status, Store, async_trait};

/// Logs sagas in this process, so they do not survive it. Clones share the log.
#[derive(Clone, Debug)]
pub struct MemoryStore {
    tables: Arc<Mutex<HashMap<String, Table>>>,
    capacity: usize,
    epoch: Instant,
}

/// The sagas of one definition.
#[derive(Debug, Default)]
struct Table {
    rows: HashMap<String, Row>,
    by_due: BTreeSet<(Status, Duration, String)>,
}

#[derive(Debug)]
struct Row {
    record: Record,
    owner: Owner,
    entries: u32,
    /// When the lease or the window ends, from the store's epoch. Zero while parked.
    due: Duration,
}

impl MemoryStore {
    /// A store for up to a million sagas of each definition.
    pub fn new() -> Self {
        Self::with_capacity(1_000_000)
    }

    /// A store that refuses to start a saga while it holds this many of its definition.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { tables: Arc::default(), capacity, epoch: Instant::now() }
    }

    fn with<T>(&self, saga: &str, work: impl FnOnce(&mut Table, Duration) -> T) -> T {
        work(self.tables.lock().entry(saga.into()).or_default(), self.epoch.elapsed())
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl Table {
    /// Applies `change` to the row, if there is one, and keeps the index in step.
    fn change<T>(&mut self, id: &str, change: impl FnOnce(&mut Row) -> Option<T>) -> Option<T> {
        let row = self.rows.get_mut(id)?;
        let (status, due) = (row.record.status, row.due);
        let result = change(row);
        if (status, due) != (row.record.status, row.due) {
            self.by_due.remove(&(status, due, id.into()));
            self.by_due.insert((row.record.status, row.due, id.into()));
        }
        result
    }

    fn first_due(&self, status: Status, now: Duration) -> Option<(Status, Duration, String)> {
        let first = self.by_due.range((status, Duration::ZERO, String::new())..).next();
        first.filter(|first| first.0 == status && first.1 <= now).cloned()
    }

    fn purge(&mut self, now: Duration, limit: u32) -> u64 {
        let mut purged = 0;
        while purged < limit.into()
            && let Some(key) =
                self.first_due(Status::Done, now).or_else(|| self.first_due(Status::Undone, now))
        {
            self.rows.remove(&key.2);
            self.by_due.remove(&key);
            purged += 1;
        }
        purged
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn create(&self, saga: &str, record: &Record, lease: Lease) -> Result<bool, BoxError> {
        self.with(saga, |table, now| {
            // More go than come, so the table shrinks even with no worker.
            table.purge(now, 2);
            if table.rows.contains_key(&record.id) {
                return Ok(false);
            } else if table.rows.len() >= self.capacity {
                return Err(
                    "the memory store is full; raise its capacity or shorten the window".into()
                );
            }
            let due = now.saturating_add(lease.length);
            let row = Row { record: record.clone(), owner: lease.owner, entries: 0, due };
            table.by_due.insert((record.status, due, record.id.clone()));
            table.rows.insert(record.id.clone(), row);
            Ok(true)
        })
    }

    async fn read(&self, saga: &str, id: &str) -> Result<Option<Record>, BoxError> {
        Ok(self.with(saga, |table, _| table.rows.get(id).map(|row| row.record.clone())))
    }

    async fn write(
        &self,
        saga: &str,
        id: &str,
        owner: Owner,
        entry: Entry<'_>,
    ) -> Result<bool, BoxError> {
        let write = |row: &mut Row, now: Duration| {
            (row.owner == owner && row.entries <= entry.number).then(|| {
                (row.entries, row.record.status) = (entry.number, entry.status);
                row.record.progress = entry.progress.into();
                row.record.reason = entry.reason.map(Into::into);
                row.due = match entry.status {
                    Status::Active => row.due,
                    Status::Parked => Duration::ZERO,
                    Status::Done | Status::Undone => now.saturating_add(entry.window),
                };
            })
        };
        Ok(self.with(saga, |table, now| table.change(id, |row| write(row, now))).is_some())
    }

    async fn renew(&self, saga: &str, id: &str, lease: Lease) -> Result<bool, BoxError> {
        let renew = |row: &mut Row, now: Duration| {
            (row.owner == lease.owner).then(|| {
                if row.record.status == Status::Active {
                    row.due = now.saturating_add(lease.length);
                }
            })
        };
        Ok(self.with(saga, |table, now| table.change(id, |row| renew(row, now))).is_some())
    }

    async fn claim(
        &self,
        saga: &str,
        which: Claim<'_>,
        lease: Lease,
    ) -> Result<Option<Record>, BoxError> {
        Ok(self.with(saga, |table, now| {
            let (id, status) = match which {
                Claim::AnyAbandoned => (table.first_due(Status::Active, now)?.2, Status::Active),
                Claim::Abandoned(id) => (id.into(), Status::Active),
                Claim::Parked(id) => (id.into(), Status::Parked),
            };
            table.change(&id, |row| {
                (row.record.status == status && row.due <= now).then(|| {
                    (row.record.status, row.record.reason) = (Status::Active, None);
                    (row.owner, row.entries) = (lease.owner, 0);
                    row.due = now.saturating_add(lease.length);
                    row.record.clone()
                })
            })
        }))
    }

    async fn parked(
        &self,
        saga: &str,
        after: &str,
        limit: u32,
    ) -> Result<Vec<(String, Option<String>)>, BoxError> {
        Ok(self.with(saga, |table, _| {
            let from = table.by_due.range((Status::Parked, Duration::ZERO, after.to_owned())..);
            from.take_while(|key| key.0 == Status::Parked)
                .filter(|key| key.2 != after)
                .take(limit as usize)
                .filter_map(|(.., id)| {
                    Some((id.clone(), table.rows.get(id)?.record.reason.clone()))
                })
                .collect()
        }))
    }

    async fn purge(&self, saga: &str, limit: u32) -> Result<u64, BoxError> {
        Ok(self.with(saga, |table, now| table.purge(now, limit)))
    }
}
