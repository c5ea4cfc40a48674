//! Where sagas are logged. Implement [`Store`] to use another database.

use std::time::Duration;

pub use async_trait::async_trait;
use staunch_core::BoxError;
pub use staunch_store::lease::Owner;

/// Where a saga stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    /// Going forward or back, or abandoned and waiting to be picked up.
    Active,
    /// Waiting for an operator.
    Parked,
    /// Every step succeeded.
    Done,
    /// All that may have been done has been undone.
    Undone,
}

impl Status {
    /// The word used in the log and in events.
    pub fn name(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Parked => "parked",
            Self::Done => "done",
            Self::Undone => "undone",
        }
    }
}

/// One saga's log. A store keeps `input`, `progress` and `reason` as they are.
#[derive(Clone, Debug)]
pub struct Record {
    /// The saga's ID.
    pub id: String,
    /// Where it stands.
    pub status: Status,
    /// Its input, which never changes.
    pub input: Vec<u8>,
    /// How far it has come.
    pub progress: String,
    /// Why it is parked.
    pub reason: Option<String>,
}

/// The right to run a saga for a time, by the store's clock.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    /// Who holds it.
    pub owner: Owner,
    /// How long it lasts from now.
    pub length: Duration,
}

/// A change to a record by its owner.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// Counts this owner's entries from 1, so that one which arrives late can be refused.
    pub number: u32,
    /// The new status.
    pub status: Status,
    /// The new progress.
    pub progress: &'a str,
    /// The new reason.
    pub reason: Option<&'a str>,
    /// How long to keep the record, if the status is done or undone.
    pub window: Duration,
}

/// Which saga to take over.
#[derive(Clone, Copy, Debug)]
pub enum Claim<'a> {
    /// Any active one whose lease has ended.
    AnyAbandoned,
    /// The one with this ID, if it is active and its lease has ended.
    Abandoned(&'a str),
    /// The one with this ID, if it is parked.
    Parked(&'a str),
}

/// The log of sagas. `saga` is a definition's name, and IDs are unique within it.
///
/// Each method must be atomic and durable. Any may be dropped, and any may be repeated.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Stores `record` under `lease`, unless its ID is taken. Says whether it did.
    async fn create(&self, saga: &str, record: &Record, lease: Lease) -> Result<bool, BoxError>;

    /// The record with this ID.
    async fn read(&self, saga: &str, id: &str) -> Result<Option<Record>, BoxError>;

    /// Applies `entry` if the record is still `owner`'s and has no entry of theirs with a higher
    /// number. Says whether it did. This is the fence.
    async fn write(
        &self,
        saga: &str,
        id: &str,
        owner: Owner,
        entry: Entry<'_>,
    ) -> Result<bool, BoxError>;

    /// Says whether the record is still this owner's. If it is also active, its lease starts again.
    async fn renew(&self, saga: &str, id: &str, lease: Lease) -> Result<bool, BoxError>;

    /// Makes one record active under `lease`, with no reason and no entries, and returns it.
    async fn claim(
        &self,
        saga: &str,
        which: Claim<'_>,
        lease: Lease,
    ) -> Result<Option<Record>, BoxError>;

    /// The ID and the reason of up to `limit` parked records whose IDs come after `after`, in byte
    /// order.
    async fn parked(
        &self,
        saga: &str,
        after: &str,
        limit: u32,
    ) -> Result<Vec<(String, Option<String>)>, BoxError>;

    /// Deletes up to `limit` finished records whose window has ended, and says how many.
    async fn purge(&self, saga: &str, limit: u32) -> Result<u64, BoxError>;
}
