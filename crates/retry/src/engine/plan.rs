//! The settings that the attempt loop runs on, and what they add up to.

use std::time::Duration;

use staunch_core::{Class, SettingError, internal::StepSettings};

use crate::{Budget, Hedge, Retry, settings::RETRIED};

/// It is shared with `staunch-policy`, whose builder fills it in.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct Plan {
    pub timeout: Option<Duration>,
    pub attempt_timeout: Option<Duration>,
    pub retry: Option<Retry>,
    pub hedge: Option<Hedge>,
}

impl Plan {
    pub fn check(&self) -> Result<(), SettingError> {
        let (total, attempt) = (self.total_limit(), self.attempt_limit());
        total.map_or(Ok(()), |total| SettingError::if_instant("timeout", total))?;
        if let Some(attempt) = attempt {
            SettingError::if_instant("attempt_timeout", attempt)?;
            let fits = total.is_none_or(|total| attempt <= total);
            SettingError::unless(fits, "attempt_timeout", attempt, "it must be at most `timeout`")?;
        }
        self.retry.iter().try_for_each(Retry::check).map_err(|error| error.within("retry"))?;
        self.hedge.iter().try_for_each(Hedge::check).map_err(|error| error.within("hedge"))?;
        match (self.hedge.and_then(|hedge| hedge.after), attempt.or(total)) {
            (Some(after), Some(limit)) => {
                let fix = "it must be shorter than the timeouts";
                SettingError::unless(after < limit, "hedge.after", after, fix)
            }
            _ => Ok(()),
        }
    }

    pub fn total_limit(&self) -> Option<Duration> {
        self.timeout.or_else(|| self.retry.as_ref()?.timeout)
    }

    pub fn attempt_limit(&self) -> Option<Duration> {
        self.attempt_timeout.or_else(|| self.retry.as_ref()?.attempt_timeout)
    }

    /// Hedges are paid for even where nothing is retried.
    pub fn budget(&self) -> Option<Budget> {
        match &self.retry {
            Some(retry) => retry.budget,
            None => self.hedge.map(|_| Budget::default()),
        }
    }

    /// The retry step in words, a line for each point.
    pub fn explain_retry(&self) -> Vec<String> {
        let Some(retry) = &self.retry else { return Vec::new() };
        let attempts = |limit: u32| match limit {
            u32::MAX => "any number of attempts".to_owned(),
            1 => "1 attempt".to_owned(),
            _ => format!("up to {limit} attempts"),
        };
        let backoff = retry.backoff.clone().unwrap_or_default();
        let mut lines = vec![format!("{}; {backoff}", attempts(retry.max_attempts))];

        let retries = retry.max_attempts as usize - 1;
        let delays = backoff.longest_delays().take(retries.min(8));
        let delays: Vec<_> = delays.map(|delay| format!("{delay:?}")).collect();
        if !delays.is_empty() {
            let more = if retries > 8 && delays.len() == 8 { ", …" } else { "" };
            lines.push(format!("delays of at most {}{more}", delays.join(", ")));
        }
        for class in UNHINTED {
            let limit = retry.rule(class).and_then(|rule| rule.max_attempts).map(attempts);
            let backoff = retry.own_backoff(class).map(|backoff| backoff.to_string());
            let parts: Vec<_> = limit.into_iter().chain(backoff).collect();
            if !parts.is_empty() {
                lines.push(format!("when {}: {}", class.name(), parts.join("; ")));
            }
        }
        lines.push(match retry.max_retry_after {
            Duration::MAX => "waits for any hint from the server".to_owned(),
            longest => format!("waits for a hint from the server of up to {longest:?}"),
        });
        lines.push(retry.budget.map_or("no budget".to_owned(), |it| format!("budget: {it}")));
        lines
    }

    /// The most attempts that one call can make, a hedge included.
    pub fn most_attempts(&self) -> Option<u32> {
        self.most_rounds()?.checked_add(self.hedge.is_some().into())
    }

    /// A bound on the time that one call can take, if each attempt can first wait `queueing`.
    pub fn longest_call(&self, queueing: Duration) -> Option<Duration> {
        let by_parts = || {
            let attempt = self.attempt_limit()?.checked_add(queueing)?;
            let attempts = attempt.checked_mul(self.most_attempts()?)?;
            attempts.checked_add(self.longest_delays(self.most_rounds()? - 1)?)
        };
        self.total_limit().into_iter().chain(by_parts()).min()
    }

    fn most_rounds(&self) -> Option<u32> {
        let Some(retry) = &self.retry else { return Some(1) };
        let limits = retry.rules.iter().map(|rule| rule.max_attempts.unwrap_or(retry.max_attempts));
        limits.max().filter(|most| *most != u32::MAX)
    }

    fn longest_delays(&self, retries: u32) -> Option<Duration> {
        let Some(retry) = &self.retry else { return Some(Duration::ZERO) };
        let general = retry.backoff.clone().unwrap_or_default();
        let backoffs =
            UNHINTED.iter().filter_map(|class| retry.own_backoff(*class)).chain([general]);
        let delays = backoffs.flat_map(|it| it.longest_delays().take(retries.min(1000) as usize));
        let hint = retry.max_retry_after.saturating_add(retry.max_retry_after / 5);
        let each = delays.fold(hint, Duration::max);
        let (for_budget, held) = match retry.budget {
            // A call can also be held before its first attempt.
            Some(budget) => (budget.longest_wait(), 1),
            None => (Duration::ZERO, 0),
        };
        each.checked_add(for_budget)?.checked_mul(retries.checked_add(held)?)
    }
}

const UNHINTED: [Class; RETRIED.len()] = [
    Class::Transient,
    Class::Uncertain,
    Class::Overloaded { retry_after: None },
    Class::Throttled { retry_after: None },
    Class::Conflict,
];
