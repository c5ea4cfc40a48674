//! The one event type.

use std::{fmt, time::Duration};

use crate::{Class, Kind, Stop};

/// Something that a part of staunch did. It never holds a payload, a key or a credential.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Event {
    /// The name of the policy, or other part.
    pub source: std::sync::Arc<str>,
    /// What happened.
    pub what: What,
    /// Why, for a warning. It may be a store's own error.
    pub cause: Option<String>,
    /// The record, saga or message that it is about, as the command `staunch` knows it.
    pub id: Option<String>,
}

/// What an [`Event`] reports. Every `&'static str` is one of a few fixed words.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum What {
    /// An attempt ended, in a failure of `class` or else in success.
    Attempt { class: Option<Class> },
    /// Attempt number `attempt` of a call failed, and another follows `delay` after that failure.
    /// A retry that has to wait for the budget is reported only when it goes.
    Retry { call: CallId, attempt: u32, delay: Duration, cause: Cause },
    /// A slow attempt was joined by a second one.
    Hedge { call: CallId },
    /// A policy ended a call after at least one attempt.
    GaveUp { call: CallId, attempts: u32, reason: Stop, may_have_taken_effect: bool },
    /// An attempt ended this long after its deadline, so it does not yield or does not obey it.
    Overran { by: Duration },
    /// A call was turned away before it ran.
    Refused { reason: Stop },
    /// A fallback answered.
    Fallback,
    /// A breaker changed state.
    Breaker { from: State, to: State },
    /// A stored result was returned in place of a second run.
    Replayed,
    /// A record was left in doubt, or was met in that state.
    InDoubt,
    /// A record in doubt was settled.
    Settled { how: &'static str },
    /// A lease ran out or passed to another owner.
    LeaseLost,
    /// A store did not carry out `operation`. [`Event::cause`] says why.
    StoreFailed { operation: &'static str },
    /// A value of this many bytes was over the limit, and was not stored.
    TooLarge { bytes: usize },
    /// A stored value could not be read.
    Unreadable,
    /// A cache read was answered by `tier`.
    CacheRead { tier: &'static str },
    /// A cache's loader ran.
    CacheLoad { outcome: &'static str },
    /// A cache key became hot.
    HotKey,
    /// A transaction ended.
    Transaction { outcome: &'static str },
    /// A saga ended or was parked.
    Saga { outcome: &'static str },
    /// An outbox's message was delivered, put off or parked.
    Message { outcome: &'static str },
}

impl What {
    /// The event's name, and the one label that metrics split it by.
    pub fn name_and_label(&self) -> (&'static str, Option<(&'static str, &'static str)>) {
        match self {
            Self::Attempt { class } => {
                ("attempts", Some(("outcome", class.map_or("success", Class::name))))
            }
            Self::Retry { cause, .. } => ("retries", Some(("class", cause.class.name()))),
            Self::Hedge { .. } => ("hedges", None),
            Self::GaveUp { reason, .. } => ("give_ups", Some(("reason", reason.name()))),
            Self::Overran { .. } => ("overruns", None),
            Self::Refused { reason } => ("refusals", Some(("reason", reason.name()))),
            Self::Fallback => ("fallbacks", None),
            Self::Breaker { to, .. } => ("breaker_moves", Some(("to", to.name()))),
            Self::Replayed => ("replays", None),
            Self::InDoubt => ("in_doubt", None),
            Self::Settled { how } => ("settled", Some(("how", how))),
            Self::LeaseLost => ("leases_lost", None),
            Self::StoreFailed { operation } => ("store_failures", Some(("operation", operation))),
            Self::TooLarge { .. } => ("too_large", None),
            Self::Unreadable => ("unreadable", None),
            Self::CacheRead { tier } => ("cache_reads", Some(("tier", tier))),
            Self::CacheLoad { outcome } => ("cache_loads", Some(("outcome", outcome))),
            Self::HotKey => ("hot_keys", None),
            Self::Transaction { outcome } => ("transactions", Some(("outcome", outcome))),
            Self::Saga { outcome } => ("sagas", Some(("outcome", outcome))),
            Self::Message { outcome } => ("messages", Some(("outcome", outcome))),
        }
    }
}

impl What {
    /// The cause of a warning that has only one.
    pub(super) fn only_cause(&self) -> Option<&'static str> {
        Some(match self {
            Self::Overran { .. } => "the attempt blocked its thread, or the runtime was stalled",
            Self::Breaker { from: State::HalfOpen, to: State::Open } => "its probe failed",
            Self::Breaker { to: State::Open, .. } => "too many attempts failed or were slow",
            Self::Breaker { to: State::ForcedOpen | State::Disabled, .. } => "it was told to",
            Self::LeaseLost => "it was not renewed in time",
            Self::TooLarge { .. } => "it is over the limit on size",
            Self::Unreadable => "it is of another type or format",
            _ => return None,
        })
    }
}

impl fmt::Display for What {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Attempt { class: None } => f.write_str("an attempt succeeded"),
            Self::Attempt { class: Some(class) } => {
                write!(f, "an attempt failed: {}", class.name())
            }
            Self::Retry { attempt, delay, cause, .. } => {
                write!(f, "attempt {attempt} failed ({cause}); retrying after {delay:.0?}")
            }
            Self::Hedge { .. } => f.write_str("hedging a slow attempt"),
            Self::GaveUp { attempts, reason, .. } => {
                write!(f, "gave up after attempt {attempts}: {reason}")
            }
            Self::Overran { by } => write!(f, "an attempt overran its deadline by {by:.0?}"),
            Self::Refused { reason } => write!(f, "refused a call: {reason}"),
            Self::Fallback => f.write_str("the fallback answered"),
            Self::Breaker { from, to } => write!(f, "the breaker went from {from} to {to}"),
            Self::Replayed => f.write_str("replayed a stored result"),
            Self::InDoubt => f.write_str("a record is in doubt"),
            Self::Settled { how } => write!(f, "a record in doubt was settled: {how}"),
            Self::LeaseLost => f.write_str("a lease was lost"),
            Self::StoreFailed { operation } => write!(f, "the store failed: {operation}"),
            Self::TooLarge { bytes } => write!(f, "a value of {bytes} bytes is too large to store"),
            Self::Unreadable => f.write_str("a stored value cannot be read"),
            Self::CacheRead { tier } => write!(f, "cache read: {tier}"),
            Self::CacheLoad { outcome } => write!(f, "cache load: {outcome}"),
            Self::HotKey => f.write_str("a key became hot"),
            Self::Transaction { outcome } => write!(f, "transaction: {outcome}"),
            Self::Saga { outcome } => write!(f, "saga: {outcome}"),
            Self::Message { outcome } => write!(f, "message: {outcome}"),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.source.escape_debug(), self.what)?;
        self.id.iter().try_for_each(|id| write!(f, " (ID {id})"))?;
        self.cause.iter().try_for_each(|cause| write!(f, ": {}", cause.escape_debug()))
    }
}

/// Why an attempt failed.
#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    /// The failure's class.
    pub class: Class,
    /// Its status or error kind, if the classifier names one.
    pub kind: Option<Kind>,
    /// The error's own text, only if the call asked for `log_error_text`.
    pub text: Option<String>,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.class.name())?;
        self.kind.iter().try_for_each(|kind| write!(f, ", {kind}"))?;
        // Quoted, so that a line break in it cannot forge a log line.
        self.text.iter().try_for_each(|text| write!(f, ", {text:?}"))
    }
}

/// A random ID that all the attempts of one call share. It prints as 32 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallId([u64; 2]);

impl CallId {
    /// A new ID.
    pub fn random() -> Self {
        Self(rand::random())
    }
}

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.0[0], self.0[1])
    }
}

impl fmt::Debug for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The state of a circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Calls pass and are counted.
    Closed,
    /// Calls are refused for a while.
    Open,
    /// A few probes pass, to see whether the service is back.
    HalfOpen,
    /// Calls are refused until the breaker is reset.
    ForcedOpen,
    /// Calls pass uncounted until the breaker is reset.
    Disabled,
}

impl State {
    /// The name used in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Open => "open",
            Self::HalfOpen => "half_open",
            Self::ForcedOpen => "forced_open",
            Self::Disabled => "disabled",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
