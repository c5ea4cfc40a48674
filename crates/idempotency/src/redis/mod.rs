//! The store on Redis or Valkey.

mod eviction;

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use smallvec::SmallVec;
use staunch_redis::driver::{Cmd, RedisWrite, ToRedisArgs, Value};
use staunch_redis::{ErrorKind, Forgetful, Redis, Script};

use self::eviction::EvictionWatch;
use crate::Fingerprint;
use crate::machine::{MachineStore, Move, REMEMBERED_MOVES, Shift};
use crate::store::{
    Action, Page, Payload, Record, RecordId, Reply, State, Step, Store, StoreError, Token,
    async_trait,
};

/// When memory is full, new keys are refused, and work that has begun is still recorded.
static CLAIM: Script = Script::new(1, include_str!("record.lua"));
static FINISH: Script = Script::new(1, include_str!("record.lua")).even_when_full();
static IF_PENDING: Script = Script::new(1, include_str!("pending.lua"));
static SHIFT: Script = Script::new(1, include_str!("position.lua"));

const RECORDS: &str = "staunch:idem:";
const POSITIONS: &str = "staunch:state:";

const FORMAT: u8 = 1;
const PENDING: u8 = b'p';
const VALUE: u8 = b'v';
const UNSTORABLE: u8 = b'u';

/// Keys that one SCAN looks at, and how many SCANs one page may take.
const SCAN_COUNT: usize = 1000;
const SCANS_PER_PAGE: usize = 20;

/// Keeps records, and the states of state machines, in Redis 7 or Valkey. Clones share the
/// connection, and steps that wait at the same moment share a script call.
#[derive(Clone, Debug)]
pub struct RedisStore {
    redis: Redis,
    replicas: usize,
    /// `None` if the user accepts a server that forgets.
    eviction: Option<EvictionWatch>,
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
            None => Ok(Self { eviction: Some(EvictionWatch::new(&redis)), redis, replicas: 0 }),
        }
    }

    /// Takes any server. Work runs again if the server loses its record.
    pub fn allow_forgetful(redis: Redis) -> Self {
        Self { redis, replicas: 0, eviction: None }
    }

    /// Counts a claim, a result or a move as written only once this many replicas have it, so
    /// that a failover to one of them does not lose it.
    #[must_use]
    pub fn wait_for_replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// Reads a record without fetching the result of a done one.
    async fn if_in_doubt(&self, key: &str) -> Result<Option<(RecordId, Record)>, StoreError> {
        let call = self.redis.step(&IF_PENDING).arg(key);
        Ok(match reply(call.run().await?) {
            Some(Reply::Refused(Some(record @ Record { state: State::InDoubt { .. }, .. }))) => {
                key.strip_prefix(RECORDS).map(|id| (id.into(), record))
            }
            _ => None,
        })
    }
}

fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

/// Joins the parts of an argument, on the stack unless they are large.
struct Joined<'a, const N: usize>([&'a [u8]; N]);

impl<const N: usize> ToRedisArgs for Joined<'_, N> {
    fn write_redis_args<W: RedisWrite + ?Sized>(&self, out: &mut W) {
        let mut joined =
            SmallVec::<[u8; 512]>::with_capacity(self.0.iter().map(|part| part.len()).sum());
        self.0.iter().for_each(|part| joined.extend_from_slice(part));
        out.write_arg(&joined);
    }
}

/// The record that a step would write. The layout is described at the head of record.lua.
struct Encoded<'a>(&'a Step);

impl ToRedisArgs for Encoded<'_> {
    fn write_redis_args<W: RedisWrite + ?Sized>(&self, out: &mut W) {
        let (Self(step), mut window) = (self, itoa::Buffer::new());
        let (state, tail) = match &step.action {
            Action::Complete(Payload::Value(bytes)) => (VALUE, &bytes[..]),
            Action::Complete(Payload::Unstorable(reason)) => (UNSTORABLE, reason.as_bytes()),
            _ => (PENDING, window.format(millis(step.window)).as_bytes()),
        };
        Joined([&[FORMAT, state], &step.owner.0, step.fingerprint.digest(), tail])
            .write_redis_args(out);
    }
}

fn decode(stored: Vec<u8>, ttl: Option<i64>) -> Option<Record> {
    let stored = Bytes::from(stored);
    let (&[FORMAT, state], rest) = stored.split_first_chunk()? else { return None };
    let (owner, rest) = rest.split_first_chunk()?;
    let (fingerprint, tail) = rest.split_first_chunk()?;
    let state = match state {
        VALUE => State::Done(Payload::Value(stored.slice_ref(tail))),
        UNSTORABLE => State::Done(Payload::Unstorable(String::from_utf8_lossy(tail).into())),
        PENDING => {
            let window: i64 = str::from_utf8(tail).ok()?.parse().ok()?;
            let age = u64::try_from(window.checked_sub(ttl?)?).map(Duration::from_millis);
            age.map_or(State::Running, |age| State::InDoubt { age })
        }
        _ => return None,
    };
    Some(Record {
        owner: Token(*owner),
        fingerprint: Fingerprint::from_digest(*fingerprint),
        state,
    })
}

fn reply(value: Value) -> Option<Reply> {
    let record = match value {
        Value::Int(1) => return Some(Reply::Applied),
        Value::Nil => None,
        Value::BulkString(done) => Some(decode(done, None)?),
        Value::Array(pair) => match <[Value; 2]>::try_from(pair).ok()? {
            [Value::BulkString(pending), Value::Int(ttl)] => Some(decode(pending, Some(ttl))?),
            _ => return None,
        },
        _ => return None,
    };
    Some(Reply::Refused(record))
}

#[async_trait]
impl Store for RedisStore {
    async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        if let (Action::Claim { .. }, Some(eviction)) = (&step.action, &self.eviction)
            && let Some(reason) = eviction.why_unsafe(&self.redis)
        {
            // Replays go on, but no work starts whose record the server might drop.
            return match self.apply(id, &Step { action: Action::Read, ..step.clone() }).await {
                Ok(Reply::Refused(Some(record))) => Ok(Reply::Refused(Some(record))),
                _ => Err(StoreError::not_sent(reason)),
            };
        }
        let take_over;
        let (script, action, lease, replicas): (_, &[u8], _, _) = match step.action {
            Action::Claim { lease } => (&CLAIM, b"c", lease, self.replicas),
            Action::Complete(_) => (&FINISH, b"d", Duration::ZERO, self.replicas),
            Action::TakeOver { from, settled, lease } => {
                take_over = [b"t", &from.0[..], millis(settled).to_string().as_bytes()].concat();
                (&FINISH, &take_over, lease, self.replicas)
            }
            // A lost renewal would let the new primary hand live work to someone else.
            Action::Renew { lease } => (&FINISH, b"r", lease, self.replicas),
            // A lost release leaves the record in doubt, which repeats nothing.
            Action::Release => (&FINISH, b"x", Duration::ZERO, 0),
            Action::Read => (&CLAIM, b"g", Duration::ZERO, 0),
        };
        let key = Joined([RECORDS.as_bytes(), id.as_str().as_bytes()]);
        let ttl = millis(lease).saturating_add(millis(step.window)).max(1);
        let mut was_sent = false;
        if action == b"c" && replicas == 0 {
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
        match call.arg(key).arg(action).arg(Encoded(step)).arg(ttl).run().await {
            Ok(value) => reply(value).ok_or(StoreError::Unreadable),
            // The pending record that SET met may be its own, from before a lost reply.
            Err(error) if was_sent && !error.may_have_applied() => Err(StoreError::backend(error)),
            Err(error) => Err(error.into()),
        }
    }

    async fn in_doubt(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<(RecordId, Record)>, StoreError> {
        // An index of pending records would cost every call two more writes, in another slot.
        let prefix = [RECORDS, prefix].concat();
        let mut page = Page { items: Vec::new(), next: cursor.map(str::to_owned) };
        for _ in 0..SCANS_PER_PAGE {
            let count = limit.clamp(100, SCAN_COUNT);
            let found = self.redis.scan(&prefix, page.next.as_deref(), count).await?;
            let records = try_join_all(found.keys.iter().map(|key| self.if_in_doubt(key))).await?;
            page.items.extend(records.into_iter().flatten());
            page.next = found.next;
            if page.next.is_none() || page.items.len() >= limit {
                break;
            }
        }
        Ok(page)
    }
}

#[async_trait]
impl MachineStore for RedisStore {
    async fn shift(&self, key: &str, shift: &Shift<'_>) -> Result<Move, StoreError> {
        let ttl = shift.ttl.map(|ttl| millis(ttl).to_string()).unwrap_or_default();
        let call = self.redis.step(&SHIFT).wait_for_replicas(self.replicas);
        let call =
            call.arg([POSITIONS, key].concat()).arg(shift.to).arg(&shift.mover.0[..]).arg(ttl);
        let call = call.arg((REMEMBERED_MOVES - 1) * size_of::<Token>()).arg(shift.from);
        match call.run().await? {
            Value::Int(1) => Ok(Move::Applied),
            Value::Nil => Ok(Move::Refused { current: None }),
            Value::BulkString(state) if state == shift.to.as_bytes() => Ok(Move::AlreadyApplied),
            Value::BulkString(state) => {
                let state = String::from_utf8(state).map_err(|_| StoreError::Unreadable)?;
                Ok(Move::Refused { current: Some(state) })
            }
            _ => Err(StoreError::Unreadable),
        }
    }

    async fn state(&self, key: &str) -> Result<Option<String>, StoreError> {
        let get = Cmd::get([POSITIONS, key].concat());
        let state = |stored: Vec<u8>| {
            let (&[FORMAT, length], rest) = stored.split_first_chunk()? else { return None };
            String::from_utf8(rest.get(..length.into())?.to_vec()).ok()
        };
        let stored: Option<Vec<u8>> = self.redis.command(&get).await?;
        stored.map(|stored| state(stored).ok_or(StoreError::Unreadable)).transpose()
    }
}
