//! Claims and results that share a statement.
//!
//! A shared statement settles only the usual cases. Any other step is then sent alone.

use std::sync::Arc;

use sqlx::{Row, postgres::PgRow};
use staunch_store::postgres::{Batcher, Query, Table, column};

use super::step::record;
use crate::{
    sql::{LARGEST_SHARED, Unsent},
    store::{Action, Payload, RecordId, Reply, Step, StoreError},
};

/// What a held row can cost its neighbours. Another batch holds its rows only until it commits.
const LOCK_TIMEOUT: &str = "20ms";

pub(super) type SharedStep = (RecordId, Step, Unsent);

#[derive(Debug)]
pub(super) struct Batchers {
    claims: Arc<Batcher<SharedStep>>,
    results: Arc<Batcher<SharedStep>>,
}

impl Batchers {
    pub(super) fn new(table: &Table) -> Self {
        Self { claims: table.batcher(claim_all), results: table.urgent().batcher(complete_all) }
    }

    /// `None` for a step that must go alone.
    pub(super) fn for_step(&self, step: &Step) -> Option<&Arc<Batcher<SharedStep>>> {
        match &step.action {
            Action::Claim { .. } => Some(&self.claims),
            Action::Complete(Payload::Value(it)) if it.len() <= LARGEST_SHARED => {
                Some(&self.results)
            }
            _ => None,
        }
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

fn claim_all(steps: &mut [SharedStep]) -> Query<'static> {
    steps.iter_mut().for_each(|(.., unsent)| unsent.stop_waiting());
    let lease = |(_, step, _): &SharedStep| match step.action {
        Action::Claim { lease } => lease.as_secs_f64(),
        _ => 0.0,
    };
    statement(include_str!("claim_all.sql"), steps, |it| it.bind(column(steps, lease)))
}

fn complete_all(steps: &mut [SharedStep]) -> Query<'static> {
    let results = column(steps, |(_, step, _)| match &step.action {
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
        .bind(column(steps, |(id, ..)| id.as_str()))
        .bind(column(steps, |(_, step, _)| step.owner.0))
        .bind(column(steps, |(_, step, _)| *step.fingerprint.digest()));
    bind_fourth(query)
        .bind(column(steps, |(_, step, _)| step.window.as_secs_f64()))
        .bind(LOCK_TIMEOUT)
}
