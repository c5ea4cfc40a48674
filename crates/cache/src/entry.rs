//! An entry in memory, and its stored form.
//!
//! Format 2 is the byte 2, the expiry as 8 big-endian bytes of Unix microseconds, and then the value
//! in the default codec, or nothing for "not found". Redis adds 8 bytes: see redis/run.lua.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32},
    },
    time::{Duration, SystemTime},
};

use serde::{Serialize, de::DeserializeOwned};
use staunch_store::codec::{Codec, CodecError, Serde};
use tokio::time::Instant;

const FORMAT: u8 = 2;

/// The start of a stored entry, which tells it from the key's other entries.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stamp(pub [u8; Self::BYTES]);

impl Stamp {
    pub const BYTES: usize = 9;

    /// Pads what is too short to be an entry, as `claim.lua` does.
    pub fn of(stored: &[u8]) -> Self {
        Self(std::array::from_fn(|index| stored.get(index).copied().unwrap_or(0)))
    }
}

pub(crate) struct Entry<V> {
    pub key: Arc<str>,
    pub value: Option<V>,
    pub stamp: Stamp,
    pub bytes: usize,
    /// No invalidation that had landed by this time is missing from the value.
    pub as_of: Instant,
    /// Until then, the local tier answers with it.
    pub fresh_until: Instant,
    /// From then on, it is reloaded if it is hot.
    pub refresh_at: Instant,
    pub refreshing: AtomicBool,
    pub reads: AtomicU32,
}

pub(crate) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// An entry that is not `read_back` is encoded only for its size.
pub(crate) fn encode<V: Serialize + DeserializeOwned>(
    value: Option<&V>,
    ttl: Duration,
    read_back: bool,
) -> Result<Vec<u8>, CodecError> {
    let encode =
        |value| if read_back { Serde.encode(value) } else { Serde::encode_plain(value, 256) };
    let expiry = ((unix_time() + ttl).as_micros() as u64).to_be_bytes();
    Ok([&[FORMAT][..], &expiry, &value.map(encode).transpose()?.unwrap_or_default()].concat())
}

/// The value, and the time that it has left at `unix_time`.
pub(crate) fn decode<V: DeserializeOwned>(
    stored: &[u8],
    unix_time: Duration,
) -> Option<(Option<V>, Duration)> {
    let (expiry, payload) = stored.strip_prefix(&[FORMAT])?.split_first_chunk()?;
    let left = Duration::from_micros(u64::from_be_bytes(*expiry)).saturating_sub(unix_time);
    let value = (!payload.is_empty()).then(|| Serde::decode_slice(payload));
    Some((value.transpose().ok()?, left))
}
