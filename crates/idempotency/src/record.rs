//! The record's state machine. It does no I/O and reads no clock.
//!
//! ```text
//!             Claim            Complete
//!    none ───────────► running ────────► done ──(window)──► none
//!      ▲   Release     │     ▲            ▲
//!      ├───────────────┤     │ Renew,     │ Complete
//!      │    lease ends ▼     │ TakeOver   │
//!      └──(window)──── in doubt ──────────┘
//! ```
//!
//! Invariants:
//! 1. Only the owner's token changes a record, except that `TakeOver` replaces an owner in doubt.
//! 2. A done record never changes, except that an operator's `Reopen` puts it back in doubt.
//! 3. A step that is sent twice has the effect of one.

use std::time::Duration;

use bytes::Bytes;
pub use staunch_store::lease::Owner as Token;

use crate::Fingerprint;

/// What a done record keeps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Payload {
    /// The encoded result.
    Value(Bytes),
    /// The work ran, and this is why its result is not here.
    Unstorable(String),
}

impl Payload {
    /// The result, or the text of the reason.
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Value(bytes) => bytes,
            Self::Unstorable(reason) => reason.as_bytes(),
        }
    }
}

/// One atomic step on one record, asked by the holder of `owner`.
#[derive(Clone, Debug)]
pub struct Step {
    /// The asker's token.
    pub owner: Token,
    /// The asker's request, which a new record takes.
    pub fingerprint: Fingerprint,
    /// How long the record is kept after it is done or its lease ends.
    pub window: Duration,
    /// What to do.
    pub action: Action,
    /// What a `Renew`, `TakeOver` or `Reopen` makes the record's [`detail`](Record::detail). If it is
    /// empty, a record that is pending keeps what it has.
    pub detail: Bytes,
}

impl Step {
    /// What it writes as a pending record's detail, which for a claim is nothing.
    pub fn new_detail(&self) -> &[u8] {
        if let Action::Claim { .. } = self.action { &[] } else { &self.detail }
    }

    /// A step with no detail.
    pub fn new(owner: Token, fingerprint: Fingerprint, window: Duration, action: Action) -> Self {
        Self { owner, fingerprint, window, action, detail: Bytes::new() }
    }

    pub(crate) fn read() -> Self {
        Self::new(Token([0; 16]), Fingerprint::from_digest([0; 32]), Duration::ZERO, Action::Read)
    }
}

/// What a [`Step`] does. [`Entry::advance`] is the definition.
#[derive(Clone, Debug)]
pub enum Action {
    /// Changes nothing, so it is always refused with the record.
    Read,
    /// Makes a running record where there is none.
    Claim {
        /// How long it counts as running.
        lease: Duration,
    },
    /// Moves the end of the owner's lease. A lease of zero puts the record in doubt at once.
    Renew {
        /// Counted from now.
        lease: Duration,
    },
    /// Makes the owner's record done. It also writes a record that has vanished, since the effect
    /// did happen.
    Complete(Payload),
    /// Removes the owner's record unless it is done.
    Release,
    /// Becomes the owner of a record in doubt.
    TakeOver {
        /// The owner that it must still have.
        from: Token,
        /// How long it must have been in doubt.
        settled: Duration,
        /// The new owner's lease.
        lease: Duration,
    },
    /// Becomes the owner of a done record, and puts it in doubt.
    Reopen {
        /// The owner that it must still have.
        from: Token,
    },
}

impl Action {
    /// The name used in events.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Claim { .. } => "claim",
            Self::Renew { .. } => "renew",
            Self::Complete(_) => "complete",
            Self::Release => "release",
            Self::TakeOver { .. } => "take_over",
            Self::Reopen { .. } => "reopen",
        }
    }
}

/// A store's answer to a [`Step`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The step took effect, now or when it was first sent.
    Applied,
    /// Nothing changed, and this is the record, if there is one.
    Refused(Option<Record>),
}

/// A record as it looked at one moment of the store's clock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Who owns it, or completed it.
    pub owner: Token,
    /// The request that it was made for.
    pub fingerprint: Fingerprint,
    /// Where it stands.
    pub state: State,
    /// What its owner wrote down in case of doubt. A store keeps it as it is. It is empty once the
    /// record is done.
    pub detail: Bytes,
}

/// Where a record stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// Its lease is live.
    Running,
    /// Its lease has ended without a result.
    InDoubt {
        /// How long ago.
        age: Duration,
    },
    /// The work finished.
    Done(Payload),
}

/// A record as a store keeps it. Times count from any fixed moment of the store's clock.
///
/// A store that can read and write an entry atomically needs no logic but [`Entry::advance`].
#[derive(Clone, Debug)]
pub struct Entry {
    /// Who owns it, or completed it.
    pub owner: Token,
    /// The request that it was made for.
    pub fingerprint: Fingerprint,
    /// When it stops running, or stopped.
    pub lease_ends: Duration,
    /// `Some` once it is done.
    pub payload: Option<Payload>,
    /// As in [`Record`].
    pub detail: Bytes,
}

/// What a store must do to an entry.
#[derive(Clone, Debug)]
pub enum Change<T> {
    /// Nothing.
    Keep,
    /// Write it.
    Put {
        /// The new entry.
        entry: T,
        /// From this time on it must read as absent.
        expires: Duration,
    },
    /// Remove it.
    Remove,
}

impl Entry {
    /// The record at the time `now`.
    pub fn at(&self, now: Duration) -> Record {
        let state = match (&self.payload, now.checked_sub(self.lease_ends)) {
            (Some(payload), _) => State::Done(payload.clone()),
            (None, Some(age)) => State::InDoubt { age },
            (None, None) => State::Running,
        };
        Record {
            owner: self.owner,
            fingerprint: self.fingerprint,
            state,
            detail: self.detail.clone(),
        }
    }

    /// Decides a step. `current` is the entry unless it is absent or has expired.
    pub fn advance(current: Option<&Self>, step: &Step, now: Duration) -> (Change<Self>, Reply) {
        let absent = current.is_none();
        let pending = current.filter(|entry| entry.payload.is_none());
        let put = |lease: Duration, payload: Option<Payload>| {
            let detail = match (&step.action, pending) {
                (Action::Complete(_), _) => Bytes::new(),
                (_, Some(old)) if step.new_detail().is_empty() => old.detail.clone(),
                _ => step.detail.slice_ref(step.new_detail()),
            };
            let (owner, lease_ends) = (step.owner, now.saturating_add(lease));
            let entry = Self { owner, fingerprint: step.fingerprint, lease_ends, payload, detail };
            Change::Put { entry, expires: lease_ends.saturating_add(step.window) }
        };
        let done_by = |owner| current.is_some_and(|it| it.payload.is_some() && it.owner == owner);
        let mine = current.is_some_and(|entry| entry.owner == step.owner);
        let held = mine && pending.is_some();
        let in_doubt = |from: Token, settled: Duration| {
            pending.is_some_and(|old| {
                old.owner == from && old.lease_ends.saturating_add(settled) <= now
            })
        };

        let change = match step.action {
            Action::Claim { lease } if absent || held => put(lease, None),
            Action::Renew { lease } if held => put(lease, None),
            Action::TakeOver { from, settled, lease } if held || in_doubt(from, settled) => {
                put(lease, None)
            }
            Action::Complete(ref payload) if absent || held => {
                put(Duration::ZERO, Some(payload.clone()))
            }
            Action::Reopen { from } if held || done_by(from) => put(Duration::ZERO, None),
            Action::Complete(_) if mine => Change::Keep,
            Action::Release if held => Change::Remove,
            _ => return (Change::Keep, Reply::Refused(current.map(|entry| entry.at(now)))),
        };
        (change, Reply::Applied)
    }
}
