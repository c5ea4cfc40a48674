//! The settings of a policy.

use std::time::Duration;

use staunch_breaker::Breaker;
use staunch_core::{
    SettingError,
    events::{Emitter, Event, Listeners},
    internal::StepSettings,
};
use staunch_limit::{Adaptive, Bulkhead, Limits, RateLimit};
use staunch_retry::{Hedge, Plan, Retry};

use crate::Policy;

const STANDARD_TIMEOUT: Duration = Duration::from_secs(30);
const STANDARD_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

/// The settings of a [`Policy`]. It starts empty, and the order of these calls does not matter.
#[derive(Clone, Debug)]
#[must_use]
pub struct PolicyBuilder {
    pub(crate) name: String,
    /// Only what was given. [`plan`](Self::plan) adds the standard timeouts.
    pub(crate) plan: Plan,
    standard_timeouts: bool,
    pub(crate) breaker: Option<Breaker>,
    pub(crate) limits: Limits,
    pub(crate) listeners: Listeners,
}

impl PolicyBuilder {
    pub(crate) fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            plan: Plan::default(),
            standard_timeouts: false,
            breaker: None,
            limits: Limits::default(),
            listeners: Listeners::default(),
        }
    }

    /// Fills in what [`Policy::standard`] has, wherever nothing else is given.
    pub fn standard(mut self) -> Self {
        self.standard_timeouts = true;
        self.plan.retry.get_or_insert_default();
        self.breaker.get_or_insert_default();
        self
    }

    /// The time for the whole call: attempts, delays and queues.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.plan.timeout = Some(timeout);
        self
    }

    /// The time for each attempt, from when it leaves the queues.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.plan.attempt_timeout = Some(timeout);
        self
    }

    /// Retries failures.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.plan.retry = Some(retry);
        self
    }

    /// Hedges the first attempt of idempotent calls.
    pub fn hedge(mut self, hedge: Hedge) -> Self {
        self.plan.hedge = Some(hedge);
        self
    }

    /// Puts each attempt through a circuit breaker.
    pub fn breaker(mut self, breaker: Breaker) -> Self {
        self.breaker = Some(breaker);
        self
    }

    /// Sets a fixed limit on the attempts in flight.
    pub fn bulkhead(mut self, bulkhead: Bulkhead) -> Self {
        self.limits.bulkhead = Some(bulkhead);
        self
    }

    /// Sets a limit on the attempts in flight that follows the service's capacity.
    pub fn adaptive(mut self, adaptive: Adaptive) -> Self {
        self.limits.adaptive = Some(adaptive);
        self
    }

    /// Limits how often attempts start.
    pub fn rate_limit(mut self, rate_limit: RateLimit) -> Self {
        self.limits.rate_limit = Some(rate_limit);
        self
    }

    /// Sends `listener` the events of every step.
    pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.listeners.add(listener);
        self
    }

    /// Starts the policy.
    ///
    /// # Errors
    /// A count or a time is 0, a number is out of its range, or two settings contradict each other,
    /// as an `attempt_timeout` above `timeout` does. The error names the setting.
    pub fn build(self) -> Result<Policy, SettingError> {
        self.check()?;
        Ok(Policy::start(self))
    }

    /// The plan to run. A default timeout is adjusted so that the attempt's never exceeds the total.
    pub(crate) fn plan(&self) -> Plan {
        let mut plan = self.plan.clone();
        if self.standard_timeouts {
            let attempt = plan.attempt_limit();
            let total =
                plan.total_limit().unwrap_or(STANDARD_TIMEOUT.max(attempt.unwrap_or_default()));
            plan.timeout = Some(total);
            plan.attempt_timeout = attempt.or(Some(STANDARD_ATTEMPT_TIMEOUT.min(total)));
        }
        plan
    }

    pub(crate) fn check(&self) -> Result<(), SettingError> {
        let breaker = || self.breaker.iter().try_for_each(Breaker::check);
        (self.plan().check())
            .and_then(|()| breaker().map_err(|error| error.within("breaker")))
            .and_then(|()| self.limits.check())
            .map_err(|error| error.of(&self.name))
    }

    /// Takes the steps of `new`, and keeps its own name and listeners.
    pub(crate) fn take_steps_of(&mut self, new: Self) {
        (self.plan, self.standard_timeouts) = (new.plan, new.standard_timeouts);
        (self.breaker, self.limits) = (new.breaker, new.limits);
    }

    /// Where one step sends its events: to the policy's listeners, and to its own.
    pub(crate) fn emitter(&self, own: Option<&Listeners>) -> Emitter {
        let mut listeners = self.listeners.clone();
        own.inspect(|own| listeners.extend(own));
        Emitter::with(&*self.name, listeners)
    }
}
