//! One step, sent alone. This handles every case.

use std::time::Duration;

use sqlx::{PgConnection, Row, postgres::PgRow};
use staunch_store::postgres::{Query, Statements};

use crate::Fingerprint;
use crate::store::{Action, Payload, Record, RecordId, Reply, State, Step, StoreError, Token};

/// Each lost race means that someone else's write went through, so a second try nearly always
/// settles it.
pub(super) const TRIES: usize = 16;

pub(super) fn record(row: &PgRow) -> Result<Option<Record>, StoreError> {
    match row.try_get::<Option<i16>, _>("format")? {
        None => return Ok(None),
        Some(1) => {}
        Some(_) => return Err(StoreError::Unreadable),
    }
    let state = match row.try_get("state")? {
        "pending" => Duration::try_from_secs_f64(row.try_get("age")?)
            .map_or(State::Running, |age| State::InDoubt { age }),
        "done" => State::Done(Payload::Value(row.try_get::<Vec<u8>, _>("payload")?.into())),
        "unstorable" => State::Done(Payload::Unstorable(
            String::from_utf8_lossy(row.try_get("payload")?).into(),
        )),
        _ => return Err(StoreError::Unreadable),
    };
    let fingerprint = Fingerprint::from_digest(row.try_get("fingerprint")?);
    Ok(Some(Record { owner: Token(row.try_get("owner")?), fingerprint, state }))
}

/// A connection of the store's or of the user's, and how to send statements on it.
pub(super) struct Session<'a>(pub &'a mut PgConnection, pub Statements);

impl Session<'_> {
    async fn first_row(&mut self, query: Query<'_>) -> sqlx::Result<Option<PgRow>> {
        Ok(self.1.fetch(self.0, query).await?.pop())
    }

    async fn read(&mut self, id: &RecordId) -> Result<Reply, StoreError> {
        let row = self.first_row(sqlx::query(include_str!("read.sql")).bind(id.as_str())).await?;
        Ok(Reply::Refused(row.as_ref().map_or(Ok(None), record)?))
    }

    /// With no `lock_timeout`, a claim waits for a held row as long as the session allows.
    pub(super) async fn apply(
        &mut self,
        id: &RecordId,
        step: &Step,
        lock_timeout: Option<&str>,
    ) -> Result<Reply, StoreError> {
        let pending = ("pending", &[][..]);
        let ((state, payload), lease, if_absent, replaces) = match &step.action {
            Action::Read => return self.read(id).await,
            Action::Release => {
                let release =
                    sqlx::query(include_str!("release.sql")).bind(id.as_str()).bind(step.owner.0);
                return match self.first_row(release).await? {
                    None => self.read(id).await,
                    Some(_) => Ok(Reply::Applied),
                };
            }
            Action::Claim { lease } => (pending, *lease, true, None),
            Action::Renew { lease } => (pending, *lease, false, None),
            Action::TakeOver { from, settled, lease } => {
                (pending, *lease, false, Some((from, settled)))
            }
            Action::Complete(payload) => {
                let state =
                    if matches!(payload, Payload::Value(_)) { "done" } else { "unstorable" };
                ((state, payload.as_bytes()), Duration::ZERO, true, None)
            }
        };
        let write = |sql: &'static str| {
            let query = sqlx::query(sql).bind(id.as_str()).bind(step.owner.0);
            let query = query.bind(step.fingerprint.digest()).bind(state).bind(payload);
            query.bind(lease.as_secs_f64()).bind(step.window.as_secs_f64())
        };
        let mut expects_record = !matches!(step.action, Action::Claim { .. });
        for _ in 0..TRIES {
            if expects_record {
                let update = write(include_str!("update.sql"))
                    .bind(replaces.map(|(from, _)| from.0))
                    .bind(replaces.map(|(_, settled)| settled.as_secs_f64()));
                if self.first_row(update).await?.is_some() {
                    return Ok(Reply::Applied);
                } else if !if_absent {
                    return self.read(id).await;
                }
            }
            let create = write(include_str!("create.sql")).bind(lock_timeout);
            let row = self.first_row(create).await?.ok_or(StoreError::Unreadable)?;
            if row.try_get("created")? {
                return Ok(Reply::Applied);
            }
            let Some(record) = record(&row)? else { continue };
            match (record.owner == step.owner, &record.state, &step.action) {
                (false, ..) | (_, State::Done(_), Action::Claim { .. }) => {
                    return Ok(Reply::Refused(Some(record)));
                }
                // This token made the record, so the step is a repeat.
                (true, State::Done(_), _) => return Ok(Reply::Applied),
                (true, ..) => expects_record = true,
            }
        }
        Err(StoreError::backend("the record changed under each of many tries to write it"))
    }
}
