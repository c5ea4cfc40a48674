//! Claims and results that share a statement.
//!
//! A shared statement settles only the usual cases. Any other step is then sent alone.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sqlx::{Row, postgres::PgRow};
use staunch_store::postgres::{Batcher, Query, Table};

use super::step::record;
use crate::store::{Action, Payload, RecordId, Reply, Step, StoreError};

/// What a held row can cost its neighbours. Another batch holds its rows only until it commits.
const LOCK_TIMEOUT: &str = "20ms";
/// A larger result gains nothing from company, and would hold its neighbours up.
const LARGEST_RESULT: usize = 16 << 10;

pub(super) type SharedStep = (RecordId, Step);

#[derive(Debug)]
pub(super) struct Batchers {
    claims: Arc<Batcher<SharedStep>>,
    results: Arc<Batcher<SharedStep>>,
    /// The hashes of some IDs whose rows were lately held by a transaction. Their duplicates ask
    /// again and again, and must not take a batch with them each time.
    held: Box<[AtomicU64]>,
    hasher: RandomState,
}

impl Batchers {
    pub(super) fn new(table: &Table) -> Self {
        Self {
            claims: Batcher::new(table.clone(), claim_all),
            results: Batcher::new(table.clone(), complete_all),
            held: (0..1024).map(|_| AtomicU64::new(0)).collect(),
            hasher: RandomState::new(),
        }
    }

    /// `None` for a step that must go alone.
    pub(super) fn for_step(&self, id: &RecordId, step: &Step) -> Option<&Arc<Batcher<SharedStep>>> {
        let (slot, hash) = self.slot(id);
        match &step.action {
            _ if slot.load(Relaxed) == hash => None,
            Action::Claim { .. } => Some(&self.claims),
            Action::Complete(Payload::Value(it)) if it.len() <= LARGEST_RESULT => {
                Some(&self.results)
            }
            _ => None,
        }
    }

    pub(super) fn note_held(&self, id: &RecordId) {
        let (slot, hash) = self.slot(id);
        slot.store(hash, Relaxed);
    }

    fn slot(&self, id: &RecordId) -> (&AtomicU64, u64) {
        let hash = self.hasher.hash_one(id.as_str());
        (&self.held[hash as usize % self.held.len()], hash)
    }
}

/// What a shared statement made of `step`, if it settled it.
pub(super) fn reply(row: &PgRow, step: &Step) -> Result<Option<Reply>, StoreError> {
    if row.try_get("written")? {
        return Ok(Some(Reply::Applied));
    }
    let in_the_way = record(row)?.filter(|record| record.owner != step.owner);
    Ok(in_the_way.map(|record| Reply::Refused(Some(record))))
}

fn claim_all(steps: &[SharedStep]) -> Query<'static> {
    let lease = |(_, step): &SharedStep| match step.action {
        Action::Claim { lease } => lease.as_secs_f64(),
        _ => 0.0,
    };
    statement(include_str!("claim_all.sql"), steps, |it| it.bind(column(steps, lease)))
}

fn complete_all(steps: &[SharedStep]) -> Query<'static> {
    let results = column(steps, |(_, step)| match &step.action {
        Action::Complete(payload) => payload.as_bytes(),
        _ => &[],
    });
    statement(include_str!("complete_all.sql"), steps, |it| it.bind(results))
}

/// Binds what both statements take. `bind_fourth` binds the array in which they differ.
fn statement(
    sql: &'static str,
    steps: &[SharedStep],
    bind_fourth: impl FnOnce(Query<'static>) -> Query<'static>,
) -> Query<'static> {
    let query = sqlx::query(sql)
        .bind(column(steps, |(id, _)| id.as_str()))
        .bind(column(steps, |(_, step)| step.owner.0))
        .bind(column(steps, |(_, step)| *step.fingerprint.digest()));
    bind_fourth(query).bind(column(steps, |(_, step)| step.window.as_secs_f64())).bind(LOCK_TIMEOUT)
}

fn column<'a, T>(steps: &'a [SharedStep], field: impl Fn(&'a SharedStep) -> T) -> Vec<T> {
    steps.iter().map(field).collect()
}
