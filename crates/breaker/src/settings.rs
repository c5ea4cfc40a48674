//! The breaker's settings.

use std::{fmt, time::Duration};

use staunch_core::{
    Keyed, SettingError,
    events::{Emitter, Event, Listeners},
    internal::{Assemble, StepSettings},
};

use crate::{Circuit, machine::Command};

/// The settings of a circuit breaker.
///
/// By default it opens when half the calls of the last 10 s failed, by more than chance could
/// explain, or 20 in a row did. In either case the failures must go on for 3 s. It stays open 5 s,
/// then lets one probe through. Each failed probe doubles the wait, up to 60 s.
///
/// ```
/// use staunch::breaker::{Breaker, State};
/// # use std::io;
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
/// let inventory = Breaker::new().build("inventory")?;
/// let stock = inventory.call(|| async { Ok::<_, io::Error>(3) }).await?;
/// assert_eq!((stock, inventory.state()), (3, State::Closed));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Breaker {
    pub(crate) failure_rate: f64,
    pub(crate) window: Span,
    min_calls: Option<u32>,
    pub(crate) consecutive_failures: u32,
    min_span: Option<Duration>,
    pub(crate) slow_calls: Option<(Duration, f64)>,
    pub(crate) open_for: Duration,
    max_open_for: Option<Duration>,
    pub(crate) probes: u32,
    pub(crate) observe_only: bool,
    pub(crate) forced: Option<Command>,
    listeners: Listeners,
}

/// Which calls the rates are taken over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Span {
    Time(Duration),
    Count(u32),
}

impl Span {
    /// How often a call is sampled at the least. A time window forgets its calls in these steps.
    pub(crate) fn step(self) -> Duration {
        match self {
            Self::Time(length) => length / 20,
            Self::Count(_) => Duration::from_millis(500),
        }
    }

    /// Whether a window of this span can go on with the buckets of `other`.
    pub(crate) fn has_buckets_of(self, other: Self) -> bool {
        self == other || matches!((self, other), (Self::Time(_), Self::Time(_)))
    }
}

impl Default for Breaker {
    fn default() -> Self {
        Self {
            failure_rate: 0.5,
            window: Span::Time(Duration::from_secs(10)),
            min_calls: None,
            consecutive_failures: 20,
            min_span: None,
            slow_calls: None,
            open_for: Duration::from_secs(5),
            max_open_for: None,
            probes: 1,
            observe_only: false,
            forced: None,
            listeners: Listeners::default(),
        }
    }
}

impl Breaker {
    /// The longest that a call waits for a probe's result, which it does only after a lull.
    pub const LONGEST_WAIT: Duration = Duration::from_secs(10);

    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The share of failed calls in the window that opens it. The default is 0.5.
    pub fn failure_rate(self, failure_rate: f64) -> Self {
        Self { failure_rate, ..self }
    }

    /// Takes rates over the calls of this long. The default is 10 s.
    pub fn window(self, length: Duration) -> Self {
        Self { window: Span::Time(length), ..self }
    }

    /// Takes rates over this many of the latest calls, however old they are.
    pub fn count_window(self, calls: u32) -> Self {
        Self { window: Span::Count(calls), ..self }
    }

    /// The fewest calls in the window for a rate to count. A smaller count window needs only to be
    /// full.
    ///
    /// By default it is 20, and a time window also allows for chance: the fewer calls it has, the
    /// further above the rate they must be. Setting this takes the rate as it is.
    pub fn min_calls(self, min_calls: u32) -> Self {
        Self { min_calls: Some(min_calls), ..self }
    }

    /// The failures in a row that open it, whatever the rate. The default is 20.
    pub fn consecutive_failures(self, consecutive_failures: u32) -> Self {
        Self { consecutive_failures, ..self }
    }

    /// How long failures must go on before either rule opens it. The default is 3 s, or half the
    /// window if that is less; for hangs in a row whose callers left, it is at most 1 s.
    pub fn min_span(self, min_span: Duration) -> Self {
        Self { min_span: Some(min_span), ..self }
    }

    /// Also opens it when a share `rate` of the window's calls took longer than `slower_than`.
    pub fn slow_calls(self, slower_than: Duration, rate: f64) -> Self {
        Self { slow_calls: Some((slower_than, rate)), ..self }
    }

    /// How long it first stays open. The default is 5 s.
    pub fn open_for(self, open_for: Duration) -> Self {
        Self { open_for, ..self }
    }

    /// The longest it stays open after failed probes. The default is 60 s, or `open_for` if longer.
    pub fn max_open_for(self, longest: Duration) -> Self {
        Self { max_open_for: Some(longest), ..self }
    }

    /// How many probes may run at once, all of which must succeed to close it. The default is 1.
    pub fn probes(self, probes: u32) -> Self {
        Self { probes, ..self }
    }

    /// Changes state and reports it, but refuses no call unless forced open.
    pub fn observe_only(self) -> Self {
        Self { observe_only: true, ..self }
    }

    /// Refuses every call, as [`Circuit::force_open`] does, for as long as this is in the settings.
    pub fn forced_open(self) -> Self {
        Self { forced: Some(Command::ForceOpen), ..self }
    }

    /// Lets every call through, as [`Circuit::disable`] does, for as long as this is in the settings.
    pub fn disabled(self) -> Self {
        Self { forced: Some(Command::Disable), ..self }
    }

    /// Sends `listener` the breaker's events.
    pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.listeners.add(listener);
        self
    }

    /// Starts a breaker. `name` is for events.
    ///
    /// # Errors
    /// A count or a time is 0, a rate is not a share, or two settings contradict each other.
    pub fn build(self, name: &str) -> Result<Circuit, SettingError> {
        self.check().map_err(|error| error.of(name))?;
        Ok(Circuit::new(Emitter::with(name, self.listeners.clone()), Some(self)))
    }

    /// Starts a breaker for each key, and keeps up to `capacity` of them.
    ///
    /// # Errors
    /// A count or a time is 0, a rate is not a share, or two settings contradict each other.
    pub fn build_by_key<K: std::hash::Hash + Eq>(
        self,
        name: &str,
        capacity: usize,
    ) -> Result<Keyed<K, Circuit>, SettingError> {
        self.check().map_err(|error| error.of(name))?;
        let events = Emitter::with(name, self.listeners.clone());
        Ok(Keyed::new(capacity, move || Circuit::new(events.clone(), Some(self.clone()))))
    }

    pub(crate) fn longest_open(&self) -> Duration {
        self.max_open_for.unwrap_or(self.open_for.max(Duration::from_secs(60)))
    }

    pub(crate) fn shortest_outage(&self) -> Duration {
        /// The retry budget carries calls across an outage this long, such as a failover. Opening
        /// sooner would lose them, and refuse others for `open_for` after the service is back.
        const BLIP: Duration = Duration::from_secs(3);
        self.min_span.unwrap_or(match self.window {
            Span::Time(length) => BLIP.min(length / 2),
            Span::Count(_) => BLIP,
        })
    }

    /// Calls whose callers left pile up in the service, and have no retries to be carried across.
    pub(crate) fn shortest_hang(&self) -> Duration {
        self.min_span.unwrap_or(self.shortest_outage().min(Duration::from_secs(1)))
    }

    pub(crate) fn enough_calls(&self) -> u64 {
        let min_calls = self.min_calls.unwrap_or(20);
        match self.window {
            Span::Time(_) => min_calls.into(),
            Span::Count(calls) => min_calls.min(calls).into(),
        }
    }

    /// A number of calls that the user chose is taken at its word.
    pub(crate) fn allows_for_chance(&self) -> bool {
        self.min_calls.is_none() && matches!(self.window, Span::Time(_))
    }

    /// The smallest share of bad calls that can open it.
    pub(crate) fn lowest_rate(&self) -> f64 {
        self.slow_calls.map_or(1.0, |(_, rate)| rate).min(self.failure_rate)
    }
}

impl StepSettings for Breaker {
    fn check(&self) -> Result<(), SettingError> {
        let share = |setting, rate: f64| {
            let fix = "it must be above 0 and at most 1 (0.5 is half)";
            SettingError::unless(rate > 0.0 && rate <= 1.0, setting, rate, fix)
        };
        share("failure_rate", self.failure_rate)?;
        match self.window {
            Span::Time(length) => {
                let fix = "it must be longer than `min_span`";
                SettingError::unless(length > self.shortest_outage(), "window", length, fix)?;
            }
            Span::Count(calls) => {
                let fix = "it must be from 1 to 100,000";
                SettingError::unless((1..=100_000).contains(&calls), "count_window", calls, fix)?;
            }
        }
        SettingError::if_zero("min_calls", self.min_calls.unwrap_or(1))?;
        SettingError::if_zero("consecutive_failures", self.consecutive_failures)?;
        if let Some((slower_than, rate)) = self.slow_calls {
            SettingError::if_instant("slow_calls.slower_than", slower_than)?;
            share("slow_calls.rate", rate)?;
        }
        SettingError::if_instant("open_for", self.open_for)?;
        let (longest, fix) = (self.longest_open(), "it must be at least `open_for`");
        SettingError::unless(longest >= self.open_for, "max_open_for", longest, fix)?;
        let fix = "it must be from 1 to 1,000";
        SettingError::unless((1..=1000).contains(&self.probes), "probes", self.probes, fix)
    }

    fn listeners(&self) -> &Listeners {
        &self.listeners
    }
}

/// Explains the settings in a sentence.
impl fmt::Display for Breaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.forced {
            Some(Command::ForceOpen) => return f.write_str("forced open: refuses every call"),
            Some(_) => return f.write_str("disabled: lets every call through"),
            None => {}
        }
        let percent = |rate: f64| (rate * 1000.0).round() / 10.0;
        write!(f, "opens when {}% of the last ", percent(self.failure_rate))?;
        match self.window {
            Span::Time(length) => write!(f, "{length:?} of calls")?,
            Span::Count(calls) => write!(f, "{calls} calls")?,
        }
        write!(f, " (at least {}) fail", self.enough_calls())?;
        if self.allows_for_chance() {
            f.write_str(" beyond chance")?;
        }
        if let Some((slower_than, rate)) = self.slow_calls {
            write!(f, ", or {}% take over {slower_than:?}", percent(rate))?;
        }
        write!(f, ", or {} in a row fail, ", self.consecutive_failures)?;
        write!(f, "over {:?}; ", self.shortest_outage())?;
        write!(f, "stays open {:?} to {:?}; ", self.open_for, self.longest_open())?;
        write!(f, "probes {} at a time", self.probes)?;
        if self.observe_only { f.write_str("; only observes") } else { Ok(()) }
    }
}
