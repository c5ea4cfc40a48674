//! Why staunch ended a call.

use std::time::Duration;

use crate::{Class, Classify, Failure, Kind};

/// Why staunch ended a call, or never began it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Stop {
    /// Every allowed attempt failed.
    #[error("every allowed attempt failed")]
    AttemptsExhausted,
    /// The service showed no sign of working, or too many retries have failed of late.
    #[error("the retry budget is spent")]
    BudgetExhausted,
    /// The attempt may have taken effect, and the call is not marked idempotent.
    #[error("not retried, because the call is not marked idempotent")]
    NotIdempotent,
    /// The request could not be copied for another attempt.
    #[error("not retried, because the request cannot be copied")]
    NotRepeatable,
    /// A policy inside the attempt had already given up.
    #[error("not retried, because an inner policy gave up")]
    InnerGaveUp,
    /// The server said not to retry.
    #[error("not retried, because the server said not to")]
    RetryForbidden,
    /// The server's hint is beyond the deadline, or beyond the longest accepted.
    #[error("the server asked for a wait of {retry_after:?}, which is too long")]
    #[non_exhaustive]
    RetryAfterTooLong {
        /// The server's hint.
        retry_after: Duration,
    },
    /// The deadline passed, or would have before the next attempt.
    #[error("the deadline left no more time")]
    DeadlineExceeded,
    /// The last attempt ran past the attempt timeout.
    #[error("the attempt timed out")]
    AttemptTimedOut,
    /// The deadline's token was cancelled.
    #[error("the call was cancelled")]
    Cancelled,
    /// The breaker is open.
    #[error("the circuit breaker is open; come back in {retry_after:.1?}")]
    #[non_exhaustive]
    CircuitOpen {
        /// When the breaker may next admit a call.
        retry_after: Duration,
    },
    /// The server has told every call to wait, so this one was not sent.
    #[error("not sent, because the server asked for a wait; come back in {retry_after:.1?}")]
    #[non_exhaustive]
    Paused {
        /// What is left of the server's hint.
        retry_after: Duration,
    },
    /// The rate limit is used up.
    #[error("the rate limit is used up; come back in {retry_after:.1?}")]
    #[non_exhaustive]
    RateLimited {
        /// When the limit next has room.
        retry_after: Duration,
    },
    /// A shared limit cannot reach its Redis, and this process has no share that it may use.
    #[error("not sent, because the Redis of a shared limit is away, or has only just come back")]
    LimitStoreAway,
    /// The call's cost is more than the rate limit's burst, so no wait would help.
    #[error("the call costs {cost}, but the rate limit never allows more than {most} at once")]
    #[non_exhaustive]
    CostTooHigh {
        /// The call's cost.
        cost: u32,
        /// The highest cost that can pass.
        most: u32,
    },
    /// A bulkhead or an adaptive limit has no room.
    #[error("too many calls are in flight")]
    #[non_exhaustive]
    AtCapacity {
        /// When there is likely to be room, where that is known.
        retry_after: Option<Duration>,
    },
    /// A poll's time ran out before its value was ready.
    #[error("the value was not ready in time")]
    NotReady,
    /// The value that the call needs, such as a token, could not be fetched.
    #[error("the refresh failed")]
    RefreshFailed,
    /// A batch's closure did not give one result for each item.
    #[error("the batch was not answered with one result for each item")]
    WrongResultCount,
    /// A setting of a one-off retry makes no sense, or a shared limit has no Redis. Nothing ran.
    #[error("a setting makes no sense")]
    Misconfigured,
    /// An idempotency layer did not run the request.
    #[error(transparent)]
    Idempotency(KeyRefusal),
}

/// Why an idempotency layer did not run a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyRefusal {
    /// No valid key could be made from the request.
    #[error("the request has no valid idempotency key")]
    InvalidKey,
    /// The key belongs to another request.
    #[error("the idempotency key was used for a different request")]
    Mismatch,
    /// The first request with this key is still running.
    #[error("the first request with this idempotency key is still running")]
    InProgress,
    /// Nobody knows whether the first request with this key took effect.
    #[error("the first request with this idempotency key is in doubt")]
    InDoubt,
    /// The first request finished, but its result was not stored or cannot be read.
    #[error("the first request with this idempotency key finished, but cannot be replayed")]
    Unreplayable,
    /// The store failed or is full. Nothing ran.
    #[error("the idempotency store is unavailable")]
    Store,
    /// The name or a setting of the layer's `Idempotency` makes no sense.
    #[error("idempotency is misconfigured")]
    Misconfigured,
}

impl Stop {
    /// [`Stop::RetryAfterTooLong`].
    pub fn retry_after_too_long(retry_after: Duration) -> Self {
        Self::RetryAfterTooLong { retry_after }
    }

    /// [`Stop::CircuitOpen`].
    pub fn circuit_open(retry_after: Duration) -> Self {
        Self::CircuitOpen { retry_after }
    }

    /// [`Stop::Paused`].
    pub fn paused(retry_after: Duration) -> Self {
        Self::Paused { retry_after }
    }

    /// [`Stop::RateLimited`].
    pub fn rate_limited(retry_after: Duration) -> Self {
        Self::RateLimited { retry_after }
    }

    /// [`Stop::CostTooHigh`].
    pub fn cost_too_high(cost: u32, most: u32) -> Self {
        Self::CostTooHigh { cost, most }
    }

    /// [`Stop::AtCapacity`].
    pub fn at_capacity(retry_after: Option<Duration>) -> Self {
        Self::AtCapacity { retry_after }
    }

    /// When to come back, where that is known.
    pub fn retry_after(self) -> Option<Duration> {
        match self {
            Self::RetryAfterTooLong { retry_after }
            | Self::CircuitOpen { retry_after }
            | Self::Paused { retry_after }
            | Self::RateLimited { retry_after } => Some(retry_after),
            Self::AtCapacity { retry_after } => retry_after,
            Self::LimitStoreAway => Some(Duration::from_secs(1)),
            _ => None,
        }
    }

    /// The name used in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::AttemptsExhausted => "attempts_exhausted",
            Self::BudgetExhausted => "budget_exhausted",
            Self::NotIdempotent => "not_idempotent",
            Self::NotRepeatable => "not_repeatable",
            Self::InnerGaveUp => "inner_gave_up",
            Self::RetryForbidden => "retry_forbidden",
            Self::RetryAfterTooLong { .. } => "retry_after_too_long",
            Self::DeadlineExceeded => "deadline_exceeded",
            Self::AttemptTimedOut => "attempt_timed_out",
            Self::Cancelled => "cancelled",
            Self::CircuitOpen { .. } => "circuit_open",
            Self::Paused { .. } => "paused",
            Self::RateLimited { .. } => "rate_limited",
            Self::LimitStoreAway => "limit_store_away",
            Self::CostTooHigh { .. } => "cost_too_high",
            Self::AtCapacity { .. } => "at_capacity",
            Self::NotReady => "not_ready",
            Self::RefreshFailed => "refresh_failed",
            Self::WrongResultCount => "wrong_result_count",
            Self::Idempotency(KeyRefusal::InvalidKey) => "invalid_key",
            Self::Idempotency(KeyRefusal::Mismatch) => "key_mismatch",
            Self::Idempotency(KeyRefusal::InProgress) => "key_in_progress",
            Self::Idempotency(KeyRefusal::InDoubt) => "key_in_doubt",
            Self::Idempotency(KeyRefusal::Unreplayable) => "key_unreplayable",
            Self::Idempotency(KeyRefusal::Store) => "key_store",
            Self::Misconfigured | Self::Idempotency(KeyRefusal::Misconfigured) => "misconfigured",
        }
    }
}

/// A `Stop` alone does not say what came before it, so all but the refusals count as in doubt.
/// [`Error`](crate::Error) knows better.
impl Classify for Stop {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        let refusal = |class: Class| Failure::from(class).local().given_up();
        let retry_after = self.retry_after();
        match self {
            Self::DeadlineExceeded | Self::AttemptTimedOut => Class::Uncertain.into(),
            Self::AttemptsExhausted
            | Self::BudgetExhausted
            | Self::NotIdempotent
            | Self::NotRepeatable
            | Self::InnerGaveUp
            | Self::RetryAfterTooLong { .. } => Failure::from(Class::Uncertain).given_up(),
            Self::RetryForbidden => Failure::from(Class::Uncertain).retry_forbidden(),
            Self::Cancelled => refusal(Class::Uncertain),
            Self::CircuitOpen { .. }
            | Self::Paused { .. }
            | Self::AtCapacity { .. }
            | Self::LimitStoreAway => refusal(Class::Overloaded { retry_after }).in_doubt(false),
            Self::RateLimited { .. } => refusal(Class::Throttled { retry_after }),
            Self::NotReady | Self::RefreshFailed => refusal(Class::Transient),
            Self::WrongResultCount => refusal(Class::Broken),
            Self::Misconfigured | Self::CostTooHigh { .. } => refusal(Class::Permanent),
            Self::Idempotency(why) => match why {
                KeyRefusal::InvalidKey | KeyRefusal::Mismatch | KeyRefusal::Misconfigured => {
                    refusal(Class::Permanent)
                }
                KeyRefusal::InProgress => Failure::from(Class::Uncertain).local(),
                KeyRefusal::InDoubt | KeyRefusal::Unreplayable => refusal(Class::Broken),
                KeyRefusal::Store => Failure::from(Class::Transient).local(),
            },
        }
    }

    fn kind(&self) -> Option<Kind> {
        Some(Kind::Named(self.name()))
    }
}
