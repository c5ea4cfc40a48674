//! Starts and entries. Those that are sent at the same time share a statement.

use std::{future::pending, sync::Arc};

use sqlx::{Row, query};
use staunch_store::{
    StoreError,
    batch::Joined,
    postgres::{Batcher, Query, Table, column},
};

use crate::store::{Entry, Lease, Owner, Record};

/// What a locked row can cost its neighbours.
const LOCK_TIMEOUT: &str = "20ms";
/// A larger change gains nothing from company, and would hold its neighbours up.
const LARGEST_SHARED: usize = 16 << 10;

/// A change to one row, with what its kind adds.
#[derive(Clone)]
pub(super) struct Change<K> {
    saga: String,
    id: String,
    owner: Owner,
    progress: String,
    due_in: Option<f64>,
    kind: K,
}

#[derive(Clone)]
pub(super) struct Start {
    input: Vec<u8>,
}

#[derive(Clone)]
pub(super) struct Write {
    number: i64,
    status: &'static str,
    reason: Option<String>,
}

pub(super) trait Kind: Clone + Send + Sync + 'static {
    const SQL: &str;

    fn bytes(&self) -> usize {
        0
    }

    /// Binds the arrays that follow those which both kinds have.
    fn bind(query: Query<'static>, changes: &[Change<Self>]) -> Query<'static>;
}

impl Kind for Start {
    const SQL: &str = include_str!("create.sql");

    fn bytes(&self) -> usize {
        self.input.len()
    }

    fn bind(query: Query<'static>, changes: &[Change<Self>]) -> Query<'static> {
        query.bind(column(changes, |it| &it.kind.input[..]))
    }
}

impl Kind for Write {
    const SQL: &str = include_str!("write.sql");

    fn bind(query: Query<'static>, changes: &[Change<Self>]) -> Query<'static> {
        query
            .bind(column(changes, |it| it.kind.number))
            .bind(column(changes, |it| it.kind.status))
            .bind(column(changes, |it| it.kind.reason.as_deref()))
    }
}

impl Change<Start> {
    pub fn start(saga: &str, record: &Record, lease: Lease) -> Self {
        let (id, progress) = (record.id.clone(), record.progress.clone());
        let (due_in, kind) =
            (Some(lease.length.as_secs_f64()), Start { input: record.input.clone() });
        Self { saga: saga.into(), id, owner: lease.owner, progress, due_in, kind }
    }
}

impl Change<Write> {
    pub fn write(saga: &str, id: &str, owner: Owner, entry: Entry<'_>) -> Self {
        let (number, status) = (entry.number.into(), entry.status.name());
        let kind = Write { number, status, reason: entry.reason.map(Into::into) };
        let (progress, due_in) = (entry.progress.into(), entry.due_in.map(|it| it.as_secs_f64()));
        Self { saga: saga.into(), id: id.into(), owner, progress, due_in, kind }
    }
}

impl<K: Kind> Change<K> {
    pub fn batcher(table: &Table) -> Arc<Batcher<Self>> {
        table.batcher(|changes| statement(changes, Some(LOCK_TIMEOUT)))
    }

    /// The statement for this change alone. Its one row says whether it was applied.
    pub fn alone(&self) -> Query<'static> {
        statement(std::slice::from_ref(self), None)
    }

    /// Says whether it was applied.
    pub async fn send(
        self,
        table: &Table,
        batcher: &Arc<Batcher<Self>>,
    ) -> Result<bool, StoreError> {
        let alone = || Box::pin(async { Ok(is_applied(&table.fetch(self.alone()).await?)?) });
        if self.progress.len() + self.kind.bytes() > LARGEST_SHARED {
            return alone().await;
        }
        match batcher.join(|| self.clone(), pending()).await? {
            Joined::First(turn) => turn.during(alone()).await,
            Joined::Answered(row) if row.try_get(0)? => Ok(true),
            // It may have lost to a repeat of itself in the same statement.
            Joined::Answered(_) | Joined::Refused => alone().await,
        }
    }
}

pub(super) fn is_applied(rows: &[sqlx::postgres::PgRow]) -> sqlx::Result<bool> {
    rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)
}

fn statement<K: Kind>(changes: &[Change<K>], lock_timeout: Option<&str>) -> Query<'static> {
    let common = query(K::SQL)
        .bind(column(changes, |it| &*it.saga))
        .bind(column(changes, |it| &*it.id))
        .bind(column(changes, |it| it.owner.0))
        .bind(column(changes, |it| &*it.progress))
        .bind(column(changes, |it| it.due_in));
    K::bind(common, changes).bind(lock_timeout)
}
