//! What follows a failure. Nothing here sleeps, reads a clock, takes a lock or reports an event.

use std::time::Duration;

use staunch_core::{Class, Failure, Stop};
use tokio::time::Instant;

use super::schedule::Schedule;
use crate::Retry;

/// How far one call has got through its settings.
#[derive(Debug, Default)]
pub(super) struct Progress {
    schedule: Option<Schedule>,
    /// The attempts that only found an earlier one in progress, and the time waited after them.
    polls: u32,
    polled_for: Duration,
    /// The attempts whose time passed while the call waited for the budget.
    skipped: u32,
    /// The hint that runs out last, of all that the call's attempts heard, and when it came.
    hinted: Option<(Class, Instant)>,
}

/// A call whose attempt has just failed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Situation {
    /// With any give-up of an earlier attempt's.
    pub failure: Failure,
    /// What cut off or refused the attempt, if it did not return.
    pub stop: Option<Stop>,
    pub attempts: u32,
    pub idempotent: bool,
    pub can_repeat: bool,
    pub other_attempt_running: bool,
    pub cancelled: bool,
    /// When the call must end.
    pub end: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Decision {
    /// The attempt's result is the call's own final answer.
    Return,
    Stop(Stop),
    AwaitOtherAttempt,
    Retry {
        delay: Duration,
        /// Whether it must also have a turn from the budget.
        budgeted: bool,
    },
}

/// Says what follows a failed attempt.
pub(super) fn decide(
    retry: Option<&Retry>,
    progress: &mut Progress,
    call: Situation,
    now: Instant,
) -> Decision {
    let Situation { failure, stop, .. } = call;
    if failure.class.retry_after() > progress.hint_left(now) {
        progress.hinted = Some((failure.class, now));
    }
    if stop.is_none() && matches!(failure.class, Class::Permanent | Class::Broken) {
        return Decision::Return;
    }
    if call.other_attempt_running {
        return Decision::AwaitOtherAttempt;
    }
    let Some(retry) = retry else { return stop.map_or(Decision::Return, Decision::Stop) };
    let time_left = time_left(call.end, now);
    match stop {
        Some(stop @ (Stop::Cancelled | Stop::DeadlineExceeded)) => return Decision::Stop(stop),
        _ if call.cancelled => return Decision::Stop(Stop::Cancelled),
        _ if time_left.is_zero() => return Decision::Stop(Stop::DeadlineExceeded),
        _ => {}
    }

    // A timeout or a refusal tells the caller more than why it was not retried.
    let not_retried = |reason| Decision::Stop(stop.unwrap_or(reason));
    if failure.retry_forbidden {
        return not_retried(Stop::RetryForbidden);
    }
    if failure.given_up && !retry.retry_refusals {
        return not_retried(Stop::InnerGaveUp);
    }
    if failure.may_have_taken_effect && !call.idempotent {
        return not_retried(Stop::NotIdempotent);
    }
    if !call.can_repeat {
        return not_retried(Stop::NotRepeatable);
    }

    let polling = failure.in_progress && progress.polled_for < retry.max_retry_after;
    progress.polls += u32::from(polling);
    let hint = progress.hint_left(now);
    match progress.next_delay(retry, call.attempts, (failure.class, hint), time_left) {
        Ok(mut delay) => {
            if polling {
                // The server may have hung, so each poll waits longer.
                let longer = delay.saturating_mul(1 << (progress.polls - 1).min(3));
                delay = delay.max(longer.min(time_left / 2));
                progress.polled_for += delay.max(Duration::from_secs(1));
            }
            let budgeted = retry.budget.is_some() && !polling && failure.class != Class::Conflict;
            Decision::Retry { delay, budgeted }
        }
        Err(reason) => not_retried(reason),
    }
}

pub(super) fn time_left(end: Option<Instant>, now: Instant) -> Duration {
    end.map_or(Duration::MAX, |end| end - now)
}

impl Progress {
    /// Lets go of an attempt that the budget had no turn for. Gives the delay until the next, if
    /// the call has one, so that it lasts as long as its settings spell out.
    pub(super) fn skip_attempt(
        &mut self,
        retry: &Retry,
        attempts: u32,
        class: Class,
        time_left: Duration,
    ) -> Option<Duration> {
        self.skipped = self.skipped.saturating_add(1);
        self.next_delay(retry, attempts, (class, None), time_left).ok()
    }

    /// The class of the failure whose hint has longest to run, with what is left of that hint.
    pub(super) fn hinted_class(&self, now: Instant) -> Option<Class> {
        let retry_after = Some(self.hint_left(now)?);
        Some(match self.hinted?.0 {
            Class::Throttled { .. } => Class::Throttled { retry_after },
            _ => Class::Overloaded { retry_after },
        })
    }

    fn hint_left(&self, now: Instant) -> Option<Duration> {
        let (class, heard) = self.hinted?;
        class.retry_after()?.checked_sub(now - heard)
    }

    fn next_delay(
        &mut self,
        retry: &Retry,
        attempts: u32,
        (class, hint): (Class, Option<Duration>),
        time_left: Duration,
    ) -> Result<Duration, Stop> {
        let used = attempts.saturating_sub(self.polls).max(1).saturating_add(self.skipped);
        let schedule = self.schedule.get_or_insert_with(|| Schedule::new(retry));
        schedule.next_delay(retry, used, class, hint, time_left)
    }
}
