//! The index of pending records, which spares a listing of doubts from reading every record.
//!
//! On one server, the script that writes a record keeps the index too. Where keys are sharded it
//! cannot, and the index gets a step of its own. That step may fail, and the first release kept no
//! index at all. So once an hour, and after such a failure, a listing scans the records and adds what
//! the index lacks.

use std::{collections::HashSet, future::pending, sync::Arc, time::Duration};

use futures_util::future::{FutureExt, maybe_done, try_join_all};
use parking_lot::Mutex;
use staunch_redis::{
    Redis, Script,
    driver::{Cmd, Value, cmd},
    starts_with,
};
use tokio::time::{sleep, timeout};

use super::{
    RECORDS,
    encoding::{Joined, reply},
    ttl_after,
};
use crate::store::{Action, Page, Record, RecordId, Reply, State, Step, StoreError, Token};

pub(super) const INDEX: &str = "staunch:pending";
/// With a prefix of IDs added, this key is empty while the last scan of that prefix is recent.
/// During a scan it is not empty, so that the scan can tell if it is deleted meanwhile.
const SCANNED: &str = "staunch:pending:scanned:";
const SCAN_EVERY: Duration = Duration::from_secs(3600);
/// How much longer than for its record a step waits for its entry. The index's node may be down while the record's is up.
const PATIENCE: Duration = Duration::from_millis(250);
/// Keys that one SCAN looks at, and how many SCANs one page may take.
const SCAN_COUNT: usize = 1000;
const SCANS_PER_PAGE: usize = 20;

static NOTE: Script =
    Script::new(1, concat!(include_str!("index.lua"), "return note, write_index")).even_when_full();
static IF_PENDING: Script = Script::new(1, include_str!("pending.lua"));

fn note<'a>(
    redis: &'a Redis,
    id: &RecordId,
    owner: Token,
    ttl: Option<u64>,
) -> staunch_redis::Step<'a> {
    let member = Joined([RECORDS.as_bytes(), id.as_str().as_bytes(), &owner.0]);
    redis.step(&NOTE).arg(INDEX).arg(member).arg(ttl.map(|it| it.to_string()).unwrap_or_default())
}

/// The prefixes of IDs whose entries may be missing, until a scan has been asked for.
#[derive(Debug, Default)]
pub(super) struct Gaps(Mutex<HashSet<String>>);

impl Gaps {
    fn report(self: &Arc<Self>, redis: &Redis, id: &RecordId) {
        let prefix = id.as_str().split_inclusive(':').next().unwrap_or_default().to_owned();
        if !self.0.lock().insert(prefix.clone()) {
            return;
        }
        let (gaps, redis) = (Arc::downgrade(self), redis.clone());
        tokio::spawn(async move {
            loop {
                sleep(Duration::from_secs(1)).await;
                let Some(gaps) = gaps.upgrade() else { return };
                gaps.0.lock().remove(&prefix);
                let asked = redis.command::<()>(&Cmd::del([SCANNED, &prefix].concat())).await;
                // If it is there again, a later report has started another task.
                if asked.is_ok() || !gaps.0.lock().insert(prefix.clone()) {
                    return;
                }
            }
        });
    }
}

/// Keeps the index beside `apply`, which does `step` on a sharded deployment. An entry is added at
/// the same time as its record is written, and removed only afterwards.
pub(super) async fn keep_beside(
    (redis, gaps): (&Redis, &Arc<Gaps>),
    (id, step): (&RecordId, &Step),
    apply: impl Future<Output = Result<Reply, StoreError>>,
) -> Result<Reply, StoreError> {
    let remove = |owner| note(redis, id, owner, None);
    let lease = match step.action {
        Action::Read => return apply.await,
        Action::Complete(_) | Action::Release => {
            return apply.await.inspect(|_| remove(step.owner).send_and_forget());
        }
        Action::Reopen { .. } => Duration::ZERO,
        Action::Claim { lease } | Action::Renew { lease } | Action::TakeOver { lease, .. } => lease,
    };
    let (owner, ttl) = (step.owner, Some(ttl_after(lease, step)));
    let (own_redis, gaps, own_id) = (redis.clone(), gaps.clone(), id.clone());
    let mut add = Box::pin(maybe_done(async move {
        let added = note(&own_redis, &own_id, owner, ttl).run::<()>().await;
        added.inspect_err(|_| gaps.report(&own_redis, &own_id))
    }));
    let reply = tokio::select! {
        biased;
        never = add.as_mut().then(|()| pending()) => never,
        reply = apply => reply,
    };
    let _ = timeout(PATIENCE, add.as_mut()).await;
    let added = add.as_mut().take_output();
    if added.is_none() {
        tokio::spawn(add);
    }
    let was_refused = added.is_some_and(|it| it.is_err_and(|error| !error.may_have_applied()));
    match (&reply, &step.action) {
        (Ok(Reply::Applied), Action::TakeOver { from, .. }) => remove(*from).send_and_forget(),
        (Ok(Reply::Applied), _) => {}
        _ if was_refused => {}
        (Ok(Reply::Refused(Some(Record { state: State::Done(_), .. }))), _) => {
            remove(step.owner).send_and_forget();
        }
        // This owner may ask again, and a removal that came late would take its new entry.
        (Ok(Reply::Refused(_)), _) => _ = timeout(PATIENCE, remove(step.owner).run::<()>()).await,
        (Err(error), Action::Claim { .. }) if !error.may_have_applied() => {
            remove(step.owner).send_and_forget()
        }
        (Err(_), _) => {}
    }
    reply
}

/// A cursor is `i` and a place in the index, or `s` and a place in a scan of the records.
pub(super) async fn in_doubt(
    redis: &Redis,
    prefix: &str,
    cursor: Option<&str>,
    limit: usize,
) -> Result<Page<(RecordId, Record)>, StoreError> {
    let (scanned, keys) = ([SCANNED, prefix].concat(), [RECORDS, prefix].concat());
    let (is_scan, mut place) = match cursor.map(|it| (it.strip_prefix('s'), it.strip_prefix('i'))) {
        None => (begin_scan_if_due(redis, &scanned).await?, None),
        Some((None, None)) => {
            return Err(StoreError::not_sent("this cursor is not from this listing"));
        }
        Some((scan, index)) => (scan.is_some(), scan.or(index).map(str::to_owned)),
    };
    let (mut items, count) = (Vec::new(), limit.clamp(100, SCAN_COUNT));
    for _ in 0..SCANS_PER_PAGE {
        let found;
        (found, place) = match is_scan {
            true => {
                redis.scan(&keys, place.as_deref(), count).await.map(|it| (it.keys, it.next))?
            }
            false => read_index(redis, &keys, place.as_deref(), count).await?,
        };
        let records = found.iter().map(|key| if_in_doubt(redis, key, is_scan));
        items.extend(try_join_all(records).await?.into_iter().flatten());
        if place.is_none() || items.len() >= limit {
            break;
        }
    }
    if is_scan && place.is_none() {
        // If this is refused, the next listing scans again.
        let mut done = cmd("SET");
        done.arg(scanned).arg("").arg("XX").arg("EX").arg(SCAN_EVERY.as_secs());
        let _ = redis.command::<()>(&done).await;
    }
    let kind = if is_scan { 's' } else { 'i' };
    Ok(Page { items, next: place.map(|place| format!("{kind}{place}")) })
}

async fn begin_scan_if_due(redis: &Redis, scanned: &str) -> Result<bool, StoreError> {
    let is_due = redis.command::<Option<String>>(&Cmd::get(scanned)).await?.as_deref() != Some("");
    if is_due {
        let _ = redis.command::<()>(&Cmd::set_ex(scanned, "scanning", SCAN_EVERY.as_secs())).await;
    }
    Ok(is_due)
}

/// The keys of about `count` entries, and the place to go on from.
async fn read_index(
    redis: &Redis,
    prefix: &str,
    place: Option<&str>,
    count: usize,
) -> Result<(Vec<String>, Option<String>), StoreError> {
    let mut scan = cmd("ZSCAN");
    scan.arg(INDEX).arg(place.unwrap_or("0")).arg("MATCH").arg(starts_with(prefix));
    let (next, entries): (String, Vec<(Vec<u8>, f64)>) =
        redis.command(scan.arg("COUNT").arg(count)).await?;
    let key = |(member, _): &(Vec<u8>, _)| {
        let (key, _owner) = member.split_last_chunk::<{ size_of::<Token>() }>()?;
        String::from_utf8(key.to_vec()).ok()
    };
    let mut keys: Vec<_> = entries.iter().filter_map(key).collect();
    keys.sort();
    keys.dedup();
    Ok((keys, Some(next).filter(|next| next != "0")))
}

/// Reads a record without fetching the result of a done one.
async fn if_in_doubt(
    redis: &Redis,
    key: &str,
    add_if_pending: bool,
) -> Result<Option<(RecordId, Record)>, StoreError> {
    let found: Value = redis.step(&IF_PENDING).arg(key).run().await?;
    let ttl = if let Some([_, Value::Int(ttl)]) = found.as_sequence() { *ttl } else { 0 };
    let (Some(Reply::Refused(Some(record))), Some(id)) = (reply(found), key.strip_prefix(RECORDS))
    else {
        return Ok(None);
    };
    if add_if_pending {
        note(redis, &id.into(), record.owner, Some(ttl.unsigned_abs())).run::<()>().await?;
    }
    Ok(matches!(record.state, State::InDoubt { .. }).then(|| (id.into(), record)))
}
