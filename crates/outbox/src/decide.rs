//! What becomes of a message that was not delivered. Nothing here sleeps or does I/O.

use std::time::Duration;

use staunch_store::due::{Schedule, WorkError};

use crate::storage::{Fate, History};

/// Longer than a rolling deploy, in which an old process meets a new kind of message.
const RETRY_UNREADABLE_FOR: Duration = Duration::from_secs(3600);

/// The settings that decide a message's fate.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub idempotent: bool,
    pub has_hook: bool,
    pub schedule: Schedule,
    pub lease: Duration,
    pub stores_error_text: bool,
}

impl Rules {
    pub fn after_failure(self, before: History, error: &WorkError) -> Fate {
        let (failure, cause) = (error.failure(), error.cause(self.stores_error_text));
        let in_doubt = before.in_doubt || failure.may_have_taken_effect;
        let (waited, tried) = (History { in_doubt, ..before }, before.tried(in_doubt));
        if in_doubt && !self.idempotent {
            return self.ask_later(tried, cause);
        } else if error.is_final() {
            return Fate::Parked { history: tried, cause };
        }
        match error.hint() {
            Some(hint) if error.only_waited() => {
                let delay = Schedule::after_hint(hint);
                Fate::Later { delay, history: waited, cause: Some(cause) }
            }
            hint => retry(self.schedule, tried, hint, cause),
        }
    }

    /// For a message in doubt that must not be repeated. The hook is not asked until the attempt
    /// has had a lease's time to land.
    pub fn ask_later(self, history: History, cause: String) -> Fate {
        match self.has_hook {
            true => retry(self.schedule, history, Some(self.lease), cause),
            false => Fate::Parked { history, cause },
        }
    }

    pub fn after_unreadable(self, before: History) -> Fate {
        let schedule = Schedule { limit: self.schedule.limit.min(RETRY_UNREADABLE_FOR) };
        retry(schedule, before.tried(before.in_doubt), None, "the message cannot be read".into())
    }
}

fn retry(schedule: Schedule, history: History, least: Option<Duration>, cause: String) -> Fate {
    match schedule.delay(history.attempts, least) {
        Some(delay) => Fate::Later { delay, history, cause: Some(cause) },
        None => Fate::Parked { history, cause },
    }
}

impl History {
    pub(crate) fn tried(self, in_doubt: bool) -> Self {
        Self { attempts: self.attempts.saturating_add(1), in_doubt }
    }
}
