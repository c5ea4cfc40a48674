//! What the user's closures are given, and what a hook answers.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use staunch_store::codec::{Codec, Serde};

use crate::{Message, storage::Row};

/// A message on its way. Clones are cheap.
pub struct Delivery<M>(Arc<Contents<M>>);

struct Contents<M> {
    message: M,
    key: String,
    order_key: Option<String>,
    attempts: u32,
    enqueued: f64,
}

impl<M> Delivery<M> {
    /// `None` if the message cannot be read as an `M`.
    pub(crate) fn of(row: &mut Row) -> Option<Self>
    where
        M: Message,
    {
        Some(Self(Arc::new(Contents {
            message: row.take_message()?,
            key: row.key.clone(),
            order_key: row.order_key.clone(),
            attempts: row.history.attempts,
            enqueued: row.enqueued,
        })))
    }

    /// What was enqueued.
    pub fn message(&self) -> &M {
        &self.0.message
    }

    /// 32 hex digits that are the same in every attempt and process. Send them as the
    /// `Idempotency-Key`, or as the message's ID.
    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// The key within which its order is kept, if it has one.
    pub fn order_key(&self) -> Option<&str> {
        self.0.order_key.as_deref()
    }

    /// How many times it has been tried before. A whole call of the policy counts once.
    pub fn attempts(&self) -> u32 {
        self.0.attempts
    }

    /// When it was enqueued, by the database's clock.
    pub fn enqueued_at(&self) -> SystemTime {
        time(self.0.enqueued)
    }
}

impl Row {
    pub(crate) fn take_message<M: Message>(&mut self) -> Option<M> {
        Serde.decode(self.payload.take()?.into()).ok()
    }
}

pub(crate) fn time(seconds: f64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

impl<M> Clone for Delivery<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> fmt::Debug for Delivery<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery").finish_non_exhaustive()
    }
}

/// What a [`recover`](crate::Courier::recover) hook found out about a delivery in doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// It took effect.
    Delivered,
    /// It did not **and can no longer**, so the message may be delivered again.
    NeverHappened,
    /// Ask again later. "Not found yet" belongs here, as the old attempt may still land.
    Unknown,
}
