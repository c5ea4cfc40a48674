//! The store in memory.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, SystemTime},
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

    /// When each due row of this status fell due, and its ID.
    fn due(&self, status: Status, now: Duration) -> impl Iterator<Item = (Duration, &String)> {
        let from = self.by_due.range((status, Duration::ZERO, String::new())..);
        from.take_while(move |key| key.0 == status && key.1 <= now).map(|(_, due, id)| (*due, id))
    }

    fn remove(&mut self, id: &str) {
        if let Some(row) = self.rows.remove(id) {
            self.by_due.remove(&(row.record.status, row.due, row.record.id));
        }
    }

    fn purge(&mut self, now: Duration, limit: u32) -> u64 {
        let expired = Status::FINISHED.into_iter().flat_map(|status| self.due(status, now));
        let ids = Vec::from_iter(expired.take(limit as usize).map(|(_, id)| id.clone()));
        ids.iter().for_each(|id| self.remove(id));
        ids.len() as u64
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn create(&self, saga: &str, record: &Record, lease: Lease) -> Result<bool, BoxError> {
        self.with(saga, |table, now| {
            if let Some(old) = table.rows.get(&record.id) {
                let has_expired = Status::FINISHED.contains(&old.record.status) && old.due <= now;
                if !has_expired || old.owner == lease.owner {
                    return Ok(false);
                }
                table.remove(&record.id);
            }
            // More go than come, so the table shrinks even with no worker.
            table.purge(now, 2);
            if table.rows.len() >= self.capacity {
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
                row.record.parked_at = (entry.status == Status::Parked).then(SystemTime::now);
                row.due = match entry.due_in {
                    _ if entry.status == Status::Parked => Duration::ZERO,
                    Some(time) => now.saturating_add(time),
                    None => row.due,
                };
            })
        };
        Ok(self.with(saga, |table, now| table.change(id, |row| write(row, now))).is_some())
    }

    async fn renew(&self, saga: &str, id: &str, lease: Lease) -> Result<bool, BoxError> {
        let renew = |row: &mut Row, now: Duration| {
            (row.owner == lease.owner).then(|| {
                if row.record.status == Status::Active && row.record.reason.is_none() {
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
    ) -> Result<Vec<Record>, BoxError> {
        Ok(self.with(saga, |table, now| {
            let (ids, status) = match which {
                Claim::Due { most, mark, others_after } => {
                    let wanted = table.due(Status::Active, now).filter(|(due, id)| {
                        now - *due >= others_after || table.rows[*id].record.progress.contains(mark)
                    });
                    (wanted.take(most as usize).map(|(_, id)| id.clone()).collect(), Status::Active)
                }
                Claim::IfDue(id) => (vec![id.to_owned()], Status::Active),
                Claim::Parked(id) => (vec![id.to_owned()], Status::Parked),
            };
            let claim = |row: &mut Row| {
                (row.record.status == status && row.due <= now).then(|| {
                    let record = &mut row.record;
                    (record.status, record.reason, record.parked_at) = (Status::Active, None, None);
                    (row.owner, row.entries) = (lease.owner, 0);
                    row.due = now.saturating_add(lease.length);
                    record.clone()
                })
            };
            ids.iter().filter_map(|id| table.change(id, claim)).collect()
        }))
    }

    async fn parked(&self, saga: &str, after: &str, limit: u32) -> Result<Vec<Record>, BoxError> {
        Ok(self.with(saga, |table, _| {
            let from = table.by_due.range((Status::Parked, Duration::ZERO, after.to_owned())..);
            from.take_while(|key| key.0 == Status::Parked)
                .filter(|key| key.2 != after)
                .take(limit as usize)
                .map(|(.., id)| table.rows[id].record.clone())
                .collect()
        }))
    }

    async fn purge(&self, saga: &str, limit: u32) -> Result<u64, BoxError> {
        Ok(self.with(saga, |table, now| table.purge(now, limit)))
    }
}
