//! Where sagas are logged. Implement [`Store`] to use another database.

use std::{
    any::Any,
    time::{Duration, SystemTime},
};

pub use async_trait::async_trait;
use staunch_core::BoxError;
pub use staunch_store::lease::Owner;

/// Where a saga stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Status {
    /// Going forward or back, or waiting for its next try or for a new owner.
    Active,
    /// Waiting for an operator.
    Parked,
    /// Every step succeeded.
    Done,
    /// All that may have been done has been undone.
    Undone,
    /// An operator has ended it where it stood.
    Abandoned,
}

impl Status {
    /// Those that nothing follows.
    pub const FINISHED: [Self; 3] = [Self::Done, Self::Undone, Self::Abandoned];

    /// The status with this [`name`](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        [Self::Active, Self::Parked].into_iter().chain(Self::FINISHED).find(|it| it.name() == name)
    }

    /// The word used in the log and in events.
    pub fn name(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Parked => "parked",
            Self::Done => "done",
            Self::Undone => "undone",
            Self::Abandoned => "abandoned",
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
    /// Why nobody is running it: it is parked, or it waits for its next try.
    pub reason: Option<String>,
    /// When it was parked, if it is.
    pub parked_at: Option<SystemTime>,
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
    /// When the record is next due: for a claim if it is active, or for deletion if it is finished.
    /// With `None`, it is due when the lease ends.
    pub due_in: Option<Duration>,
}

/// Which sagas to take over.
#[derive(Clone, Copy, Debug)]
pub enum Claim<'a> {
    /// Active ones that are due, those that have been due longest first.
    Due {
        /// At most this many.
        most: u32,
        /// Only those whose `progress` contains this text, which tells one version from another.
        mark: &'a str,
        /// And any others that have been due for this long.
        others_after: Duration,
    },
    /// The one with this ID, if it is active and due.
    IfDue(&'a str),
    /// The one with this ID, if it is parked.
    Parked(&'a str),
}

/// The log of sagas. `saga` is a definition's name, and IDs are unique within it.
///
/// Each method must be atomic and durable. Any may be dropped, and any may be repeated.
#[async_trait]
pub trait Store: Any + Send + Sync {
    /// Stores `record` under `lease`, unless its ID is taken. Says whether it did. A finished
    /// record that is due no longer holds its ID, except against its own owner.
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

    /// Says whether the record is still this owner's. If it is also active and has no reason, its
    /// lease starts again.
    async fn renew(&self, saga: &str, id: &str, lease: Lease) -> Result<bool, BoxError>;

    /// Makes records active under `lease`, with no reason and no entries, and returns them.
    async fn claim(
        &self,
        saga: &str,
        which: Claim<'_>,
        lease: Lease,
    ) -> Result<Vec<Record>, BoxError>;

    /// Up to `limit` parked records whose IDs come after `after`, in byte order.
    async fn parked(&self, saga: &str, after: &str, limit: u32) -> Result<Vec<Record>, BoxError>;

    /// Deletes up to `limit` finished records that are due, and says how many.
    async fn purge(&self, saga: &str, limit: u32) -> Result<u64, BoxError>;
}
