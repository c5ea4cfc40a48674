//! Events as `tracing` records.

use tracing::{debug, info, trace, warn};

use super::{State, What};

/// What an outage raises for every call is `DEBUG` or finer, so that it cannot flood the logs.
/// Retries are `INFO`: the budget bounds them.
pub(super) fn log(name: &str, what: &What, id: Option<&str>, cause: Option<&str>) {
    let event = what.name_and_label().0;
    match what {
        What::Retry { call, attempt, delay, cause } => {
            info!(target: "staunch", name, event, %call, attempt, ?delay, %cause, "{what}");
        }
        What::GaveUp { call, attempts, reason, may_have_taken_effect } => {
            let reason = reason.name();
            debug!(target: "staunch", name, event, %call, attempts, reason, may_have_taken_effect, "{what}");
        }
        What::Saga { outcome } | What::Message { outcome } if outcome.starts_with("parked") => {
            warn!(target: "staunch", name, event, id, cause, "{what}");
        }
        What::Attempt { .. }
        | What::CacheRead { .. }
        | What::Transaction { .. }
        | What::Message { outcome: "delivered" } => {
            trace!(target: "staunch", name, event, "{what}")
        }
        What::Hedge { .. }
        | What::Refused { .. }
        | What::Fallback
        | What::Replayed
        | What::Message { .. }
        | What::Saga { outcome: "waiting" }
        | What::CacheLoad { .. } => debug!(target: "staunch", name, event, "{what}"),
        What::Breaker { to: State::Closed | State::HalfOpen, .. }
        | What::Settled { .. }
        | What::HotKey
        | What::Saga { .. } => info!(target: "staunch", name, event, id, "{what}"),
        What::Breaker { .. }
        | What::Overran { .. }
        | What::InDoubt
        | What::LeaseLost
        | What::StoreFailed { .. }
        | What::TooLarge { .. }
        | What::Unreadable => warn!(target: "staunch", name, event, id, cause, "{what}"),
    }
}
