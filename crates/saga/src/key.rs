//! The idempotency key of a step.

use std::{fmt, str::FromStr};

use sha2::{Digest, Sha256};

/// The idempotency key of one step of one saga, in one direction. It is the same in every attempt,
/// process and release.
///
/// It prints as 32 hex digits and `-do` or `-undo`, and parses back, so it can go in a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StepKey {
    step: [u8; 16],
    undo: bool,
}

/// The text is not a [`StepKey`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a step's key is 32 hex digits followed by `-do` or `-undo`")]
pub struct InvalidStepKey;

impl StepKey {
    /// A key for an action, as for testing a participant. A running saga makes its own from its ID
    /// and a random part, so read those from [`Context::key`](crate::Context::key).
    pub fn new(saga: &str, id: &str, step: &str) -> Self {
        let mut hash = Sha256::new();
        for part in [saga, id, step] {
            hash.update((part.len() as u64).to_be_bytes());
            hash.update(part);
        }
        let digest = hash.finalize();
        Self { step: std::array::from_fn(|index| digest[index]), undo: false }
    }

    /// The key of the same step's action, by which an undo can look up what it did.
    #[must_use]
    pub fn action(self) -> Self {
        Self { undo: false, ..self }
    }

    /// The key of the same step's undo.
    #[must_use]
    pub fn undo(self) -> Self {
        Self { undo: true, ..self }
    }

    /// Whether this is an undo's key.
    pub fn is_undo(self) -> bool {
        self.undo
    }
}

impl fmt::Display for StepKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = if self.undo { "undo" } else { "do" };
        write!(f, "{:032x}-{direction}", u128::from_be_bytes(self.step))
    }
}

impl FromStr for StepKey {
    type Err = InvalidStepKey;

    fn from_str(text: &str) -> Result<Self, InvalidStepKey> {
        let Some((digits, direction @ ("do" | "undo"))) = text.split_once('-') else {
            return Err(InvalidStepKey);
        };
        let mut step = [0; 16];
        hex::decode_to_slice(digits, &mut step).map_err(|_| InvalidStepKey)?;
        Ok(Self { step, undo: direction == "undo" })
    }
}
