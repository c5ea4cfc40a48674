//! An entry is the key `staunch:cache:{NAME:KEY}`, and its lease is that with `:lease` added. Its
//! doubt is `staunch:cache-doubt:{NAME:KEY}`, which a `clear` leaves.
//! A message is its sender's 16 bytes, then `K` and a key, or `A` for all keys.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use staunch_breaker::Circuit;
use staunch_core::{Class, events::Emitter};
use staunch_redis::{
    ErrorKind, Redis, Script, Step,
    driver::{Cmd, FromRedisValue, cmd},
    key,
};
use staunch_store::lease::Owner;
use tokio::time::Instant;

use super::runs::{Run, Runs, Seen};
use crate::{
    StoreError, doubt,
    entry::Stamp,
    filter::Filter,
    shared::{Claim, Fill, Key, SharedTier, Urgency},
};

// While a key's slot moves, it is loaded without a lease and not stored.
static CLAIM: Script = Script::new(3, concat!(include_str!("run.lua"), include_str!("claim.lua")))
    .without_waiting_for_moves();
static FILL: Script = Script::new(2, concat!(include_str!("run.lua"), include_str!("fill.lua")))
    .without_waiting_for_moves();
static DOUBT: Script = Script::new(1, include_str!("doubt.lua")).even_when_full();
static HOLD: Script = Script::new(1, include_str!("hold.lua"));
static INVALIDATE: Script =
    Script::new(2, include_str!("invalidate.lua")).without_waiting_for_moves();

pub(super) const ONE_KEY: u8 = b'K';
const ALL_KEYS: u8 = b'A';
/// The short timeout is for this many keys. A larger batch gets a multiple of it.
const KEYS_PER_TIMEOUT: usize = 500;

type KeyOf = fn(&RedisTier, &str) -> String;
type Replies<T> = Vec<Result<T, staunch_redis::Error>>;

pub(super) struct RedisTier {
    pub redis: Redis,
    pub circuit: Circuit,
    pub events: Emitter,
    pub channel: String,
    pub filter: String,
    pub writes: String,
    pub runs: Runs,
    /// Tells this cache's own messages from the others'.
    pub sender: Owner,
    pub timeout: Duration,
    pub lease: Duration,
    pub replicas: usize,
}

impl RedisTier {
    fn entry_key(&self, of: &str) -> String {
        key("cache", &[self.events.name(), of], &[])
    }

    fn lease_key(&self, of: &str) -> String {
        key("cache", &[self.events.name(), of], &["lease"])
    }

    fn doubt_key(&self, of: &str) -> String {
        key("cache-doubt", &[self.events.name(), of], &[])
    }

    fn step(&self, script: &'static Script, key: &str) -> Step<'_> {
        self.redis.step(script).arg(self.entry_key(key)).arg(self.lease_key(key))
    }

    fn message(&self, kind: u8, key: &str) -> Vec<u8> {
        [&self.sender.0[..], &[kind], key.as_bytes()].concat()
    }

    /// Makes a call about `keys` keys through the breaker, within the timeout. `failure` finds the
    /// error, if any, in its outcome.
    async fn guard<T>(
        &self,
        urgency: Urgency,
        keys: usize,
        call: impl Future<Output = T>,
        failure: impl FnOnce(&T) -> Option<&staunch_redis::Error>,
    ) -> Result<T, StoreError> {
        let permit = (urgency == Urgency::Guarded).then(|| self.circuit.permit());
        let permit =
            permit.transpose().map_err(|open| StoreError::not_sent(format!("Redis: {open}")))?;
        let limit = self.timeout * (1 + keys / KEYS_PER_TIMEOUT) as u32;
        let outcome = tokio::time::timeout(limit, call).await;
        // A full server still serves hits, and one bad key says nothing of the others.
        if let Some(permit) = permit {
            match outcome
                .as_ref()
                .map(|outcome| failure(outcome).filter(|error| !is_refusal(error)))
            {
                Ok(None) => permit.success(),
                Ok(Some(_)) | Err(_) => permit.failure(&Class::Uncertain),
            }
        }
        outcome.map_err(|_| StoreError::TimedOut)
    }

    pub async fn run<T: FromRedisValue>(
        &self,
        urgency: Urgency,
        keys: usize,
        steps: Vec<Step<'_>>,
    ) -> Result<Replies<T>, StoreError> {
        if steps.is_empty() {
            return Ok(Vec::new());
        }
        let call = Step::run_all(steps);
        self.guard(urgency, keys, call, |replies| replies.iter().find_map(|r| r.as_ref().err()))
            .await
    }

    /// Runs steps that must all succeed.
    pub async fn execute(
        &self,
        urgency: Urgency,
        keys: usize,
        steps: Vec<Step<'_>>,
    ) -> Result<(), StoreError> {
        let replies: Replies<()> = self.run(urgency, keys, steps).await?;
        replies.into_iter().collect::<Result<(), _>>().map_err(StoreError::from)
    }

    /// Runs a step for each key, and gives `None` for those that failed.
    async fn attempt<T: FromRedisValue>(
        &self,
        operation: &'static str,
        steps: Vec<Step<'_>>,
    ) -> Vec<Option<T>> {
        let count = steps.len();
        let replies = self.run(Urgency::Guarded, count, steps).await.unwrap_or_default();
        // An outage is reported once, by the breaker. A refusal would otherwise go unseen.
        if let Some(error) =
            replies.iter().filter_map(|it| it.as_ref().err()).find(|it| is_refusal(it))
        {
            self.events.store_failed(operation, error);
        }
        let mut replies: Vec<_> = replies.into_iter().map(Result::ok).collect();
        replies.resize_with(count, || None);
        replies
    }

    async fn hold(&self, owner: Owner, keys: &[Key], length: Duration) -> Result<(), StoreError> {
        let hold = |key: &Key| {
            self.redis.step(&HOLD).arg(self.lease_key(key)).arg(&owner.0[..]).arg(millis(length))
        };
        self.execute(Urgency::Guarded, keys.len(), keys.iter().map(hold).collect()).await
    }

    /// Removes each key's entry and lease and publishes its message, in one trip with the steps `more`.
    async fn remove(
        &self,
        keys: Vec<(&str, Vec<u8>)>,
        more: impl IntoIterator<Item = Step<'_>>,
        urgency: Urgency,
    ) -> Result<(), StoreError> {
        let steps = |first: KeyOf, second: KeyOf| -> Vec<_> {
            let step = |(key, message): &(&str, Vec<u8>)| {
                let step =
                    self.redis.step(&INVALIDATE).arg(first(self, key)).arg(second(self, key));
                step.arg(&self.channel).arg(message).wait_for_replicas(self.replicas)
            };
            keys.iter().map(step).collect()
        };
        let (entry, lease): (KeyOf, KeyOf) = (Self::entry_key, Self::lease_key);
        let mut all = steps(entry, lease);
        all.extend(more.into_iter().map(|step| step.wait_for_replicas(self.replicas)));
        let mut is_moving = false;
        for reply in self.run::<()>(urgency, keys.len(), all).await? {
            match reply {
                Err(error) if error.is_slot_moving() => is_moving = true,
                reply => reply?,
            }
        }
        if is_moving {
            // One key at a time, and the lease first, so that no old load can fill the entry again.
            self.execute(urgency, keys.len(), steps(lease, lease)).await?;
            self.execute(urgency, keys.len(), steps(entry, entry)).await?;
        }
        Ok(())
    }

    /// Removes the entries and leases that exist throughout.
    async fn sweep(&self) -> Result<(), staunch_redis::Error> {
        let prefix = key("cache", &[self.events.name()], &[]).replace('}', ":");
        let mut cursor = None;
        loop {
            let page = self.redis.scan(&prefix, cursor.as_deref(), 1000).await?;
            let unlinks: Vec<Cmd> =
                page.keys.iter().map(|key| cmd("UNLINK").arg(key).take()).collect();
            try_join_all(unlinks.iter().map(|unlink| self.redis.command::<()>(unlink))).await?;
            cursor = page.next;
            if cursor.is_none() {
                return Ok(());
            }
        }
    }
}

fn is_refusal(error: &staunch_redis::Error) -> bool {
    error.is_slot_moving()
        || matches!(
            error.kind(),
            ErrorKind::OutOfMemory | ErrorKind::Server | ErrorKind::NotReplicated
        )
}

fn without_run(mut stored: Vec<u8>) -> Vec<u8> {
    stored.truncate(stored.len() - size_of::<Run>());
    stored
}

fn millis(time: Duration) -> u64 {
    time.as_millis() as u64
}

#[async_trait]
impl SharedTier for RedisTier {
    async fn get(&self, keys: &[&str]) -> Result<Vec<Option<Vec<u8>>>, StoreError> {
        let connections = self.redis.connections();
        let runs = self.runs.current(connections);
        if runs.is_empty() {
            return Ok(Vec::new());
        }
        let mut get = Cmd::with_capacity(keys.len() + 1, keys.len() * 64);
        // A list costs more to write and to parse than its one element.
        get.arg(if keys.len() == 1 { "GET" } else { "MGET" });
        keys.iter().for_each(|key| _ = get.arg(self.entry_key(key)));
        let call = async {
            match keys.len() {
                1 => self.redis.pipelined(get).await.map(|stored| vec![stored]),
                // The Cluster client splits an MGET by slot, but a single endpoint may refuse it.
                _ if self.redis.is_sharded() && !self.redis.is_cluster() => {
                    let each = |key: &&str| self.redis.pipelined(Cmd::get(self.entry_key(key)));
                    try_join_all(keys.iter().map(each)).await
                }
                _ => self.redis.pipelined(get).await,
            }
        };
        let got = self.guard(Urgency::Guarded, keys.len(), call, |got| got.as_ref().err()).await?;
        let runs = if self.redis.connections() == connections { &runs[..] } else { &[] };
        let if_current = |stored: Option<Vec<u8>>| {
            stored
                .filter(|it| it.last_chunk().is_some_and(|run| runs.contains(run)))
                .map(without_run)
        };
        Ok(got?.into_iter().map(if_current).collect())
    }

    async fn claim(&self, owner: Owner, keys: &[(Key, Option<Stamp>)], shares: bool) -> Vec<Claim> {
        let claim = |(key, unwanted): &(Key, Option<Stamp>)| {
            let unwanted = unwanted.as_ref().map_or(&[][..], |stamp| &stamp.0);
            let step = self.step(&CLAIM, key).arg(self.doubt_key(key)).arg(&owner.0[..]);
            step.arg(millis(self.lease)).arg(unwanted).arg(u8::from(shares))
        };
        let (at, connections) = (Instant::now(), self.redis.connections());
        let read = |reply: Option<(String, Vec<u8>, i64)>| {
            let Some((answer, bytes, doubt_left)) = reply else { return Claim::Unknown };
            let Some(&run) = bytes.last_chunk() else { return Claim::Busy };
            self.runs.note(Seen { run, at, connections });
            if answer == "found" {
                return Claim::Found(without_run(bytes));
            }
            let left = u64::try_from(doubt_left).ok().map(Duration::from_millis);
            Claim::Won {
                token: bytes,
                doubt_age: left.map(|left| doubt::LASTS.saturating_sub(left)),
            }
        };
        self.attempt("claim", keys.iter().map(claim).collect())
            .await
            .into_iter()
            .map(read)
            .collect()
    }

    async fn note_doubts(
        &self,
        doubts: &[(&Key, Duration)],
        urgency: Urgency,
    ) -> Result<(), StoreError> {
        let note = |(key, age): &(&Key, Duration)| {
            self.redis.step(&DOUBT).arg(self.doubt_key(key)).arg(millis(doubt::LASTS - *age).max(1))
        };
        self.execute(urgency, doubts.len(), doubts.iter().map(note).collect()).await
    }

    async fn renew(&self, owner: Owner, keys: &[Key]) -> Result<(), StoreError> {
        self.hold(owner, keys, self.lease).await
    }

    async fn release(&self, owner: Owner, keys: &[Key]) {
        // If this fails, the leases run out.
        let _ = self.hold(owner, keys, Duration::ZERO).await;
    }

    async fn fill(&self, fills: &[Fill<'_>]) -> Vec<Option<bool>> {
        let fill = |fill: &Fill<'_>| {
            self.step(&FILL, fill.key).arg(fill.token).arg(fill.stored).arg(millis(fill.ttl).max(1))
        };
        self.attempt("fill", fills.iter().map(fill).collect()).await
    }

    async fn invalidate(&self, keys: &[Key], urgency: Urgency) -> Result<(), StoreError> {
        for keys in keys.chunks(KEYS_PER_TIMEOUT) {
            let messages = keys.iter().map(|key| (&**key, self.message(ONE_KEY, key)));
            // Even without a filter of its own, as another process may have built one.
            self.remove(messages.collect(), self.additions(keys), urgency).await?;
        }
        Ok(())
    }

    async fn clear(&self) -> Result<(), StoreError> {
        self.discard().await?;
        // During the first sweep an old lease can still become an entry behind the cursor.
        self.sweep().await.map_err(StoreError::from)?;
        self.sweep().await.map_err(StoreError::from)?;
        self.remove(vec![("", self.message(ALL_KEYS, ""))], None, Urgency::Insistent).await
    }
}
