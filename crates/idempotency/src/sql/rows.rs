//! A record as a row: reading it, and writing it if nobody has since.
//!
//! Each write has a random stamp, and reads the stamp back. The count of changed rows would not do,
//! because MySQL reports 1 both for a row that it inserted and for one that it left alone.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use staunch_store::{
    portable::{Dialect, Migration, Row, Session, Value},
    statement,
};

use super::RELEASED_FOR;
use crate::{
    Fingerprint,
    store::{Action, Change, Entry, Payload, RecordId, Reply, Step, StoreError, Token},
};

const FORMAT: i64 = 1;
const STAMPS: &str = "SELECT id, stamp FROM staunch_idempotency WHERE id IN ($1) {for_update}";

/// What differs between the databases that keep such rows.
pub trait RecordTable: Dialect {
    const MIGRATION: &str;
    const WRITE: &str;
    /// Makes the next statement see what has yet to be committed, where rows are locked one by one.
    const READ_UNCOMMITTED: Option<&str>;

    fn migration() -> Migration {
        Migration { table: "staunch_idempotency", sql: Self::MIGRATION }
    }
}

#[cfg(feature = "mysql")]
impl RecordTable for sqlx::MySql {
    const MIGRATION: &str = include_str!("records_mysql.sql");
    const WRITE: &str = include_str!("write_mysql.sql");
    const READ_UNCOMMITTED: Option<&str> = Some("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED");
}

#[cfg(feature = "sqlite")]
impl RecordTable for sqlx::Sqlite {
    const MIGRATION: &str = include_str!("records_sqlite.sql");
    const WRITE: &str = include_str!("write_sqlite.sql");
    const READ_UNCOMMITTED: Option<&str> = None;
}

/// What a read found. The default is no row.
#[derive(Clone, Default)]
pub(super) struct Found {
    /// `None` if it has expired or been released.
    pub entry: Option<Entry>,
    pub now: Duration,
    stamp: i64,
    /// Whether an open transaction has written the row, so that a write would wait.
    pub is_held: bool,
}

#[derive(Clone)]
pub(super) struct Write {
    id: RecordId,
    stamp: i64,
    pub bytes: usize,
    row: Value,
}

impl Found {
    pub(super) fn of(row: &Row) -> Result<Self, StoreError> {
        let (stamp, now) = (row.int(1)?, row.time(9)?);
        if row.time(8)? <= now || row.text(5)? == "released" {
            return Ok(Self { stamp, now, ..Self::default() });
        }
        let stored = Bytes::copy_from_slice(row.bytes(6)?);
        let (payload, detail) = match (row.int(2)?, row.text(5)?) {
            (FORMAT, "pending") => (None, stored),
            (FORMAT, "done") => (Some(Payload::Value(stored)), Bytes::new()),
            (FORMAT, "unstorable") => {
                (Some(Payload::Unstorable(row.text(6)?.into())), Bytes::new())
            }
            _ => return Err(StoreError::Unreadable),
        };
        let (owner, fingerprint) = (Token(row.array(3)?), Fingerprint::from_digest(row.array(4)?));
        let entry = Entry { owner, fingerprint, lease_ends: row.time(7)?, payload, detail };
        Ok(Self { entry: Some(entry), now, stamp, is_held: false })
    }

    /// The write that `step` needs, if any, and its reply once that has been made.
    pub(super) fn advance(&self, id: &RecordId, step: &Step) -> (Option<Write>, Reply) {
        let (change, reply) = Entry::advance(self.entry.as_ref(), step, self.now);
        let (state, payload, lease_ends, expires) = match &change {
            Change::Put { entry, expires } => {
                let (state, payload) = match &entry.payload {
                    None => ("pending", &entry.detail[..]),
                    Some(Payload::Value(value)) => ("done", &value[..]),
                    Some(Payload::Unstorable(why)) => ("unstorable", why.as_bytes()),
                };
                (state, payload, entry.lease_ends - self.now, *expires - self.now)
            }
            Change::Keep if self.entry.is_some() || !matches!(step.action, Action::Release) => {
                return (None, reply);
            }
            Change::Keep | Change::Remove => ("released", &[][..], Duration::ZERO, RELEASED_FOR),
        };
        let stamp = Value::new_stamp();
        let row = Value::List(vec![
            id.as_str().into(),
            FORMAT.into(),
            step.owner.into(),
            step.fingerprint.digest()[..].into(),
            state.into(),
            payload.into(),
            Value::after(lease_ends),
            Value::after(expires),
            stamp.into(),
            self.stamp.into(),
        ]);
        (Some(Write { id: id.clone(), stamp, bytes: payload.len(), row }), reply)
    }
}

/// Reads each record, and where its flag is set, whether it is held.
pub(super) async fn read<DB: RecordTable>(
    session: &mut dyn Session,
    ids: &[(RecordId, bool)],
) -> Result<Vec<Result<Found, StoreError>>, StoreError> {
    let all = Value::list(ids.iter().map(|(id, _)| id.as_str()));
    let mut statements = vec![statement!(include_str!("read.sql"), all)];
    let flagged = Vec::from_iter(ids.iter().filter(|(_, flag)| *flag).map(|(id, _)| id.as_str()));
    if let Some(uncommitted) = DB::READ_UNCOMMITTED.filter(|_| !flagged.is_empty()) {
        statements.extend([statement!(uncommitted), statement!(STAMPS, Value::list(flagged))]);
    }
    let rows = session.run(&statements).await?;
    let (stamps, records): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.width() == 2);
    let (stamps, records) = (by_id(stamps)?, by_id(records)?);
    let found = |id: &str| {
        let found = records.get(id).copied().map_or(Ok(Found::default()), Found::of)?;
        let latest = stamps.get(id).map_or(Ok(found.stamp), |row| row.int(1))?;
        Ok(Found { is_held: latest != found.stamp, ..found })
    };
    Ok(ids.iter().map(|(id, _)| found(id.as_str())).collect())
}

/// Says for each write whether it was made, and has not been replaced since.
pub(super) async fn write<DB: RecordTable>(
    session: &mut dyn Session,
    mut writes: Vec<Write>,
) -> Result<Vec<bool>, StoreError> {
    let wanted = Vec::from_iter(writes.iter().map(|it| (it.id.clone(), it.stamp)));
    // Every statement takes its rows in the same order, so no two can deadlock.
    writes.sort_by(|a, b| a.id.as_str().cmp(b.id.as_str()));
    let upsert = statement!(DB::WRITE, Value::list(writes.into_iter().map(|it| it.row)));
    let ids = Value::list(wanted.iter().map(|(id, _)| id.as_str()));
    let rows = session.run(&[upsert, statement!(STAMPS, ids)]).await?;
    let rows = by_id(&rows)?;
    let has = |id: &str, stamp| rows.get(id).is_some_and(|row| row.int(1).ok() == Some(stamp));
    Ok(wanted.iter().map(|(id, stamp)| has(id.as_str(), *stamp)).collect())
}

fn by_id<'a>(
    rows: impl IntoIterator<Item = &'a Row>,
) -> Result<HashMap<&'a str, &'a Row>, StoreError> {
    rows.into_iter().map(|row| Ok((row.text(0)?, row))).collect()
}
