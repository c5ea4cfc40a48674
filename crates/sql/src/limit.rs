//! Keeping the server's limit on a statement in line with the current deadline.

use std::time::Duration;

/// A statement may outlive its deadline on the server by this, or by a tenth of the time left.
const SLACK: Duration = Duration::from_millis(20);

/// The limit of one transaction. A limit of `None` is no limit.
pub(crate) struct StatementLimit {
    /// The server's or the user's, which a deadline must not lengthen.
    own: Option<Duration>,
    /// What the server has now, if that is known.
    current: Option<Option<Duration>>,
    /// Whether the transaction has ever replaced the limit that it began with.
    has_changed: bool,
}

impl StatementLimit {
    pub fn new(own: Option<Duration>) -> Self {
        Self { own, current: Some(own), has_changed: false }
    }

    /// The SQL that suits the limit to the time `left`, if it has drifted. The server counts from
    /// the start of each statement, so an old limit grows too long.
    pub fn update(&mut self, left: Option<Duration>) -> Option<String> {
        let wanted = [left, self.own].into_iter().flatten().min();
        let serves = match (self.current, wanted) {
            (Some(Some(current)), Some(wanted)) => {
                current >= wanted && current - wanted <= SLACK.max(wanted / 10)
            }
            (current, wanted) => current == Some(wanted),
        };
        if serves {
            return None;
        }
        // Zero is no limit to the server, so a limit is rounded up.
        let round_up =
            |limit: Duration| limit.as_nanos().div_ceil(1_000_000).clamp(1, i32::MAX as u128);
        let millis = wanted.map(|limit| round_up(limit) as u64);
        (self.current, self.has_changed) = (Some(millis.map(Duration::from_millis)), true);
        Some(format!("SET LOCAL statement_timeout = {}", millis.unwrap_or(0)))
    }

    /// The server has this limit. If it is not the one that was set here, it is the user's.
    pub fn found(&mut self, limit: Option<Duration>) {
        if self.current.is_some_and(|current| current != limit) {
            (self.own, self.has_changed) = (limit, true);
        }
        self.current = Some(limit);
    }

    /// Rolling back to a savepoint also undoes the limits that were set after it.
    pub fn forget(&mut self) {
        self.current.take_if(|_| self.has_changed);
    }
}
