//! An entry in memory, and its stored form.
//!
//! Format 1 is the byte 1, the expiry as 8 big-endian bytes of Unix microseconds, and then the
//! value as MessagePack with field names, or nothing for "not found". MessagePack keeps what JSON
//! would change or refuse, such as infinities and maps with keys that are not text.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32},
    },
    time::{Duration, SystemTime},
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;

const FORMAT: u8 = 1;
pub(crate) const HEADER_BYTES: usize = 9;

/// The start of a stored entry, which tells it from the key's other entries.
pub(crate) type Stamp = [u8; HEADER_BYTES];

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

/// Pads what is too short to be an entry, as `claim.lua` does.
pub(crate) fn stamp_of(stored: &[u8]) -> Stamp {
    std::array::from_fn(|index| stored.get(index).copied().unwrap_or(0))
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub(crate) fn encode<V: Serialize>(value: Option<&V>, ttl: Duration) -> Option<Vec<u8>> {
    let mut stored = Vec::with_capacity(256);
    stored.push(FORMAT);
    stored.extend(((unix_time() + ttl).as_micros() as u64).to_be_bytes());
    if let Some(value) = value {
        // Types such as UUIDs and addresses can be read back inside a flattened struct or a tagged
        // enum only in their readable form.
        let mut writer =
            rmp_serde::Serializer::new(&mut stored).with_struct_map().with_human_readable();
        value.serialize(&mut writer).ok()?;
    }
    Some(stored)
}

/// The value, and the time that it has left by this machine's clock.
pub(crate) fn decode<V: DeserializeOwned>(stored: &[u8]) -> Option<(Option<V>, Duration)> {
    let (expiry, payload) = stored.strip_prefix(&[FORMAT])?.split_first_chunk()?;
    let left = Duration::from_micros(u64::from_be_bytes(*expiry)).saturating_sub(unix_time());
    if payload.is_empty() {
        return Some((None, left));
    }
    let mut reader = rmp_serde::Deserializer::from_read_ref(payload).with_human_readable();
    // The library's own limit is deep enough to overflow a task's stack.
    reader.set_max_depth(128);
    Some((Some(V::deserialize(&mut reader).ok()?), left))
}
