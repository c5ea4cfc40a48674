//! What an operator can see and do.

use std::{
    convert::Infallible,
    time::{Duration, SystemTime},
};

use staunch_core::{
    Deadline,
    events::{Emitter, Part},
};
use staunch_store::{StoreError, watch::keep_reading};

use crate::{Backend, Message, Outbox, delivery::time, storage::History};

const MOST_IN_PAGE: u32 = 1000;
/// Few enough rows that one replay holds its locks for milliseconds.
const REPLAY_BATCH: u32 = 5000;
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Where a message lies when it is no longer tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pile {
    /// No delivery took effect, so it is safe to replay.
    NoEffect,
    /// A delivery may have taken effect.
    InDoubt,
}

impl Pile {
    pub(crate) fn of(history: History) -> Self {
        if history.in_doubt { Self::InDoubt } else { Self::NoEffect }
    }

    /// The word that the table stores.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::NoEffect => "no_effect",
            Self::InDoubt => "in_doubt",
        }
    }
}

/// A message that waits for an operator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parked<M> {
    /// What [`Outbox::replay`] and [`Outbox::discard`] take.
    pub id: i64,
    /// Its [key](crate::Delivery::key), by which the receiver may know it.
    pub key: String,
    /// Later messages with this order key are waiting for it.
    pub order_key: Option<String>,
    /// `None` if it cannot be read as an `M`.
    pub message: Option<M>,
    /// How many times it was tried.
    pub attempts: u32,
    /// When it was enqueued.
    pub enqueued_at: SystemTime,
    /// When its last try ended.
    pub last_tried_at: SystemTime,
    /// Why that failed, such as `permanent, status 422`.
    pub cause: String,
}

/// How many messages an outbox holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Those that are not yet delivered, and not parked.
    pub waiting: u64,
    /// How long ago the oldest of those was enqueued.
    pub oldest_waiting: Duration,
    /// Those in [`Pile::NoEffect`].
    pub no_effect: u64,
    /// Those in [`Pile::InDoubt`].
    pub in_doubt: u64,
    /// How long ago the oldest in either pile was enqueued.
    pub oldest_parked: Duration,
}

/// Each of these fails if the database does, or takes over a minute or the current deadline.
impl<M: Message, DB: Backend> Outbox<M, DB> {
    /// Counts the messages. It reads every one.
    pub async fn count(&self) -> Result<Counts, StoreError> {
        let mut counts = Counts::default();
        for (state, count, age) in in_time(self.storage.count()).await? {
            let (total, oldest) = match state {
                _ if state == Pile::NoEffect.name() => {
                    (&mut counts.no_effect, &mut counts.oldest_parked)
                }
                _ if state == Pile::InDoubt.name() => {
                    (&mut counts.in_doubt, &mut counts.oldest_parked)
                }
                _ => (&mut counts.waiting, &mut counts.oldest_waiting),
            };
            *total += count.unsigned_abs();
            *oldest = (*oldest).max(Duration::try_from_secs_f64(age).unwrap_or_default());
        }
        Ok(counts)
    }

    /// Keeps the gauges `staunch_outbox_messages` and `staunch_outbox_oldest_seconds` true, by
    /// [counting](Self::count) every 15 s, or less often if that is slow. Spawn it.
    pub async fn keep_gauges(self) -> Infallible {
        let events = Emitter::new(self.name.clone()).of(Part::Outbox);
        let set = |gauge, state, value| events.set_gauge((gauge, Some(("state", state))), value);
        keep_reading(|| async {
            match self.count().await {
                Ok(counts) => {
                    set("outbox_messages", "waiting", counts.waiting as f64);
                    set("outbox_messages", "parked_no_effect", counts.no_effect as f64);
                    set("outbox_messages", "parked_in_doubt", counts.in_doubt as f64);
                    set("outbox_oldest_seconds", "waiting", counts.oldest_waiting.as_secs_f64());
                    set("outbox_oldest_seconds", "parked", counts.oldest_parked.as_secs_f64());
                }
                Err(error) => events.store_failed("gauges", error),
            }
        })
        .await
    }

    /// Up to `limit` messages of one pile, and at most 1,000, in the order of their IDs, starting
    /// after the ID `after`.
    pub async fn parked(
        &self,
        pile: Pile,
        after: Option<i64>,
        limit: u32,
    ) -> Result<Vec<Parked<M>>, StoreError> {
        let page = self.storage.parked(pile, after.unwrap_or(0), limit.min(MOST_IN_PAGE));
        let page = in_time(page).await?.into_iter().map(|(mut row, tried, cause)| Parked {
            message: row.take_message(),
            id: row.id,
            key: row.key,
            order_key: row.order_key,
            attempts: row.history.attempts,
            enqueued_at: time(row.enqueued),
            last_tried_at: time(tried.unwrap_or(row.enqueued)),
            cause: cause.unwrap_or_default(),
        });
        Ok(page.collect())
    }

    /// Has a parked message delivered afresh, with the same key, and says whether there was one.
    /// Before you replay one in doubt, find out that it did not take effect.
    pub async fn replay(&self, id: i64) -> Result<bool, StoreError> {
        let replayed = in_time(self.storage.replay([id, id], true, 1)).await?;
        self.wake.notify_one();
        Ok(!replayed.is_empty())
    }

    /// Replays all of [`Pile::NoEffect`], and says how many messages that was.
    pub async fn replay_all_without_effect(&self) -> Result<u64, StoreError> {
        let (mut first, mut count) = (0, 0);
        loop {
            let ids = in_time(self.storage.replay([first, i64::MAX], false, REPLAY_BATCH)).await?;
            let Some(last) = ids.iter().max() else { return Ok(count) };
            self.wake.notify_one();
            (first, count) = (last + 1, count + ids.len() as u64);
        }
    }

    /// Deletes a parked message, and says whether there was one. Those behind it go on.
    pub async fn discard(&self, id: i64) -> Result<bool, StoreError> {
        let discarded = in_time(self.storage.discard(id)).await?;
        self.wake.notify_one();
        Ok(discarded)
    }
}

async fn in_time<T>(request: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
    Deadline::current().child(TIME_LIMIT).run(request).await.unwrap_or(Err(StoreError::TimedOut))
}
