//! What the outbox asks of a database.
//!
//! A row is `ready`, `held` by a worker, `behind` an earlier message of its order key, or parked as
//! `no_effect` or `in_doubt`. Delivering it deletes it. Only the first row of an order key is ever
//! held or parked, and the transaction that deletes it makes the next one ready.

use std::time::Duration;

use async_trait::async_trait;
use sqlx::{Database, Pool};
use staunch_store::{AnyTransaction, StoreError, lease::Owner};
use tokio::time::timeout;

use crate::{Pile, cursor::Since};

/// The format of the rows that this release writes and reads.
pub(crate) const FORMAT: i32 = 1;
/// A claim stops at the message that takes it past this many bytes.
pub(crate) const CLAIM_BYTES: i64 = 4 << 20;

/// A database that can hold an outbox: `sqlx::Postgres`, `sqlx::MySql` or `sqlx::Sqlite`.
pub trait Backend: Database + Open {}

impl<DB: Database + Open> Backend for DB {}

#[async_trait]
pub trait Open: Database {
    /// Creates the table if it is missing.
    async fn open(name: &str, pool: Pool<Self>) -> sqlx::Result<Box<dyn Storage<Self>>>;
}

pub struct NewRow<'a> {
    pub key: String,
    pub order_key: Option<&'a str>,
    pub payload: &'a [u8],
    pub delay: Duration,
    pub trace: Option<String>,
}

/// A row as a claim or an operator reads it. Times are seconds since 1970.
pub struct Row {
    pub id: i64,
    pub key: String,
    pub order_key: Option<String>,
    /// `None` if it is in a later format.
    pub payload: Option<Vec<u8>>,
    /// Whether a worker held it, and never said how its delivery ended.
    pub was_cut_off: bool,
    pub history: History,
    pub enqueued: f64,
    pub trace: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct History {
    pub attempts: u32,
    /// Whether an earlier delivery may have taken effect.
    pub in_doubt: bool,
}

pub struct Claim {
    pub owner: Owner,
    pub lease: Duration,
    pub most: usize,
    pub since: Since,
}

/// A claim's COMMIT has a shorter limit than the whole claim, so that its rows are known if it hangs.
const COMMIT_LIMIT: Duration = Duration::from_secs(5);

/// Awaits a claim's COMMIT, and gives the reason if it is not known to have succeeded.
pub(crate) async fn confirm(
    commit: impl Future<Output = Result<(), StoreError>>,
) -> Option<StoreError> {
    timeout(COMMIT_LIMIT, commit).await.unwrap_or(Err(StoreError::TimedOut)).err()
}

#[derive(Default)]
pub struct Claimed {
    pub rows: Vec<Row>,
    /// When the last row that it looked at fell due, if it may have stopped short of others.
    pub stopped_at: Option<f64>,
    /// Why it is not known whether the claim committed. The rows must then be given back.
    pub unconfirmed: Option<StoreError>,
}

/// What becomes of a row that was held.
#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Delivered,
    /// With no `cause`, it was not tried.
    Later {
        delay: Duration,
        history: History,
        cause: Option<String>,
    },
    Parked {
        history: History,
        cause: String,
    },
}

pub struct Change {
    pub id: i64,
    /// After a failover, an ID can have passed to another message.
    pub key: String,
    pub owner: Owner,
    pub fate: Fate,
}

/// The columns that a [`Fate`] sets.
pub(crate) struct Update<'a> {
    pub state: &'static str,
    pub delay: f64,
    pub attempts: i64,
    pub in_doubt: bool,
    pub cause: Option<&'a str>,
}

impl Fate {
    /// `None` if the row is to be deleted.
    pub(crate) fn update(&self) -> Option<Update<'_>> {
        let (state, delay, history, cause) = match self {
            Self::Delivered => return None,
            Self::Later { delay, history, cause } => ("ready", *delay, history, cause.as_deref()),
            Self::Parked { history, cause } => {
                (Pile::of(*history).name(), Duration::ZERO, history, Some(&**cause))
            }
        };
        let (attempts, in_doubt) = (history.attempts.into(), history.in_doubt);
        Some(Update { state, delay: delay.as_secs_f64(), attempts, in_doubt, cause })
    }
}

/// A parked row, when it was last tried, and why that failed.
pub type ParkedRow = (Row, Option<f64>, Option<String>);

/// One outbox's rows. Any method may be dropped, and any may be repeated.
///
/// Without `durable`, a change need not outlast a crash of the server.
#[async_trait]
pub trait Storage<DB: Database>: Send + Sync {
    async fn insert(
        &self,
        tx: &mut dyn AnyTransaction<Database = DB>,
        row: NewRow<'_>,
    ) -> sqlx::Result<()>;

    /// Holds the rows that have been due longest.
    async fn claim(&self, claim: &Claim, durable: bool) -> Result<Claimed, StoreError>;

    async fn renew(&self, ids: &[i64], owner: Owner, lease: Duration) -> Result<(), StoreError>;

    /// Applies each change whose owner still holds its row. A delivery settles any doubt, so
    /// it also deletes a row that nobody holds. With `durable` it deletes any, since another holder
    /// is then not delivering it.
    async fn record(&self, changes: &[Change], durable: bool) -> Result<(), StoreError>;

    async fn parked(&self, pile: Pile, after: i64, most: u32)
    -> Result<Vec<ParkedRow>, StoreError>;

    /// Makes up to `most` parked rows with IDs from `first` to `last` ready, and gives their IDs.
    async fn replay(
        &self,
        ids: [i64; 2],
        even_in_doubt: bool,
        most: u32,
    ) -> Result<Vec<i64>, StoreError>;

    async fn discard(&self, id: i64) -> Result<bool, StoreError>;

    /// For each state, how many rows have it and the age of the oldest in seconds.
    async fn count(&self) -> Result<Vec<(String, i64, f64)>, StoreError>;
}

/// Reads a [`Row`] from the first columns of a row of Postgres or SQLite.
#[cfg(any(feature = "postgres", feature = "sqlite"))]
macro_rules! read_row {
    ($row:expr) => {
        $crate::storage::Row {
            id: $row.try_get(0)?,
            key: $row.try_get(1)?,
            order_key: $row.try_get(2)?,
            payload: $row.try_get(3)?,
            was_cut_off: $row.try_get(4)?,
            history: $crate::storage::History {
                attempts: $row.try_get::<i64, _>(5)?.try_into().unwrap_or(u32::MAX),
                in_doubt: $row.try_get(6)?,
            },
            enqueued: $row.try_get(7)?,
            trace: $row.try_get("trace")?,
        }
    };
}

#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use read_row;
