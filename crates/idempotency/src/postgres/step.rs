//! One step, sent alone. This handles every case.

use std::time::Duration;

use bytes::Bytes;
use sqlx::{PgConnection, Postgres, Row, postgres::PgRow};
use staunch_store::{
    AnyTransaction,
    postgres::{Query, Statements},
};

use crate::{
    Fingerprint,
    sql::{RELEASED_FOR, TRIES, keeps_changing},
    store::{Action, Payload, Record, RecordId, Reply, State, Step, StoreError, Token},
};

pub(super) fn record(row: &PgRow) -> Result<Option<Record>, StoreError> {
    match row.try_get::<Option<i16>, _>("format")? {
        None => return Ok(None),
        Some(1 | 2) => {}
        Some(_) => return Err(StoreError::Unreadable),
    }
    let payload = Bytes::from(row.try_get::<Vec<u8>, _>("payload")?);
    let state = match row.try_get("state")? {
        "pending" => Duration::try_from_secs_f64(row.try_get("age")?)
            .map_or(State::Running, |age| State::InDoubt { age }),
        "done" => State::Done(Payload::Value(payload.clone())),
        "unstorable" => State::Done(Payload::Unstorable(String::from_utf8_lossy(&payload).into())),
        _ => return Err(StoreError::Unreadable),
    };
    let fingerprint = Fingerprint::from_digest(row.try_get("fingerprint")?);
    let detail = if let State::Done(_) = state { Bytes::new() } else { payload };
    Ok(Some(Record { owner: Token(row.try_get("owner")?), fingerprint, state, detail }))
}

/// A connection of the store's or a transaction of the user's, and how to send statements on it.
pub(super) enum Session<'a> {
    Own(&'a mut PgConnection, Statements),
    Users(&'a mut dyn AnyTransaction<Database = Postgres>, Statements),
}

impl Session<'_> {
    pub(super) async fn first_row(&mut self, query: Query<'_>) -> sqlx::Result<Option<PgRow>> {
        let mut rows = match self {
            Self::Own(connection, statements) => statements.fetch(connection, query).await?,
            Self::Users(tx, statements) => {
                tx.rows(query.persistent(*statements == Statements::Named)).await?
            }
        };
        Ok(rows.pop())
    }

    /// As [`apply`](Self::apply), for a claim or a result, but it writes before it reads. At
    /// SERIALIZABLE, a read would make transactions with neighbouring keys fail each other.
    pub(super) async fn write_first(
        &mut self,
        id: &RecordId,
        step: &Step,
    ) -> Result<Reply, StoreError> {
        let (state, payload, lease) = match &step.action {
            Action::Claim { lease } => ("pending", &[][..], *lease),
            Action::Complete(Payload::Value(value)) => ("done", &value[..], Duration::ZERO),
            _ => return self.apply(id, step, None).await,
        };
        let write =
            sqlx::query(include_str!("write_first.sql")).bind(id.as_str()).bind(step.owner.0);
        let write = write.bind(step.fingerprint.digest()).bind(state).bind(payload);
        match self
            .first_row(write.bind(lease.as_secs_f64()).bind(step.window.as_secs_f64()))
            .await?
        {
            Some(_) => Ok(Reply::Applied),
            None => self.apply(id, step, None).await,
        }
    }

    async fn read(&mut self, id: &RecordId) -> Result<Reply, StoreError> {
        let row = self.first_row(sqlx::query(include_str!("read.sql")).bind(id.as_str())).await?;
        Ok(Reply::Refused(row.as_ref().map_or(Ok(None), record)?))
    }

    /// With no `lock_timeout`, a step waits for a held row as long as the session allows.
    pub(super) async fn apply(
        &mut self,
        id: &RecordId,
        step: &Step,
        lock_timeout: Option<&str>,
    ) -> Result<Reply, StoreError> {
        let pending = ("pending", step.new_detail());
        let ((state, payload), lease, if_absent, replaces) = match &step.action {
            Action::Read => return self.read(id).await,
            Action::Release => (("released", &[][..]), RELEASED_FOR, true, None),
            Action::Claim { lease } => (pending, *lease, true, None),
            Action::Renew { lease } => (pending, *lease, false, None),
            Action::TakeOver { from, settled, lease } => {
                (pending, *lease, false, Some((from, settled)))
            }
            Action::Reopen { .. } => (pending, Duration::ZERO, false, None),
            Action::Complete(payload) => {
                let state =
                    if matches!(payload, Payload::Value(_)) { "done" } else { "unstorable" };
                ((state, payload.as_bytes()), Duration::ZERO, true, None)
            }
        };
        let is_release = matches!(step.action, Action::Release);
        let window = if is_release { -lease.as_secs_f64() } else { step.window.as_secs_f64() };
        let of_owner = |sql: &'static str| sqlx::query(sql).bind(id.as_str()).bind(step.owner.0);
        let write = |sql| {
            let query = of_owner(sql).bind(step.fingerprint.digest()).bind(state).bind(payload);
            query.bind(lease.as_secs_f64()).bind(window)
        };
        let reopens = if let Action::Reopen { from } = step.action { Some(from.0) } else { None };
        let mut expects_record = !matches!(step.action, Action::Claim { .. });
        for _ in 0..TRIES {
            if expects_record {
                let update = match is_release {
                    true => of_owner(include_str!("release.sql")),
                    false => write(include_str!("update.sql"))
                        .bind(replaces.map(|(from, _)| from.0))
                        .bind(replaces.map(|(_, settled)| settled.as_secs_f64()))
                        .bind(reopens),
                };
                if self.first_row(update.bind(lock_timeout)).await?.is_some() {
                    return Ok(Reply::Applied);
                } else if !if_absent {
                    return self.read(id).await;
                }
            }
            let create = write(include_str!("create.sql")).bind(lock_timeout);
            let row = self.first_row(create).await?.ok_or(StoreError::Unreadable)?;
            if row.try_get("created")? {
                return Ok(if is_release { Reply::Refused(None) } else { Reply::Applied });
            }
            let Some(record) = record(&row)? else { continue };
            match (record.owner == step.owner, &record.state, &step.action) {
                (false, ..) | (_, State::Done(_), Action::Claim { .. } | Action::Release) => {
                    return Ok(Reply::Refused(Some(record)));
                }
                // This token made the record, so the step is a repeat.
                (true, State::Done(_), _) => return Ok(Reply::Applied),
                (true, ..) => expects_record = true,
            }
        }
        Err(keeps_changing())
    }
}
