//! Whether to retry a failure, and when. Nothing here sleeps or reads a clock.

use std::time::Duration;

use rand::RngExt;
use staunch_core::{Class, Stop};

use crate::{
    Delays, Retry,
    settings::{RETRIED, rule_index},
};

/// Where one call stands in each of its backoffs.
#[derive(Debug)]
pub(crate) struct Schedule {
    general: Delays,
    by_class: [Option<Box<Delays>>; RETRIED.len()],
}

impl Schedule {
    pub(crate) fn new(retry: &Retry) -> Self {
        let general = retry.backoff.clone().unwrap_or_default().delays();
        Self { general, by_class: Default::default() }
    }

    /// The delay after `attempts` attempts, of which the last failed as `class`.
    pub(crate) fn next_delay(
        &mut self,
        retry: &Retry,
        attempts: u32,
        class: Class,
        time_left: Duration,
    ) -> Result<Duration, Stop> {
        let limit = retry.rule(class).and_then(|rule| rule.max_attempts);
        let limit = limit.unwrap_or(retry.max_attempts);
        if attempts >= limit && limit != u32::MAX {
            return Err(Stop::AttemptsExhausted);
        }
        let mut delay = self.delays(retry, class).next().ok_or(Stop::AttemptsExhausted)?;
        if let Some(hint) = class.retry_after() {
            if hint > retry.max_retry_after || hint >= time_left {
                return Err(Stop::retry_after_too_long(hint));
            }
            // Everyone got the same hint. Spread them after it, but leave time for the attempt.
            let spread = (hint / 5).min((time_left - hint) / 2);
            delay = delay.max(hint + self.general.rng.random_range(Duration::ZERO..=spread));
        }
        if delay >= time_left && time_left != Duration::MAX {
            return Err(Stop::DeadlineExceeded);
        }
        Ok(delay)
    }

    fn delays(&mut self, retry: &Retry, class: Class) -> &mut Delays {
        let Some((index, backoff)) = rule_index(class).zip(retry.own_backoff(class)) else {
            return &mut self.general;
        };
        // Seeded from the general backoff, so that one seed fixes every delay of the call.
        let entropy = || self.general.rng.random();
        self.by_class[index].get_or_insert_with(|| Box::new(backoff.delays_or_seeded_by(entropy)))
    }
}
