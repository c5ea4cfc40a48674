//! The store for one process.

mod room;
mod table;

use std::{collections::BTreeMap, fmt, sync::Arc};

use room::Size;
use table::{Stored, Table};

use crate::{
    machine::{MachineStore, Move, Position, Shift},
    store::{
        Action, Change, Entry, Page, Record, RecordId, Reply, State, Step, Store, StoreError,
        async_trait,
    },
};

/// Keeps records, and the states of state machines, in this process. Clones share them, and a
/// restart forgets them.
///
/// Expired records are freed as the store is used. When it is full it refuses new keys with
/// [`StoreError::Full`]: it never drops a live record. One [scope](crate::Key::scope) can take at
/// most nine tenths of the room that the others leave. Its clock is tokio's.
#[derive(Clone)]
pub struct MemoryStore {
    table: Arc<Table<Value>>,
    limits: Size,
}

enum Value {
    Record(Entry),
    Position(Position),
}

impl Stored for Value {
    fn weight(&self) -> usize {
        match self {
            Self::Record(entry) => {
                entry.payload.as_ref().map_or(entry.detail.len(), |done| done.as_bytes().len())
            }
            Self::Position(position) => position.weight(),
        }
    }

    fn is_pending(&self) -> bool {
        self.record().is_some_and(|entry| entry.payload.is_none())
    }
}

impl Value {
    fn record(&self) -> Option<&Entry> {
        if let Self::Record(entry) = self { Some(entry) } else { None }
    }

    fn position(&self) -> Option<&Position> {
        if let Self::Position(position) = self { Some(position) } else { None }
    }
}

fn wrap<T, R>((change, reply): (Change<T>, R), value: fn(T) -> Value) -> (Change<Value>, R) {
    let change = match change {
        Change::Keep => Change::Keep,
        Change::Put { entry, expires } => Change::Put { entry: value(entry), expires },
        Change::Remove => Change::Remove,
    };
    (change, reply)
}

impl MemoryStore {
    /// An empty store with room for 1 GiB, which is over two million small records.
    pub fn new() -> Self {
        Self { table: Arc::new(Table::new()), limits: Size { entries: usize::MAX, bytes: 1 << 30 } }
    }

    /// Refuses new keys while it holds this many records.
    #[must_use]
    pub fn max_records(mut self, records: usize) -> Self {
        self.limits.entries = records;
        self
    }

    /// Refuses new keys while its records take about this many bytes. Work that has begun can
    /// always store its result.
    #[must_use]
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.limits.bytes = bytes;
        self
    }

    /// Frees every expired record, and counts the rest.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether it holds no live record.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("limits", &self.limits).finish_non_exhaustive()
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        let limits = matches!(step.action, Action::Claim { .. }).then_some(self.limits);
        self.table.update(id.as_str(), id.name_and_scope(), limits, |value, now| {
            wrap(Entry::advance(value.and_then(Value::record), step, now), Value::Record)
        })
    }

    async fn in_doubt(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<(RecordId, Record)>, StoreError> {
        let mut first = BTreeMap::new();
        self.table.for_each_pending(|id, value, now| {
            let Some(entry) = value.record() else { return };
            let record = entry.at(now);
            if record.state != State::Running && id.starts_with(prefix) && Some(id) > cursor {
                first.insert(RecordId::from(id), record);
                if first.len() > limit {
                    first.pop_last();
                }
            }
        });
        Ok(Page::in_order(first.into_iter().collect(), limit))
    }
}

/// Positions share the table with records, under a name that no user has.
fn position_key(key: &str) -> String {
    format!(":state:{key}")
}

#[async_trait]
impl MachineStore for MemoryStore {
    async fn shift(&self, key: &str, shift: &Shift<'_>) -> Result<Move, StoreError> {
        self.table.update(&position_key(key), None, Some(self.limits), |value, now| {
            wrap(Position::advance(value.and_then(Value::position), shift, now), Value::Position)
        })
    }

    async fn state(&self, key: &str) -> Result<Option<String>, StoreError> {
        self.table.update(&position_key(key), None, None, |value, _| {
            (Change::Keep, value.and_then(Value::position).map(|position| position.state.clone()))
        })
    }
}
