//! The error of keys and fingerprints.

use staunch_core::KeyRefusal;

/// Why a key cannot be made or used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The ID, scope or name is empty, which would put unrelated operations under one key.
    #[error("the {part} is empty")]
    Empty {
        /// `"ID"`, `"scope"` or `"name"`.
        part: &'static str,
    },
    /// The ID, scope or name is too long.
    #[error("the {part} has {length} bytes, and at most {limit} are allowed")]
    TooLong {
        /// `"ID"`, `"scope"` or `"name"`.
        part: &'static str,
        /// Its length in bytes.
        length: usize,
        /// The most that it may have.
        limit: usize,
    },
    /// The text is not JSON.
    #[error("the request is not valid JSON at byte {at}")]
    Json {
        /// Where reading stopped.
        at: usize,
    },
    /// A map in the request has one key twice.
    #[error("the request has the same field twice")]
    DuplicateField,
    /// The request has lists and maps more than 128 deep.
    #[error("the request is nested more than {} deep", super::MAX_DEPTH)]
    TooDeep,
    /// The request's `Serialize` impl failed, with this message.
    #[error("the request cannot be serialised: {0}")]
    Serialize(String),
}

impl KeyError {
    /// Whose fault it is. A name or a note comes from the program, and the rest from its client.
    pub fn refusal(&self) -> KeyRefusal {
        match self {
            Self::Empty { part } | Self::TooLong { part, .. }
                if ["name", "note"].contains(part) =>
            {
                KeyRefusal::Misconfigured
            }
            _ => KeyRefusal::InvalidKey,
        }
    }
}

#[cfg(feature = "http")]
impl From<KeyError> for staunch_core::problem::Problem {
    fn from(error: KeyError) -> Self {
        staunch_core::Stop::Idempotency(error.refusal()).into()
    }
}

#[cfg(feature = "tonic")]
staunch_core::status_from_problem!(KeyError);

impl staunch_core::Classify for KeyError {
    fn class(&self) -> staunch_core::Class {
        staunch_core::Class::Permanent
    }
}
