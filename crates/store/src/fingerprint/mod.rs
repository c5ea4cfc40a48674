//! Fingerprints: SHA-256 over a canonical form of a request.

mod error;
mod form;
mod json;
mod value;

use std::{cell::Cell, fmt};

pub use error::KeyError;
pub(crate) use form::MAX_DEPTH;
use form::{Form, Ignored};
use serde::{Serialize, Serializer};
use sha2::{Digest, Sha256};

const MAX_SPARE_BYTES: usize = 32 << 10;

/// What a request says, in 32 bytes. Map order and spacing do not change it; any digit does.
///
/// ```
/// use staunch::idempotency::{Fingerprint, KeyError};
/// let text = Fingerprint::of_json(r#"{ "to": "ada", "cents": 250 }"#)?;
/// let value = Fingerprint::of(&serde_json::json!({ "cents": 250, "to": "ada" }))?;
/// assert_eq!(text, value);
/// # Ok::<(), KeyError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    /// The fingerprint of any value. Struct fields that are `None` are left out, so a request type
    /// can gain optional fields, and the standard sets count as sets.
    pub fn of<T: Serialize + ?Sized>(request: &T) -> Result<Self, KeyError> {
        Fingerprinter::new().of(request)
    }

    /// The fingerprint of JSON text. Numbers count as they are written, at any length.
    pub fn of_json(text: impl AsRef<[u8]>) -> Result<Self, KeyError> {
        Fingerprinter::new().of_json(text)
    }

    /// The fingerprint of bytes that have no structure.
    pub fn of_bytes(bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        let mut form = Form::default();
        form.header(b'b', bytes.len());
        Self(Sha256::new().chain_update(form.bytes()).chain_update(bytes).finalize().into())
    }

    /// A fingerprint that was computed earlier, or by other means.
    pub const fn from_digest(digest: [u8; 32]) -> Self {
        Self(digest)
    }

    /// The SHA-256 digest.
    pub const fn digest(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = [0; 64];
        hex::encode_to_slice(self.0, &mut text).map_err(|_| fmt::Error)?;
        f.write_str(str::from_utf8(&text).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fingerprint({self})")
    }
}

/// Takes fingerprints that leave out fields which change from one try to the next. Make a key from
/// one with `Key::once_per_id_with`.
///
/// ```
/// use staunch::idempotency::{Fingerprinter, KeyError};
/// let stable = Fingerprinter::new().ignore("timestamp").ignore("meta.nonce");
/// let first = stable.of_json(r#"{"cents": 250, "timestamp": 1, "meta": {"nonce": "a"}}"#)?;
/// let again = stable.of_json(r#"{"cents": 250, "timestamp": 2, "meta": {"nonce": "b"}}"#)?;
/// assert_eq!(first, again);
/// # Ok::<(), KeyError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Fingerprinter {
    ignored: Ignored,
}

impl Fingerprinter {
    /// Leaves nothing out.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves out the field at a dotted path from the top of the request. A path passes through
    /// lists, so `items.nonce` names the `nonce` of every item.
    #[must_use]
    pub fn ignore(self, path: &str) -> Self {
        self.ignore_path(path.split('.'))
    }

    /// Like [`ignore`](Self::ignore), for names that contain dots.
    #[must_use]
    pub fn ignore_path<'a>(mut self, path: impl IntoIterator<Item = &'a str>) -> Self {
        self.ignored.add(path);
        self
    }

    /// See [`Fingerprint::of`].
    pub fn of<T: Serialize + ?Sized>(&self, request: &T) -> Result<Fingerprint, KeyError> {
        hash(|form| value::write(request, form, &self.ignored))
    }

    /// See [`Fingerprint::of_json`].
    pub fn of_json(&self, text: impl AsRef<[u8]>) -> Result<Fingerprint, KeyError> {
        hash(|form| json::write(text.as_ref(), form, Some(&self.ignored)))
    }
}

fn hash(write: impl FnOnce(&mut Form) -> Result<(), KeyError>) -> Result<Fingerprint, KeyError> {
    // For a small request, allocating the buffers would cost as much as hashing.
    thread_local!(static SPARE: Cell<Form> = Cell::default());
    let mut form = SPARE.try_with(Cell::take).unwrap_or_default();
    write(&mut form)?;
    let digest = Sha256::digest(form.bytes());
    if form.capacity() <= MAX_SPARE_BYTES {
        form.truncate(0);
        let _ = SPARE.try_with(|spare| spare.set(form));
    }
    Ok(Fingerprint(digest.into()))
}

/// Marks a collection whose order means nothing: `#[serde(serialize_with = "as_set")]`.
///
/// `HashSet`, `BTreeSet`, `IndexSet` and `BinaryHeap` need no mark. Other serializers see the
/// collection as they did before.
pub fn as_set<T: Serialize + ?Sized, S: Serializer>(set: &T, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_newtype_struct(value::SET_MARK, set)
}
