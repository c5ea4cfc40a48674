use std::{fmt, sync::Arc};

use redis::RedisError;
use staunch_core::{Class, Classify};
use staunch_store::StoreError;

/// What a script's TRYAGAIN is renamed to.
pub(crate) const SLOT_MOVING: &str = "SLOTMOVING";

/// Why a call to Redis failed. Its text never holds a password, a key or a value.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    /// Whether the server turned the call away unrun, the only time that it was sent.
    refused: bool,
    keys_apart: Option<KeysApart>,
}

/// Why a call's keys cannot be used together.
#[derive(Clone, Copy, Debug, PartialEq)]
enum KeysApart {
    InTwoSlots,
    WhileTheirSlotMoves,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad URL or setting, refused credentials, or something this handle cannot do.
    Config,
    /// No connection could be made. Nothing was sent.
    Unreachable,
    /// Too many calls are waiting on this handle. Nothing was sent.
    Overloaded,
    /// No reply came in time.
    Timeout,
    /// The connection broke before the reply came.
    ConnectionLost,
    /// The server cannot serve just now: it is loading, failing over or moving a slot.
    Unavailable,
    /// The server's memory is full.
    OutOfMemory,
    /// The step ran on the primary, but too few replicas acknowledged it in time.
    NotReplicated,
    /// The user's ACL does not allow the command or the key.
    Forbidden,
    /// The server refused the command, or the step raised an error.
    Server,
    /// The reply did not have the expected shape.
    UnexpectedReply,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().into(), refused: false, keys_apart: None }
    }

    /// The server turned the call away without running any of it.
    pub(crate) fn refused(self) -> Self {
        Self { refused: true, ..self }
    }

    pub(crate) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    /// Says nothing of the reply itself, which may be a user's value.
    pub(crate) fn unexpected_reply() -> Self {
        Self::new(ErrorKind::UnexpectedReply, "Redis sent a reply of an unexpected shape")
    }

    /// The same failure, met before anything was sent.
    pub(crate) fn while_connecting(self, to: impl fmt::Display) -> Self {
        let kind = if self.kind == ErrorKind::Config { self.kind } else { ErrorKind::Unreachable };
        Self::new(kind, format_args!("cannot connect to {to}: {self}"))
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the call had several keys, and their slot is between two nodes. A call with one key
    /// would work.
    pub fn is_slot_moving(&self) -> bool {
        self.keys_apart == Some(KeysApart::WhileTheirSlotMoves)
    }

    pub(crate) fn is_cross_slot(&self) -> bool {
        self.keys_apart == Some(KeysApart::InTwoSlots)
    }

    /// False only when the call is known not to have run: it was never sent, or was turned away.
    pub fn may_have_applied(&self) -> bool {
        !self.refused
            && !matches!(
                self.kind,
                ErrorKind::Config | ErrorKind::Unreachable | ErrorKind::Overloaded
            )
    }
}

staunch_core::known_cause!(Error);

impl Classify for Error {
    fn class(&self) -> Class {
        match self.kind {
            ErrorKind::Config => Class::Permanent,
            ErrorKind::Unreachable | ErrorKind::Overloaded => Class::Transient,
            ErrorKind::Server | ErrorKind::Forbidden | ErrorKind::UnexpectedReply => Class::Broken,
            _ if self.refused => Class::Transient,
            // Even a refusal may follow an earlier sending whose reply was lost.
            _ => Class::Uncertain,
        }
    }
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::OutOfMemory => Self::Full,
            ErrorKind::Timeout => Self::TimedOut,
            _ if error.may_have_applied() => Self::backend(error),
            _ => Self::not_sent(error),
        }
    }
}

impl From<RedisError> for Error {
    fn from(error: RedisError) -> Self {
        use redis::ErrorKind as Driver;
        let kind = match (error.kind(), error.code()) {
            (Driver::Parse | Driver::UnexpectedReturnType, _) => return Self::unexpected_reply(),
            (Driver::AuthenticationFailed | Driver::InvalidClientConfig, _)
            | (_, Some("NOAUTH" | "WRONGPASS")) => ErrorKind::Config,
            _ if error.is_timeout() => ErrorKind::Timeout,
            (Driver::Io | Driver::ClusterConnectionNotFound, _) => ErrorKind::ConnectionLost,
            (_, Some("NOPERM")) => ErrorKind::Forbidden,
            (_, Some("OOM")) => ErrorKind::OutOfMemory,
            (
                _,
                Some(
                    "READONLY" | "LOADING" | "MASTERDOWN" | "CLUSTERDOWN" | "TRYAGAIN" | "MOVED"
                    | "ASK" | "BUSY" | "UNBLOCKED" | "NOREPLICAS" | "MISCONF" | SLOT_MOVING,
                ),
            ) => ErrorKind::Unavailable,
            _ => ErrorKind::Server,
        };
        // A server that does not know a command echoes its arguments, which may be credentials.
        let text = error.to_string();
        let text = text.split(", with args").next().unwrap_or("");
        let keys_apart = match error.code() {
            Some("CROSSSLOT") => Some(KeysApart::InTwoSlots),
            Some("TRYAGAIN" | SLOT_MOVING) => Some(KeysApart::WhileTheirSlotMoves),
            _ => None,
        };
        Self { keys_apart, ..Self::new(kind, format_args!("Redis: {text}")) }
    }
}
