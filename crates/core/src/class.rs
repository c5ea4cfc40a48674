//! What a failure means.

use std::{convert::Infallible, fmt, io, time::Duration};

/// What a failure means for retry, for the breaker, and for the effect that the call was to have.
///
/// | Class | Retried | Counts against the breaker | May have taken effect |
/// |---|---|---|---|
/// | `Transient` | yes | yes | no |
/// | `Uncertain` | if the call is idempotent | yes | yes |
/// | `Overloaded` | after the hint; with none, if the call is idempotent | yes | with no hint |
/// | `Throttled` | after the hint | no | no |
/// | `Conflict` | within milliseconds, outside the budget | no | no |
/// | `Permanent` | no | no | no |
/// | `Broken` | no | yes | yes |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// The request never arrived, as with a refused connection.
    Transient,
    /// The request may have arrived: a timeout, a reset, a 500, 502 or 504.
    Uncertain,
    /// The service cannot take work now, as with a 503.
    Overloaded {
        /// The server's hint. With none, the answer may be a proxy's, sent after the effect.
        retry_after: Option<Duration>,
    },
    /// This caller is over its quota, as with a 429.
    Throttled {
        /// The server's hint.
        retry_after: Option<Duration>,
    },
    /// Another writer won: a version clash or a serialisation failure.
    Conflict,
    /// A refusal that would be the same next time: a 400, a declined card.
    Permanent,
    /// A reply that cannot be understood.
    Broken,
}

impl Class {
    /// Whether an attempt that failed this way may have had its effect.
    pub fn may_have_taken_effect(self) -> bool {
        matches!(self, Self::Uncertain | Self::Broken | Self::Overloaded { retry_after: None })
    }

    /// Whether this is a sign that the service is unwell.
    pub fn counts_against_breaker(self) -> bool {
        matches!(self, Self::Transient | Self::Uncertain | Self::Overloaded { .. } | Self::Broken)
    }

    /// When the server said to come back.
    pub fn retry_after(self) -> Option<Duration> {
        match self {
            Self::Overloaded { retry_after } | Self::Throttled { retry_after } => retry_after,
            _ => None,
        }
    }

    /// The name used in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Transient => "transient",
            Self::Uncertain => "uncertain",
            Self::Overloaded { .. } => "overloaded",
            Self::Throttled { .. } => "throttled",
            Self::Conflict => "conflict",
            Self::Permanent => "permanent",
            Self::Broken => "broken",
        }
    }
}

/// A [`Class`], with what is known of the whole call that ended in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The class of the last attempt.
    pub class: Class,
    /// Whether any attempt may have had its effect.
    pub may_have_taken_effect: bool,
    /// Whether a policy has already given up on this, so that an outer one must not retry it.
    pub given_up: bool,
    /// Whether the server said not to retry. Even `Retry::forever` obeys that.
    pub retry_forbidden: bool,
    /// Whether it says nothing of the service's health: it arose in this process, or is a replay.
    pub local: bool,
    /// Whether the server only said that it is still working on an earlier attempt. Asking again
    /// then uses neither an attempt nor the budget, for up to `max_retry_after` in all.
    pub in_progress: bool,
    /// Whether its only doubt is that an HTTP client may have followed a redirect. A client that
    /// reports its redirects can take that doubt away.
    pub doubts_only_a_redirect: bool,
    /// Whether it describes only the step that failed, as when `?` passed a client's error on. It is
    /// then in doubt if an HTTP client reported an earlier request in the same attempt.
    pub is_of_one_step: bool,
}

impl Failure {
    /// Marks this as not to be retried, because a policy has given up on it.
    #[must_use]
    pub fn given_up(self) -> Self {
        Self { given_up: true, ..self }
    }

    /// Marks this as not to be retried, because the server said so.
    #[must_use]
    pub fn retry_forbidden(self) -> Self {
        Self { given_up: true, retry_forbidden: true, ..self }
    }

    /// Marks this as having arisen in this process.
    #[must_use]
    pub fn local(self) -> Self {
        Self { local: true, ..self }
    }

    /// Marks this as describing only the step that failed, and not the whole attempt.
    #[must_use]
    pub fn of_one_step(self) -> Self {
        Self { is_of_one_step: true, ..self }
    }

    /// States whether the call may have had its effect, where more is known than the class says.
    #[must_use]
    pub fn in_doubt(self, may_have_taken_effect: bool) -> Self {
        Self { may_have_taken_effect, doubts_only_a_redirect: false, ..self }
    }

    /// Says that the request which failed may have been made to follow a redirect, after an
    /// earlier one that took effect.
    #[must_use]
    pub fn maybe_redirected(self) -> Self {
        let doubts_only_a_redirect = self.doubts_only_a_redirect || !self.may_have_taken_effect;
        Self { may_have_taken_effect: true, doubts_only_a_redirect, ..self }
    }
}

impl From<Class> for Failure {
    fn from(class: Class) -> Self {
        Self {
            class,
            may_have_taken_effect: class.may_have_taken_effect(),
            given_up: false,
            retry_forbidden: false,
            local: false,
            in_progress: false,
            doubts_only_a_redirect: false,
            is_of_one_step: false,
        }
    }
}

/// A short name for a failure that is safe to log, because it holds none of the user's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// An HTTP status.
    Status(u16),
    /// An I/O error's kind.
    Io(io::ErrorKind),
    /// Any other fixed name.
    Named(&'static str),
}

impl Kind {
    /// Whether the server refused the caller's credentials: a 401, or gRPC's `UNAUTHENTICATED`.
    pub fn is_unauthenticated(self) -> bool {
        #[cfg(feature = "tonic")]
        if self == Self::Named(tonic::Code::Unauthenticated.description()) {
            return true;
        }
        self == Self::Status(401)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "status {status}"),
            Self::Io(kind) => kind.fmt(f),
            Self::Named(name) => f.write_str(name),
        }
    }
}

/// An error that knows its [`Class`]. `#[derive(Classify)]` writes this for most errors.
///
/// ```
/// use staunch::{Class, Classify};
/// enum PayError {
///     Unreachable,
///     NoReply,
///     Declined,
/// }
///
/// impl Classify for PayError {
///     fn class(&self) -> Class {
///         match self {
///             PayError::Unreachable => Class::Transient,
///             PayError::NoReply => Class::Uncertain,
///             PayError::Declined => Class::Permanent,
///         }
///     }
/// }
///
/// assert!(PayError::NoReply.class().may_have_taken_effect());
/// ```
#[diagnostic::on_unimplemented(
    message = "staunch does not know which failures of `{Self}` are safe to retry",
    label = "`{Self}` has no class",
    note = "if the type is yours, add `#[derive(staunch::Classify)]`, and a `#[class(…)]` to each variant",
    note = "if it is from reqwest, sqlx, redis or tonic, turn on staunch's feature `reqwest`, `sql`, `redis` or `tonic`",
    note = "for any other standard error, put `.classify(staunch::ByCauses)` before `.call` or on the layer",
    note = "for a report of eyre or miette, put `.classify(staunch::ByReport)` there",
    note = "for a mere message, make it a `staunch::BoxError` with `.map_err(staunch::BoxError::from)`"
)]
pub trait Classify {
    /// What this error means.
    fn class(&self) -> Class;

    /// The class, with anything more that is known. An error that wraps staunch's
    /// [`Error`](crate::Error) forwards this, so that doubt from earlier attempts is kept.
    fn failure(&self) -> Failure {
        self.class().into()
    }

    /// The name of this error in events.
    fn kind(&self) -> Option<Kind> {
        None
    }
}

impl Classify for Class {
    fn class(&self) -> Class {
        *self
    }
}

impl Classify for Failure {
    fn class(&self) -> Class {
        self.class
    }

    fn failure(&self) -> Failure {
        *self
    }
}

impl Classify for Infallible {
    fn class(&self) -> Class {
        match *self {}
    }
}

impl Classify for io::Error {
    fn class(&self) -> Class {
        use io::ErrorKind::*;
        match self.kind() {
            ConnectionRefused | AddrInUse | AddrNotAvailable => Class::Transient,
            // TCP also reports the three "unreachable" kinds on a connection that has sent data.
            HostUnreachable | NetworkUnreachable | NetworkDown | TimedOut | ConnectionReset
            | ConnectionAborted | NotConnected | BrokenPipe | UnexpectedEof | WriteZero
            | Interrupted | WouldBlock => Class::Uncertain,
            NotFound | PermissionDenied | AlreadyExists | InvalidInput | Unsupported => {
                Class::Permanent
            }
            _ if is_failed_lookup(self) => Class::Transient,
            _ => Class::Broken,
        }
    }

    fn kind(&self) -> Option<Kind> {
        Some(Kind::Io(self.kind()))
    }
}

/// The standard library gives a failed DNS look-up no kind of its own.
fn is_failed_lookup(error: &io::Error) -> bool {
    match error.raw_os_error() {
        Some(code) => cfg!(windows) && (11_001..=11_004).contains(&code),
        None => error.to_string().starts_with("failed to lookup address information"),
    }
}

impl Classify for tokio::time::error::Elapsed {
    fn class(&self) -> Class {
        Class::Uncertain
    }

    fn kind(&self) -> Option<Kind> {
        Some(Kind::Named("timed out"))
    }
}

/// To call an error transient in the `backoff` crate is to say that the call is safe to repeat.
#[cfg(feature = "backoff")]
impl<E> Classify for backoff::Error<E> {
    fn class(&self) -> Class {
        match *self {
            Self::Permanent(_) => Class::Permanent,
            Self::Transient { retry_after: None, .. } => Class::Transient,
            Self::Transient { retry_after, .. } => Class::Overloaded { retry_after },
        }
    }
}
