//! The delays of one call.

use std::time::Duration;

use rand::RngExt;
use staunch_core::{Class, Stop};

use crate::{
    Delays, Retry,
    settings::{RETRIED, rule_index},
};

/// Where one call stands in each of its backoffs.
#[derive(Debug)]
pub(super) struct Schedule {
    general: Delays,
    by_class: [Option<Box<Delays>>; RETRIED.len()],
}

impl Schedule {
    pub(super) fn new(retry: &Retry) -> Self {
        let general = retry.backoff.clone().unwrap_or_default().delays();
        Self { general, by_class: Default::default() }
    }

    /// The delay after `attempts` attempts, of which the last failed as `class`. It is never
    /// shorter than `hint`.
    pub(super) fn next_delay(
        &mut self,
        retry: &Retry,
        attempts: u32,
        class: Class,
        hint: Option<Duration>,
        time_left: Duration,
    ) -> Result<Duration, Stop> {
        let limit = retry.attempts_for(class);
        if attempts >= limit && limit != u32::MAX {
            return Err(Stop::AttemptsExhausted);
        }
        let mut delay = self.delays(retry, class).next().ok_or(Stop::AttemptsExhausted)?;
        if let Some(hint) = hint {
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
