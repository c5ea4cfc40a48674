//! The settings of retry.

use std::time::Duration;

use staunch_core::{
    Class, Keyed, SettingError,
    events::{Emitter, Event, Listeners},
    internal::StepSettings,
};

use crate::{Backoff, Budget, Jitter, Plan, Retrier};

/// The classes that can be retried, in the order of [`Retry::rules`].
pub(crate) const RETRIED: [&str; 5] =
    ["transient", "uncertain", "overloaded", "throttled", "conflict"];

pub(crate) fn rule_index(class: Class) -> Option<usize> {
    RETRIED.iter().position(|name| *name == class.name())
}

const DEFAULT_ATTEMPTS: u32 = 3;

/// The settings of retry.
///
/// By default a call gets 3 attempts, with delays from 100 ms doubling to 10 s under full jitter,
/// paid for from a [`Budget`]. The [`Class`] of a failure decides whether it is retried at all.
///
/// ```
/// use staunch::Retry;
/// # use std::io;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), staunch::BoxError> {
/// let retrier = Retry::new().max_attempts(5).build("inventory")?;
/// let answer = retrier.call_with(|attempt| async move {
///     match attempt.number() {
///         1 => Err(io::Error::from(io::ErrorKind::ConnectionRefused)),
///         number => Ok(number),
///     }
/// });
/// assert_eq!(answer.await?, 2);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Retry {
    pub(crate) max_attempts: u32,
    pub(crate) backoff: Option<Backoff>,
    pub(crate) rules: [Rule; RETRIED.len()],
    pub(crate) max_retry_after: Duration,
    pub(crate) budget: Option<Budget>,
    /// Whether it outwaits refusals and inner policies too.
    pub(crate) retry_refusals: bool,
    pub(crate) timeout: Option<Duration>,
    pub(crate) attempt_timeout: Option<Duration>,
    listeners: Listeners,
}

/// The backoff and attempt limit of one [`Class`], where they differ from the rest.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Rule {
    pub(crate) max_attempts: Option<u32>,
    pub(crate) backoff: Option<Backoff>,
}

impl Rule {
    /// A rule that changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A failure of this class is retried while the call has made fewer attempts than this.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts: Some(max_attempts), ..self }
    }

    /// The delays after failures of this class.
    pub fn backoff(self, backoff: Backoff) -> Self {
        Self { backoff: Some(backoff), ..self }
    }

    fn check(&self) -> Result<(), SettingError> {
        SettingError::if_zero("max_attempts", self.max_attempts.unwrap_or(1))?;
        self.backoff.iter().try_for_each(Backoff::check).map_err(|error| error.within("backoff"))
    }
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            max_attempts: DEFAULT_ATTEMPTS,
            backoff: None,
            rules: Default::default(),
            max_retry_after: Duration::from_secs(60),
            budget: Some(Budget::default()),
            retry_refusals: false,
            timeout: None,
            attempt_timeout: None,
            listeners: Listeners::default(),
        }
    }
}

impl Retry {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Exactly `delay` between attempts, with no jitter.
    pub fn every(delay: Duration) -> Self {
        Self::new().backoff(Backoff::constant(delay).jitter(Jitter::None))
    }

    /// For reconnect loops: no attempt limit, no budget and no limit on a server's hint. It also
    /// outwaits an open breaker and inner policies that gave up. Only success, a deadline or a
    /// failure that must not be retried ends the call, so mark it `idempotent` if it can time out.
    pub fn forever() -> Self {
        let unlimited = Self::new().max_attempts(u32::MAX).max_retry_after(Duration::MAX);
        Self { retry_refusals: true, ..unlimited.without_budget() }
    }

    /// The most attempts for one call, the first included. The default is 3, and `u32::MAX` is
    /// no limit.
    ///
    /// With more than 3, one call at a time makes all its attempts whatever the [`Budget`] says.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts, ..self }
    }

    /// The delays between attempts. Conflicts, and throttling or overload with no hint, keep their
    /// own: see [`on_conflict`](Self::on_conflict) and its neighbours.
    pub fn backoff(self, backoff: Backoff) -> Self {
        Self { backoff: Some(backoff), ..self }
    }

    /// The rule for [`Class::Transient`].
    pub fn on_transient(self, rule: Rule) -> Self {
        self.on(Class::Transient, rule)
    }

    /// The rule for [`Class::Uncertain`], which is retried only for idempotent calls.
    pub fn on_uncertain(self, rule: Rule) -> Self {
        self.on(Class::Uncertain, rule)
    }

    /// The rule for [`Class::Overloaded`]. With no hint, its delays are 1 s doubling to 30 s.
    pub fn on_overloaded(self, rule: Rule) -> Self {
        self.on(Class::Overloaded { retry_after: None }, rule)
    }

    /// The rule for [`Class::Throttled`]. With no hint, its delays are 1 s doubling to 30 s.
    pub fn on_throttled(self, rule: Rule) -> Self {
        self.on(Class::Throttled { retry_after: None }, rule)
    }

    /// The rule for [`Class::Conflict`], whose delays are up to 5 ms, doubling to 250 ms.
    pub fn on_conflict(self, rule: Rule) -> Self {
        self.on(Class::Conflict, rule)
    }

    fn on(mut self, class: Class, rule: Rule) -> Self {
        if let Some(index) = rule_index(class) {
            self.rules[index] = rule;
        }
        self
    }

    /// The longest hint from a server that is waited for. A longer one ends the call at once.
    /// The default is 60 s.
    pub fn max_retry_after(self, max_retry_after: Duration) -> Self {
        Self { max_retry_after, ..self }
    }

    /// Replaces the default budget.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// Lets every call use all its attempts, which multiplies the load on a service that is down.
    pub fn without_budget(self) -> Self {
        Self { budget: None, ..self }
    }

    /// The time for the whole call, delays included. A policy's own `timeout` takes precedence.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The time for each attempt. A policy's own `attempt_timeout` takes precedence.
    pub fn attempt_timeout(self, timeout: Duration) -> Self {
        Self { attempt_timeout: Some(timeout), ..self }
    }

    /// Sends `listener` the events of every call.
    pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.listeners.add(listener);
        self
    }

    /// Makes a retrier, whose calls share one budget. `name` is for events.
    ///
    /// # Errors
    /// A count or a time is 0, or a number is out of its range. The error names the setting.
    pub fn build(self, name: &str) -> Result<Retrier, SettingError> {
        let (events, plan) = self.into_plan(name)?;
        Ok(Retrier::new(events, plan))
    }

    /// Makes a retrier, with its own budget, for each key, and keeps up to `capacity` of them.
    ///
    /// # Errors
    /// A count or a time is 0, or a number is out of its range. The error names the setting.
    pub fn build_by_key<K: std::hash::Hash + Eq>(
        self,
        name: &str,
        capacity: usize,
    ) -> Result<Keyed<K, Retrier>, SettingError> {
        let (events, plan) = self.into_plan(name)?;
        Ok(Keyed::new(capacity, move || Retrier::new(events.clone(), plan.clone())))
    }

    pub(crate) fn into_parts(self, name: &str) -> (Emitter, Plan) {
        (Emitter::with(name, self.listeners.clone()), Plan { retry: Some(self), ..Plan::default() })
    }

    fn into_plan(self, name: &str) -> Result<(Emitter, Plan), SettingError> {
        let (events, plan) = self.into_parts(name);
        plan.check().map_err(|error| error.of(name))?;
        Ok((events, plan))
    }

    /// Whether the user asked for more attempts than the default, for failures of `class`.
    pub(crate) fn is_persistent(&self, class: Class) -> bool {
        self.attempts_for(class) > DEFAULT_ATTEMPTS
    }

    pub(crate) fn attempts_for(&self, class: Class) -> u32 {
        self.rule(class).and_then(|rule| rule.max_attempts).unwrap_or(self.max_attempts)
    }

    pub(crate) fn rule(&self, class: Class) -> Option<&Rule> {
        Some(&self.rules[rule_index(class)?])
    }

    /// The backoff that follows a failure of `class`.
    pub fn backoff_for(&self, class: Class) -> Backoff {
        self.own_backoff(class).or_else(|| self.backoff.clone()).unwrap_or_default()
    }

    /// The backoff of `class`, if it does not use the general one.
    pub(crate) fn own_backoff(&self, class: Class) -> Option<Backoff> {
        let (first, max, jitter) = match (class, &self.rule(class)?.backoff) {
            (_, Some(chosen)) => return Some(chosen.clone()),
            (Class::Conflict, _) => (5, 250, Jitter::Full),
            (
                Class::Overloaded { retry_after: None } | Class::Throttled { retry_after: None },
                _,
            ) => (1_000, 30_000, Jitter::Upward),
            _ => return None,
        };
        let millis = Duration::from_millis;
        Some(Backoff::exponential(millis(first)).max(millis(max)).jitter(jitter))
    }
}

impl StepSettings for Retry {
    fn listeners(&self) -> &Listeners {
        &self.listeners
    }

    fn check(&self) -> Result<(), SettingError> {
        Rule { max_attempts: Some(self.max_attempts), backoff: self.backoff.clone() }.check()?;
        for (class, rule) in RETRIED.iter().zip(&self.rules) {
            rule.check().map_err(|error| error.within(&format!("on_{class}")))?;
        }
        self.budget.iter().try_for_each(Budget::check).map_err(|error| error.within("budget"))
    }
}
