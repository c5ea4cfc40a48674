//! What a store of records must do. Only those who write a store need this module.
//!
//! The feature `testing` has a suite that checks a store against this contract.

use std::{any::Any, sync::Arc};

pub use async_trait::async_trait;
pub use staunch_store::StoreError;

pub use crate::{
    key::RecordId,
    record::{Action, Change, Entry, Payload, Record, Reply, State, Step, Token},
};

/// Keeps records, and never forgets one before it expires.
#[async_trait]
pub trait Store: Any + Send + Sync {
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
