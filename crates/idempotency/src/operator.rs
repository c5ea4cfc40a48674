//! What an operator can see and settle.

use std::{convert::Infallible, time::Duration};

use futures_util::future::join_all;
use serde::{Serialize, de::DeserializeOwned};
use staunch_core::events::What;
use staunch_store::watch::keep_reading;

use crate::{
    Call, Doubt, DoubtCause, Error, Idempotency, Key, Recovery, Store, StoreError,
    codec::{Codec, CodecError},
    detail::Detail,
    ownership::Ownership,
    store::{Action, Page, Payload, Reply, State, Step, Token},
};

const LARGEST_PAGE: usize = 10_000;

/// What [`Idempotency::inspect`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inspection {
    /// The key with the fingerprint of the request that made the record.
    pub key: Key,
    /// Where the record stands.
    pub status: Status,
}

/// Where a record stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Its owner's lease is live.
    Running,
    /// Its work may or may not have had its effect.
    InDoubt(Doubt),
    /// Its result is stored.
    Done {
        /// The size of the result.
        bytes: usize,
    },
    /// Its work finished, and the result could not be stored.
    Unreplayable(CodecError),
}

impl Idempotency {
    /// Looks at a record without changing it. For a key made once per ID any request will do, so
    /// the ID is all that an operator needs.
    pub async fn inspect(&self, key: &Key) -> Result<Option<Inspection>, Error> {
        let id = self.record_id(key)?;
        let Reply::Refused(Some(record)) = self.apply(&id, &Step::read()).await? else {
            return Ok(None);
        };
        let key = id.key(record.fingerprint).ok_or(StoreError::Unreadable)?;
        let status = match record.state {
            State::Running => Status::Running,
            State::InDoubt { .. } => {
                Status::InDoubt(Doubt::of(&id, &record).ok_or(StoreError::Unreadable)?)
            }
            State::Done(Payload::Value(value)) => Status::Done { bytes: value.len() },
            State::Done(Payload::Unstorable(reason)) => {
                Status::Unreplayable(CodecError::new(reason))
            }
        };
        Ok(Some(Inspection { key, status }))
    }

    /// One page of about `limit` records in doubt. Pass `None`, then each page's `next`, until
    /// that is `None`. On Redis a page may be empty, or repeat a record.
    pub async fn in_doubt(&self, cursor: Option<&str>, limit: usize) -> Result<Page<Doubt>, Error> {
        self.doubts_under(&self.0.prefix, cursor, limit).await
    }

    /// As [`in_doubt`](Self::in_doubt), for every name in `store`.
    pub async fn all_in_doubt(
        store: impl Store,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<Doubt>, Error> {
        Self::new("all", store).doubts_under("", cursor, limit).await
    }

    /// Keeps the gauges `staunch_doubts` and `staunch_doubts_oldest_seconds` true, by reading the
    /// store every 15 s. Spawn it.
    pub async fn keep_gauges(self) -> Infallible {
        keep_reading(|| async {
            match self.count_doubts().await {
                Ok((count, oldest)) => {
                    self.0.events.set_gauge(("doubts", None), count as f64);
                    self.0.events.set_gauge(("doubts_oldest_seconds", None), oldest.as_secs_f64());
                }
                Err(error) => self.0.events.store_failed("gauges", error),
            }
        })
        .await
    }

    async fn count_doubts(&self) -> Result<(usize, Duration), Error> {
        let (mut count, mut oldest, mut cursor) = (0, Duration::ZERO, None);
        loop {
            let page = self.in_doubt(cursor.as_deref(), 1000).await?;
            count += page.items.len();
            oldest = page.items.iter().map(Doubt::age).fold(oldest, Duration::max);
            cursor = page.next;
            if cursor.is_none() {
                return Ok((count, oldest));
            }
        }
    }

    async fn doubts_under(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<Doubt>, Error> {
        let page = self.0.store.in_doubt(prefix, cursor, limit.clamp(1, LARGEST_PAGE));
        let page = tokio::time::timeout(self.0.settings.store_timeout, page).await;
        let page = page.unwrap_or(Err(StoreError::TimedOut))?;
        let doubts = page.items.iter().filter_map(|(id, record)| Doubt::of(id, record));
        Ok(Page { items: doubts.collect(), next: page.next })
    }

    /// Settles a record in doubt: stores the result that was found, or frees the key. There is no
    /// settling delay. If the record has changed since `doubt` was read, the answer may be stale:
    /// the record is left alone, with [`Error::NotInDoubt`].
    pub async fn resolve<T>(&self, doubt: &Doubt, answer: Recovery<T>) -> Result<(), Error>
    where
        T: Serialize + DeserializeOwned,
    {
        self.call().resolve(doubt, answer).await
    }

    /// Frees the key of every record in doubt in which staunch [saw no effect](Doubt::saw_no_effect),
    /// and says how many there were. Use it only if the work has all its effects through staunch.
    pub async fn free_doubts_without_effects(&self) -> Result<u64, Error> {
        let (mut freed, mut cursor) = (0, None);
        loop {
            let page = self.in_doubt(cursor.as_deref(), 100).await?;
            let harmless = page.items.iter().filter(|doubt| doubt.saw_no_effect());
            for outcome in
                join_all(harmless.map(|it| self.resolve::<()>(it, Recovery::NeverHappened))).await
            {
                match outcome {
                    Ok(()) => freed += 1,
                    Err(Error::NotInDoubt) => {}
                    Err(error) => return Err(error),
                }
            }
            cursor = page.next;
            if cursor.is_none() {
                return Ok(freed);
            }
        }
    }

    /// Puts a done record back in doubt, so that it can be [resolved](Self::resolve) again, as after
    /// a result of the wrong type. No work and no hook runs in between. Gives the doubt, or `None` if there
    /// is no record.
    ///
    /// # Errors
    /// [`Error::InProgress`] if the work is running, or the store's.
    pub async fn reopen(&self, key: &Key) -> Result<Option<Doubt>, Error> {
        let id = self.record_id(key)?;
        loop {
            let Reply::Refused(Some(record)) = self.apply(&id, &Step::read()).await? else {
                return Ok(None);
            };
            match record.state {
                State::Running => return Err(Error::InProgress),
                State::InDoubt { .. } => return Ok(Doubt::of(&id, &record)),
                State::Done(_) => {}
            }
            let (action, window) =
                (Action::Reopen { from: record.owner }, self.0.settings.doubt_window());
            let detail = Detail { cause: DoubtCause::Reopened, ..Detail::default() }.write();
            let step =
                Step { detail, ..Step::new(Token::random(), record.fingerprint, window, action) };
            if self.apply(&id, &step).await? != Reply::Applied {
                return Err(Error::NotInDoubt);
            }
        }
    }

    /// Removes a record that is done or in doubt, so that **its work can run again**. Says whether
    /// there was one. The records of its [steps](Self::step) stay.
    ///
    /// # Errors
    /// As for [`reopen`](Self::reopen).
    pub async fn forget(&self, key: &Key) -> Result<bool, Error> {
        let Some(doubt) = self.reopen(key).await? else { return Ok(false) };
        self.call().settle::<()>(&doubt, Recovery::NeverHappened, "forgotten").await.map(|()| true)
    }

    /// The [`downstream_key`](crate::Claim::downstream_key) that work under this key is given.
    pub fn downstream_key(&self, key: &Key) -> Result<String, Error> {
        Ok(self.record_id(key)?.downstream_key())
    }
}

impl<J, R, C> Call<J, R, C> {
    /// [`Idempotency::resolve`] with this call's codec.
    pub async fn resolve<T>(self, doubt: &Doubt, answer: Recovery<T>) -> Result<(), Error>
    where
        C: Codec<T>,
    {
        self.settle(doubt, answer, "resolved").await
    }

    /// `how` is for the event.
    pub(crate) async fn settle<T>(
        &self,
        doubt: &Doubt,
        answer: Recovery<T>,
        how: &'static str,
    ) -> Result<(), Error>
    where
        C: Codec<T>,
    {
        let idempotency = &self.idempotency;
        let action = match answer {
            Recovery::Found(value) => match idempotency.encode(&doubt.id, &self.codec, &value) {
                Payload::Unstorable(reason) => {
                    return Err(Error::Unreplayable(CodecError::new(reason)));
                }
                payload => Action::Complete(payload),
            },
            Recovery::NeverHappened => Action::Release,
            Recovery::Unknown => return Ok(()),
        };
        let Doubt { key, owner, age, .. } = doubt;
        let mut bid =
            Ownership::new(idempotency.clone(), idempotency.record_id(key)?, key.fingerprint());
        if !bid.take_over(*owner, *age).await? {
            return Err(Error::NotInDoubt);
        }
        let completes = matches!(action, Action::Complete(_));
        // A release that was sent twice is refused the second time.
        if bid.finish(action).await? != Reply::Applied && completes {
            return Err(Error::NotInDoubt);
        }
        idempotency.emit_about(&doubt.id, What::Settled { how });
        Ok(())
    }
}
