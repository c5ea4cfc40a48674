//! The counters that each kind of part has.

/// A kind of part that raises events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named as the part is")]
pub enum Part {
    Retry,
    Fallback,
    Breaker,
    Limit,
    Idempotency,
    Lock,
    Cache,
    Database,
    Saga,
    Outbox,
}

/// An event's name, its label, and that label's values with spaces between them.
#[cfg(feature = "metrics")]
type Counters = (&'static str, &'static str, &'static str);

#[cfg(feature = "metrics")]
impl Part {
    pub(super) fn counters(self) -> &'static [Counters] {
        match self {
            Self::Retry => &[
                (
                    "attempts",
                    "outcome",
                    "success transient uncertain overloaded throttled conflict permanent broken",
                ),
                ("retries", "class", "transient uncertain overloaded throttled conflict"),
                (
                    "give_ups",
                    "reason",
                    "attempts_exhausted budget_exhausted not_idempotent not_repeatable inner_gave_up \
                     retry_forbidden retry_after_too_long deadline_exceeded attempt_timed_out \
                     cancelled circuit_open rate_limited at_capacity refresh_failed",
                ),
                ("refusals", "reason", "paused deadline_exceeded cancelled misconfigured"),
                ("hedges", "", ""),
                ("overruns", "", ""),
                ("fallbacks", "", ""),
            ],
            Self::Fallback => &[("fallbacks", "", "")],
            Self::Breaker => &[
                ("breaker_moves", "to", "closed open half_open forced_open disabled"),
                ("refusals", "reason", "circuit_open"),
            ],
            Self::Limit => &[
                (
                    "refusals",
                    "reason",
                    "rate_limited cost_too_high at_capacity limit_store_away deadline_exceeded \
                     cancelled",
                ),
                ("store_failures", "operation", "share"),
            ],
            Self::Idempotency => &[
                ("replays", "", ""),
                ("in_doubt", "", ""),
                ("settled", "how", "found never_happened resolved forgotten safe_to_rerun steps"),
                ("leases_lost", "", ""),
                ("too_large", "", ""),
                ("unreadable", "", ""),
                (
                    "store_failures",
                    "operation",
                    "read claim renew complete release take_over reopen reconcile gauges give_up",
                ),
            ],
            Self::Lock => {
                &[("leases_lost", "", ""), ("store_failures", "operation", "renew release")]
            }
            Self::Cache => &[
                ("cache_reads", "tier", "local redis loader coalesced filter stale"),
                ("cache_loads", "outcome", "success failure"),
                ("hot_keys", "", ""),
                ("too_large", "", ""),
                ("unreadable", "", ""),
                ("store_failures", "operation", "claim fill invalidate replication serialise"),
            ],
            Self::Database => &[
                ("transactions", "outcome", "committed rolled_back uncertain unused"),
                ("store_failures", "operation", "after_commit"),
            ],
            Self::Saga => &[
                ("sagas", "outcome", "done undone settled waiting parked abandoned"),
                ("leases_lost", "", ""),
                ("store_failures", "operation", "create read write renew claim parked purge"),
            ],
            Self::Outbox => &[
                ("messages", "outcome", "delivered waiting parked_no_effect parked_in_doubt"),
                ("leases_lost", "", ""),
                ("store_failures", "operation", "claim renew record gauges"),
            ],
        }
    }
}
