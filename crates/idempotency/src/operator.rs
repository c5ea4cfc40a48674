//! What an operator can see and settle.

use serde::Serialize;
use serde::de::DeserializeOwned;
use staunch_core::events::What;

use crate::codec::{Codec, CodecError};
use crate::ownership::Ownership;
use crate::store::{Action, Page, Payload, Reply, State, Step};
use crate::{Call, Doubt, Error, Idempotency, Key, Recovery, StoreError};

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
            State::InDoubt { age } => {
                Status::InDoubt(Doubt { id, key: key.clone(), owner: record.owner, age })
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
        let page = self.0.store.in_doubt(&self.0.prefix, cursor, limit.clamp(1, LARGEST_PAGE));
        let page = tokio::time::timeout(self.0.settings.store_timeout, page).await;
        let page = page.unwrap_or(Err(StoreError::TimedOut))?;
        let doubts = page.items.into_iter().filter_map(|(id, record)| {
            let State::InDoubt { age } = record.state else { return None };
            Some(Doubt { key: id.key(record.fingerprint)?, id, owner: record.owner, age })
        });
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
        let idempotency = self.idempotency;
        let action = match answer {
            Recovery::Found(value) => match idempotency.encode(&self.codec, &value) {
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
        idempotency.emit(What::Settled { how: "resolved" });
        Ok(())
    }
}
