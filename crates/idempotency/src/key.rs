//! Keys, and the IDs of the records that they name.

use std::{fmt, sync::Arc};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::{Fingerprint, KeyError};

// Escaped, the three together still fit in one entry of a Postgres index.
/// The longest ID, in bytes.
pub const MAX_ID_LEN: usize = 512;
/// The longest scope, in bytes.
pub const MAX_SCOPE_LEN: usize = 256;
/// The longest name of an [`Idempotency`](crate::Idempotency) or a state machine, in bytes.
pub const MAX_NAME_LEN: usize = 64;

/// Names one operation: a business ID and the fingerprint of the request.
///
/// ```
/// use staunch::idempotency::Key;
///
/// let key = Key::once_per_id("order-17", &("ada", 250))?.scope("account-9");
/// assert_eq!(key.id(), "order-17");
/// # Ok::<(), staunch::idempotency::KeyError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    id: String,
    scope: Option<String>,
    fingerprint: Fingerprint,
    per_request: bool,
}

impl Key {
    /// It includes the fingerprint, since steps outlast the window, after which the ID may be used
    /// for another request.
    pub(crate) fn for_steps(self) -> Self {
        Self { per_request: true, ..self }
    }

    /// One operation for each ID. Another request under the same ID is
    /// [`Error::Mismatch`](crate::Error::Mismatch).
    pub fn once_per_id<R: Serialize + ?Sized>(
        id: impl Into<String>,
        request: &R,
    ) -> Result<Self, KeyError> {
        Self::once_per_id_with(id, Fingerprint::of(request)?)
    }

    /// One operation for each ID and request. Another request under the same ID runs too.
    pub fn once_per_request<R: Serialize + ?Sized>(
        id: impl Into<String>,
        request: &R,
    ) -> Result<Self, KeyError> {
        Self::once_per_request_with(id, Fingerprint::of(request)?)
    }

    /// [`once_per_id`](Self::once_per_id) with a fingerprint of JSON text, of bytes, or one that
    /// leaves fields out.
    pub fn once_per_id_with(
        id: impl Into<String>,
        fingerprint: Fingerprint,
    ) -> Result<Self, KeyError> {
        let id = id.into();
        check("ID", &id, MAX_ID_LEN)?;
        Ok(Self { id, scope: None, fingerprint, per_request: false })
    }

    /// [`once_per_request`](Self::once_per_request) with a ready fingerprint.
    pub fn once_per_request_with(
        id: impl Into<String>,
        fingerprint: Fingerprint,
    ) -> Result<Self, KeyError> {
        Ok(Self { per_request: true, ..Self::once_per_id_with(id, fingerprint)? })
    }

    /// Says whose ID this is, where IDs are unique only per tenant. It replaces any earlier scope.
    /// A scope that is empty or too long is refused when the key is used.
    #[must_use]
    pub fn scope(self, scope: impl Into<String>) -> Self {
        Self { scope: Some(scope.into()), ..self }
    }

    /// The business ID.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The scope, if one was given.
    pub fn scoped_to(&self) -> Option<&str> {
        self.scope.as_deref()
    }

    /// The request's fingerprint.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }
}

pub(crate) fn check(part: &'static str, text: &str, limit: usize) -> Result<(), KeyError> {
    match text.len() {
        0 => Err(KeyError::Empty { part }),
        length if length > limit => Err(KeyError::TooLong { part, length, limit }),
        _ => Ok(()),
    }
}

/// Our separator, the braces that choose a Cluster slot, the wildcards of Redis, and NUL among the
/// controls, which Postgres refuses.
const ESCAPED: &AsciiSet = &CONTROLS
    .add(b'%')
    .add(b':')
    .add(b'{')
    .add(b'}')
    .add(b'*')
    .add(b'?')
    .add(b'[')
    .add(b']')
    .add(b'\\');

pub(crate) fn escape_into(out: &mut String, text: &str) {
    out.extend(percent_encoding::utf8_percent_encode(text, ESCAPED));
}

/// Where a store keeps a record: `name:scope:id`, each part percent-escaped, with `:fingerprint`
/// after it for a key made once per request. It is ASCII, and at most 2,600 bytes long.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordId(Arc<str>);

impl RecordId {
    /// The start that all the records of one name share.
    pub(crate) fn prefix(name: &str) -> String {
        let mut prefix = String::new();
        escape_into(&mut prefix, name);
        prefix + ":"
    }

    pub(crate) fn of(prefix: &str, key: &Key) -> Result<Self, KeyError> {
        let mut text = String::with_capacity(prefix.len() + key.id.len() + 128);
        text.push_str(prefix);
        if let Some(scope) = &key.scope {
            check("scope", scope, MAX_SCOPE_LEN)?;
            escape_into(&mut text, scope);
        }
        text.push(':');
        escape_into(&mut text, &key.id);
        if key.per_request {
            text.push(':');
            text.push_str(&key.fingerprint.to_string());
        }
        Ok(Self(text.into()))
    }

    /// The start that the records of one scope share, if this has a scope.
    pub(crate) fn name_and_scope(&self) -> Option<&str> {
        let mut colons = memchr::memchr_iter(b':', self.0.as_bytes());
        let (after_name, after_scope) = (colons.next()?, colons.next()?);
        (after_name > 0 && after_scope > after_name + 1).then(|| &self.0[..after_scope])
    }

    /// The key that this record was made for.
    pub(crate) fn key(&self, fingerprint: Fingerprint) -> Option<Key> {
        let mut parts = self.0.split(':').skip(1);
        let mut text = || Some(percent_decode_str(parts.next()?).decode_utf8().ok()?.into_owned());
        let scope = Some(text()?).filter(|scope| !scope.is_empty());
        Some(Key { scope, id: text()?, fingerprint, per_request: text().is_some() })
    }

    /// The record that lets one caller at a time recover this one. Its name is empty, which no
    /// user's is.
    pub(crate) fn recovery(&self) -> Self {
        Self(format!(":recovery:{}", self.0).into())
    }

    /// The record that says when this one's doubt may next be given to a hook, by any reconciler.
    pub(crate) fn next_try(&self) -> Self {
        Self(format!(":next-try:{}", self.0).into())
    }

    /// The name of the `Idempotency` that it belongs to.
    pub(crate) fn name(&self) -> String {
        percent_decode_str(self.0.split(':').next().unwrap_or_default()).decode_utf8_lossy().into()
    }

    pub(crate) fn log_id(&self) -> String {
        staunch_store::watch::log_id("record", &self.0)
    }

    /// A hash of this ID in the shape of a UUID (version 8), which services accept as a key.
    pub(crate) fn downstream_key(&self) -> String {
        let mut hash = Sha256::digest(self.0.as_bytes());
        hash[6] = hash[6] & 0x0f | 0x80;
        hash[8] = hash[8] & 0x3f | 0x80;
        [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&hash[group])).join("-")
    }

    /// The ID as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// For stores, to read back an ID that they were given.
impl From<&str> for RecordId {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
