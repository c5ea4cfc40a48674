//! A record's bytes, and the replies of the scripts.

use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;
use staunch_redis::driver::{RedisWrite, ToRedisArgs, Value};

use crate::Fingerprint;
use crate::store::{Action, Payload, Record, Reply, State, Step, Token};

pub(super) const FORMAT: u8 = 1;
pub(super) const PENDING: u8 = b'p';
const VALUE: u8 = b'v';
const UNSTORABLE: u8 = b'u';

pub(super) fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

/// Joins the parts of an argument, on the stack unless they are large.
pub(super) struct Joined<'a, const N: usize>(pub [&'a [u8]; N]);

impl<const N: usize> ToRedisArgs for Joined<'_, N> {
    fn write_redis_args<W: RedisWrite + ?Sized>(&self, out: &mut W) {
        let mut joined =
            SmallVec::<[u8; 512]>::with_capacity(self.0.iter().map(|part| part.len()).sum());
        self.0.iter().for_each(|part| joined.extend_from_slice(part));
        out.write_arg(&joined);
    }
}

/// The record that a step would write. The layout is described at the head of record.lua.
pub(super) struct Encoded<'a>(pub &'a Step);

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

pub(super) fn reply(value: Value) -> Option<Reply> {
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
