//! How results become bytes and back.
//!
//! The default format is our own because a replay must equal the first value. JSON, CBOR and
//! MessagePack all read `Some(None)` back as `None`, and the formats that do not describe
//! themselves cannot read untagged enums, flattened structs or `serde_json::Value`.

mod read;
mod untagged;
mod write;

use std::{fmt::Display, mem::discriminant};

use bytes::Bytes;
use serde::{
    Serialize,
    de::{DeserializeOwned, Expected, Unexpected},
};

use crate::fingerprint::Fingerprint;

/// Turns results into the bytes that a record keeps. [`Serde`] is the default; write another for
/// a type that serde cannot describe, or that already is bytes.
pub trait Codec<T> {
    /// An error means that the work ran and its result cannot be stored: the first caller still
    /// gets the value, and duplicates get `Error::Unreplayable`.
    fn encode(&self, value: &T) -> Result<Bytes, CodecError>;

    /// Reads what [`encode`](Self::encode) wrote, perhaps in an earlier release.
    fn decode(&self, bytes: Bytes) -> Result<T, CodecError>;
}

/// Why a result cannot be stored or read back. Its text never quotes the result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CodecError(String);

impl CodecError {
    /// An error with the given reason, which duplicates will see.
    pub fn new(reason: impl Into<String>) -> Self {
        Self(reason.into())
    }
}

/// Stores any serde type, and makes sure that it reads back as it was written.
#[derive(Clone, Copy, Debug, Default)]
pub struct Serde;

impl Serde {
    /// Encodes without reading back, for a type that is known to read back unchanged.
    pub fn encode_plain(value: &impl Serialize, size_hint: usize) -> Result<Bytes, CodecError> {
        Ok(write::write(value, size_hint, false)?.bytes.into_boxed_slice().into())
    }

    /// Decodes bytes that are borrowed.
    pub fn decode_slice<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
        Ok(read::read(bytes)?.0)
    }
}

impl<T: Serialize + DeserializeOwned> Codec<T> for Serde {
    fn encode(&self, value: &T) -> Result<Bytes, CodecError> {
        // The type decides what it reads back: an untagged enum takes the first variant that fits.
        // Only now, with the first value at hand, can a difference be seen.
        let first = write::write(value, 256, false)?;
        let (replay, was_buffered): (T, _) = read::read(&first.bytes)?;
        let second = write::write(&replay, first.bytes.len(), was_buffered)?;
        if second.parts.is_some_and(|parts| parts.any_is_ambiguous::<T>(&second.bytes)) {
            return Err(CodecError::new(
                "it holds an untagged enum with two variants that are stored alike",
            ));
        }
        // The bytes of hash maps and sets come in any order.
        let same_content =
            || Fingerprint::of(value).is_ok_and(|f| Fingerprint::of(&replay) == Ok(f));
        let same_types =
            first.types == second.types && discriminant(value) == discriminant(&replay);
        if same_types && (first.bytes == second.bytes || same_content()) {
            Ok(first.bytes.into_boxed_slice().into())
        } else {
            Err(CodecError::new("its type deserialises it as a different value"))
        }
    }

    fn decode(&self, bytes: Bytes) -> Result<T, CodecError> {
        Self::decode_slice(&bytes)
    }
}

/// Stores bytes as they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw;

impl Codec<Bytes> for Raw {
    fn encode(&self, value: &Bytes) -> Result<Bytes, CodecError> {
        Ok(value.clone())
    }

    fn decode(&self, bytes: Bytes) -> Result<Bytes, CodecError> {
        Ok(bytes)
    }
}

// Free-form messages from serde and from users' impls may quote the value, so they are dropped.
impl serde::ser::Error for CodecError {
    fn custom<T: Display>(_: T) -> Self {
        Self::new("its Serialize impl failed")
    }
}

impl serde::de::Error for CodecError {
    fn custom<T: Display>(message: T) -> Self {
        untagged::note_message(&message);
        Self::new("its Deserialize impl rejects it")
    }

    fn invalid_value(met: Unexpected<'_>, expected: &dyn Expected) -> Self {
        match met {
            // This is how a string refuses bytes that are not text.
            Unexpected::Bytes(_) => Self::invalid_type(met, expected),
            _ => Self::custom(""),
        }
    }

    fn invalid_type(met: Unexpected<'_>, expected: &dyn Expected) -> Self {
        untagged::note_unexpected(met, expected);
        Self(format!("its type expects {expected} where something else was stored"))
    }

    fn unknown_field(_: &str, known: &'static [&'static str]) -> Self {
        untagged::note_unknown_field(known.len());
        Self::new("its type denies a field that was stored")
    }

    fn missing_field(field: &'static str) -> Self {
        untagged::note_missing(field);
        Self(format!("its type needs the field `{field}`, which was not stored"))
    }
}

/// The first byte of each value. Stored results depend on these: see docs/stored-formats.md.
mod tag {
    pub const VERSION: u8 = 1;

    pub const UNIT: u8 = 0;
    pub const FALSE: u8 = 1;
    pub const TRUE: u8 = 2;
    pub const NONE: u8 = 3;
    pub const SOME: u8 = 4;
    pub const UNSIGNED: u8 = 5;
    pub const NEGATIVE: u8 = 6;
    pub const F32: u8 = 7;
    pub const F64: u8 = 8;
    pub const STRING: u8 = 9;
    pub const BYTES: u8 = 10;
    pub const LIST: u8 = 11;
    pub const MAP: u8 = 12;
    pub const END: u8 = 13;
    /// This and every greater byte is the integer `byte - SMALL`, so a `Vec<u8>` barely grows.
    pub const SMALL: u8 = 16;
}
