//! The store on Redis or Valkey.

mod encoding;
mod index;
mod machine;

use std::{sync::Arc, time::Duration};

use staunch_redis::{
    ErrorKind, EvictionWatch, Forgetful, Redis, Script,
    driver::{Cmd, Value},
};

use self::encoding::{Encoded, Joined, PENDING, millis, reply};
use crate::store::{Action, Page, Record, RecordId, Reply, Step, Store, StoreError, async_trait};

const SOURCE: &str = concat!(include_str!("index.lua"), include_str!("record.lua"));
/// When memory is full, new keys are refused, and work that has begun is still recorded.
static CLAIM: Script = Script::new(2, SOURCE);
static FINISH: Script = Script::new(2, SOURCE).even_when_full();
const RECORDS: &str = "staunch:idem:";

/// Keeps records, and the states of state machines, in Redis 7 or Valkey. Clones share the
/// connection, and steps that wait at the same moment share a script call.
#[derive(Clone, Debug)]
pub struct RedisStore {
    redis: Redis,
    replicas: usize,
    /// `None` if the user accepts a server that forgets.
    eviction: Option<EvictionWatch>,
    gaps: Arc<index::Gaps>,
}

/// Why a [`RedisStore`] cannot be made.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RedisConnectError {
    /// The URL is wrong, or the server cannot be reached.
    #[error(transparent)]
    Redis(#[from] staunch_redis::Error),
    /// The server would forget records, and the work would then run again.
    #[error(
        "{0}. A forgotten record lets its work run again. To accept that, use \
         `RedisStore::allow_forgetful(Redis::connect(url).await?)`"
    )]
    Forgetful(Forgetful),
}

impl RedisStore {
    /// Connects to one server, a Cluster or Sentinels, by a URL that [`Redis::connect`] takes. It
    /// refuses a server that evicts keys, or has no append-only file. If the server begins to
    /// evict later, new keys are refused until it stops.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, RedisConnectError> {
        Self::new(Redis::connect(url).await?).await
    }

    /// Like [`connect`](Self::connect), on a handle that you share or that wraps your own
    /// connection.
    pub async fn new(redis: Redis) -> Result<Self, RedisConnectError> {
        Self::checked(redis, |_| false).await
    }

    /// Like [`new`](Self::new), but takes a primary with a replica and no append-only file. Use it
    /// only where a primary that dies is always replaced by its replica, and never restarted empty.
    pub async fn with_managed_failover(redis: Redis) -> Result<Self, RedisConnectError> {
        Self::checked(redis, |why| matches!(why, Forgetful::OnlyReplicated { .. })).await
    }

    async fn checked(
        redis: Redis,
        accepts: fn(&Forgetful) -> bool,
    ) -> Result<Self, RedisConnectError> {
        let reason = match redis.why_forgetful().await {
            Err(error) if error.kind() == ErrorKind::Forbidden => {
                tracing::warn!(
                    "this Redis user may not run INFO, so staunch cannot check that the server has \
                     an append-only file and does not evict keys"
                );
                return Ok(Self::allow_forgetful(redis));
            }
            reason => reason?,
        };
        match reason.filter(|why| !accepts(why)) {
            Some(reason) => Err(RedisConnectError::Forgetful(reason)),
            None => Ok(Self {
                eviction: Some(EvictionWatch::not_evicting(&redis)),
                ..Self::allow_forgetful(redis)
            }),
        }
    }

    /// Takes any server. Work runs again if the server loses its record.
    pub fn allow_forgetful(redis: Redis) -> Self {
        Self { redis, replicas: 0, eviction: None, gaps: Arc::default() }
    }

    /// Counts a claim, a result or a move as written only once this many replicas have it, so
    /// that a failover to one of them does not lose it.
    #[must_use]
    pub fn wait_for_replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// Does a step, and keeps `index` in the same script call if one is given.
    async fn write(
        &self,
        id: &RecordId,
        step: &Step,
        index: Option<&str>,
    ) -> Result<Reply, StoreError> {
        let with_owner;
        let (script, action, lease, replicas): (_, &[u8], _, _) = match step.action {
            Action::Claim { lease } => (&CLAIM, b"c", lease, self.replicas),
            Action::Complete(_) => (&FINISH, b"d", Duration::ZERO, self.replicas),
            Action::TakeOver { from, settled, lease } => {
                with_owner = [b"t", &from.0[..], millis(settled).to_string().as_bytes()].concat();
                (&FINISH, &with_owner, lease, self.replicas)
            }
            Action::Reopen { from } => {
                with_owner = [b"o", &from.0[..]].concat();
                (&FINISH, &with_owner, Duration::ZERO, self.replicas)
            }
            // A lost renewal would let the new primary hand live work to someone else.
            Action::Renew { lease } => (&FINISH, b"r", lease, self.replicas),
            // A lost release leaves the record in doubt, which repeats nothing.
            Action::Release => (&FINISH, b"x", Duration::ZERO, 0),
            Action::Read => (&CLAIM, b"g", Duration::ZERO, 0),
        };
        let key = Joined([RECORDS.as_bytes(), id.as_str().as_bytes()]);
        let ttl = ttl_after(lease, step);
        let mut was_sent = false;
        if action == b"c" && replicas == 0 && index.is_none() {
            // A new key and a replay need no logic, and cost the server a third less without a
            // script. In every other case this changes nothing, and the script decides.
            let mut set = Cmd::with_capacity(7, id.as_str().len() + 112);
            set.arg("SET").arg(&key).arg(Encoded(step)).arg("NX").arg("GET").arg("PX").arg(ttl);
            match self.redis.pipelined(set).await {
                Ok(Value::Nil) => return Ok(Reply::Applied),
                Ok(Value::BulkString(old)) if old.get(1) != Some(&PENDING) => {
                    return reply(Value::BulkString(old)).ok_or(StoreError::Unreadable);
                }
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error.into()),
                _ => was_sent = true,
            }
        }
        let call = self.redis.step(script).wait_for_replicas(replicas);
        let call = match index {
            Some(index) => call.arg(&key).arg(index),
            None => call.arg(&key).arg(&key),
        };
        match call.arg(action).arg(Encoded(step)).arg(ttl).run().await {
            Ok(value) => reply(value).ok_or(StoreError::Unreadable),
            // The pending record that SET met may be its own, from before a lost reply.
            Err(error) if was_sent && !error.may_have_applied() => Err(StoreError::backend(error)),
            Err(error) => Err(error.into()),
        }
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        if let (Action::Claim { .. }, Some(eviction)) = (&step.action, &self.eviction)
            && let Some(reason) = eviction.check(&self.redis).await?
        {
            // Replays go on, but no work starts whose record the server might drop.
            return match self.apply(id, &Step { action: Action::Read, ..step.clone() }).await {
                Ok(Reply::Refused(Some(record))) => Ok(Reply::Refused(Some(record))),
                _ => Err(StoreError::not_sent(reason)),
            };
        }
        self.redis.ready().await?;
        match self.redis.is_sharded() {
            true => {
                Box::pin(index::keep_beside(
                    (&self.redis, &self.gaps),
                    (id, step),
                    self.write(id, step, None),
                ))
                .await
            }
            false => self.write(id, step, Some(index::INDEX)).await,
        }
    }

    async fn in_doubt(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<(RecordId, Record)>, StoreError> {
        index::in_doubt(&self.redis, prefix, cursor, limit).await
    }
}

/// The milliseconds until a record that `step` writes with this lease expires.
fn ttl_after(lease: Duration, step: &Step) -> u64 {
    millis(lease).saturating_add(millis(step.window)).max(1)
}
