//! What a store of records must do. Only those who write a store need this module.
//!
//! The feature `testing` has a suite that checks a store against this contract.

use std::error::Error as StdError;
use std::sync::Arc;

pub use async_trait::async_trait;

pub use crate::key::RecordId;
pub use crate::record::{Action, Change, Entry, Payload, Record, Reply, State, Step, Token};

/// Keeps records, and never forgets one before it expires.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Does one step atomically, by the store's own clock, as [`Entry::advance`] defines it.
    ///
    /// After an error or a drop the step may or may not have applied, and may be sent again.
    async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError>;

    /// One page of the records in doubt whose IDs start with `prefix`. `cursor` is `None` or the
    /// `next` of the page before, and `limit` is about how many to return.
    async fn in_doubt(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<(RecordId, Record)>, StoreError>;

    /// Whether its records are those that `claim_in` writes. A wrapper forwards this.
    fn is_postgres(&self) -> bool {
        false
    }
}

#[async_trait]
impl<S: Store + ?Sized> Store for Arc<S> {
    async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        S::apply(self, id, step).await
    }

    async fn in_doubt(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<(RecordId, Record)>, StoreError> {
        S::in_doubt(self, prefix, cursor, limit).await
    }

    fn is_postgres(&self) -> bool {
        S::is_postgres(self)
    }
}

/// Part of a list. A page may be empty though more follow: go on until `next` is `None`.
#[derive(Clone, Debug)]
pub struct Page<T> {
    /// What this page holds.
    pub items: Vec<T>,
    /// The cursor of the next page.
    pub next: Option<String>,
}

impl Page<(RecordId, Record)> {
    /// The page of a store that lists in the order of IDs and takes the last ID as its cursor.
    pub fn in_order(items: Vec<(RecordId, Record)>, limit: usize) -> Self {
        let next = items.last().filter(|_| items.len() >= limit).map(|(id, _)| id.to_string());
        Self { items, next }
    }
}

/// Why a store did not answer.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// It has no room for a new record. It keeps those that it has.
    #[error("the store is full, and takes no new keys until records expire")]
    Full,
    /// It took longer than the time limit.
    #[error("the store did not answer in time")]
    TimedOut,
    /// The record is damaged, or was written in a later format. It is left as it is.
    #[error("the store holds a record that this release cannot read")]
    Unreadable,
    /// The step was never sent, or the server refused it outright.
    #[error(transparent)]
    NotSent(Arc<dyn StdError + Send + Sync>),
    /// Its client's own error.
    #[error(transparent)]
    Backend(Arc<dyn StdError + Send + Sync>),
}

impl StoreError {
    /// Wraps a client's error.
    pub fn backend(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::Backend(error.into().into())
    }

    /// Wraps an error after which the step is known not to have taken effect.
    pub fn not_sent(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::NotSent(error.into().into())
    }

    /// Whether the step may have taken effect all the same.
    pub fn may_have_applied(&self) -> bool {
        matches!(self, Self::TimedOut | Self::Backend(_))
    }
}
