//! A record's bytes, and the replies of the scripts.

use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;
use staunch_redis::driver::{RedisWrite, ToRedisArgs, Value};

use crate::{
    Fingerprint,
    store::{Action, Payload, Record, Reply, State, Step, Token},
};

pub(super) const FORMAT: u8 = 1;
/// The format of a pending record that has a detail.
const WITH_DETAIL: u8 = 2;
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
        let (Self(step), mut digits) = (self, itoa::Buffer::new());
        let window = digits.format(millis(step.window)).as_bytes();
        let (head, tail): (_, [&[u8]; 3]) = match (&step.action, step.new_detail()) {
            (Action::Complete(Payload::Value(bytes)), _) => ([FORMAT, VALUE], [bytes, b"", b""]),
            (Action::Complete(Payload::Unstorable(why)), _) => {
                ([FORMAT, UNSTORABLE], [why.as_bytes(), b"", b""])
            }
            (_, []) => ([FORMAT, PENDING], [window, b"", b""]),
            (_, detail) => ([WITH_DETAIL, PENDING], [window, b" ", detail]),
        };
        Joined([&head, &step.owner.0, step.fingerprint.digest(), tail[0], tail[1], tail[2]])
            .write_redis_args(out);
    }
}

fn decode(stored: Vec<u8>, ttl: Option<i64>) -> Option<Record> {
    let stored = Bytes::from(stored);
    let (&[format, state], rest) = stored.split_first_chunk()?;
    let (owner, rest) = rest.split_first_chunk()?;
    let (fingerprint, tail) = rest.split_first_chunk()?;
    let (tail, detail) = match (format, state) {
        (FORMAT, _) => (tail, Bytes::new()),
        (WITH_DETAIL, PENDING) => {
            let space = memchr::memchr(b' ', tail)?;
            (&tail[..space], stored.slice_ref(&tail[space + 1..]))
        }
        _ => return None,
    };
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
        detail,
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
