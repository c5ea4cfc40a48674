//! What follows a step's failure. Nothing here sleeps or does I/O.

use std::time::Duration;

use staunch_core::Class;
use staunch_store::due::Schedule;

use crate::{ParkReason, StepError, definition::Definition, progress::Retry};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Decision {
    Wait(Duration),
    TurnBack,
    Park(ParkReason),
}

impl<I> Definition<I> {
    /// Whether a saga that has come to this step can no longer be undone.
    pub fn is_committed(&self, step: usize, in_doubt: bool) -> bool {
        self.steps[..step + usize::from(in_doubt)].iter().any(|step| step.kind.irreversible)
    }

    /// `retry` already counts this failure.
    pub fn after_action(
        &self,
        step: usize,
        retry: &Retry,
        error: &StepError,
        deadline_has_ended: bool,
    ) -> Decision {
        let is_committed = self.is_committed(step, retry.in_doubt);
        let may_repeat = !retry.in_doubt || self.steps[step].kind.idempotent;
        let limit = if is_committed { self.retry_undo_for } else { self.retry_for };
        let would_turn_back = deadline_has_ended || error.failure().class == Class::Broken;
        match delay(limit, retry, error) {
            Some(delay) if may_repeat && (is_committed || !would_turn_back) => {
                Decision::Wait(delay)
            }
            _ if !is_committed => Decision::TurnBack,
            _ if retry.in_doubt => Decision::Park(ParkReason::StepInDoubt),
            _ => Decision::Park(ParkReason::StepFailed),
        }
    }

    /// The delay before an undo is tried again, or `None` if the saga must be parked.
    pub fn after_undo(&self, retry: &Retry, error: &StepError) -> Option<Duration> {
        delay(self.retry_undo_for, retry, error)
    }
}

fn delay(limit: Duration, retry: &Retry, error: &StepError) -> Option<Duration> {
    let hint = error.hint();
    if error.found_no_room() {
        return hint.map(Schedule::after_hint);
    }
    let is_worth_waiting = !error.is_final() && hint.is_none_or(|hint| hint <= limit);
    Schedule { limit }.delay(retry.failures, hint).filter(|_| is_worth_waiting)
}
