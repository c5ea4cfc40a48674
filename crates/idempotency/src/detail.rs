//! What a pending record says about its run, in case it falls in doubt.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::codec::{Codec, Serde};

/// Why a record is in doubt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DoubtCause {
    /// The work failed, and nothing said that it had no effect.
    Failed,
    /// The work panicked.
    Panicked,
    /// The work was dropped, or ran out of time.
    Dropped,
    /// An operator [reopened](crate::Idempotency::reopen) a done record.
    Reopened,
    /// Its lease ran out: its process died, or could not reach the store.
    #[default]
    #[serde(other)]
    OwnerLost,
}

impl std::fmt::Display for DoubtCause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Failed => "failed",
            Self::Panicked => "panicked",
            Self::Dropped => "dropped",
            Self::Reopened => "reopened",
            Self::OwnerLost => "owner lost",
        })
    }
}

// Records outlive releases, so these fields can be added to and not changed. The default of each is
// the safe one, for a record that says nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Detail {
    pub(crate) cause: DoubtCause,
    /// The failure's `Kind`, as text.
    pub(crate) failure: Option<String>,
    pub(crate) note: Option<String>,
    pub(crate) saw_no_effect: bool,
    /// Whether each effect of the work is a step, so that it may run again.
    pub(crate) in_steps: bool,
    /// What duplicates are told meanwhile.
    pub(crate) reply: Option<Bytes>,
}

impl Detail {
    pub(crate) fn read(stored: &Bytes) -> Self {
        Serde.decode(stored.clone()).unwrap_or_default()
    }

    pub(crate) fn write(&self) -> Bytes {
        Serde::encode_plain(self, 128).unwrap_or_default()
    }

    /// What still holds when the work runs again.
    pub(crate) fn for_next_run(self) -> Self {
        Self { note: self.note, in_steps: self.in_steps, ..Self::default() }
    }
}
