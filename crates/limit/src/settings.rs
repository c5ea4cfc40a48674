//! The settings of the limits.

use std::{fmt, hash::Hash, time::Duration};

use staunch_core::{
    Keyed, SettingError,
    events::{Emitter, Event, Listeners},
};

use crate::Limiter;

/// A fixed limit on the calls in flight, with a first-come, first-served queue.
#[derive(Clone, Debug)]
#[must_use]
pub struct Bulkhead {
    pub(crate) limit: u32,
    pub(crate) queue: u32,
    pub(crate) max_wait: Duration,
    listeners: Listeners,
}

impl Bulkhead {
    /// Up to `limit` calls run, and by default as many again wait, for up to 10 s.
    pub fn new(limit: u32) -> Self {
        let (max_wait, listeners) = (Duration::from_secs(10), Listeners::default());
        Self { limit, queue: limit, max_wait, listeners }
    }

    /// How many calls may wait. With 0, a call that finds no room is refused at once.
    pub fn queue(self, queue: u32) -> Self {
        Self { queue, ..self }
    }

    /// The longest that a call waits. Its deadline can end the wait sooner.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }
}

/// A limit on the calls in flight that finds the service's capacity from its latency.
///
/// It settles where calls take about 1.5 times as long as they do with no load, which keeps the
/// service busy and its queue short. Calls over the limit are refused at once.
#[derive(Clone, Debug)]
#[must_use]
pub struct Adaptive {
    pub(crate) min: u32,
    initial: Option<u32>,
    pub(crate) max: u32,
    listeners: Listeners,
}

impl Default for Adaptive {
    fn default() -> Self {
        Self { min: 1, initial: None, max: 1000, listeners: Listeners::default() }
    }
}

impl Adaptive {
    /// Starts at 20, and stays from 1 to 1,000.
    pub fn new() -> Self {
        Self::default()
    }

    /// The lowest limit.
    pub fn min(self, min: u32) -> Self {
        Self { min, ..self }
    }

    /// The first limit.
    pub fn initial(self, initial: u32) -> Self {
        Self { initial: Some(initial), ..self }
    }

    /// The highest limit.
    pub fn max(self, max: u32) -> Self {
        Self { max, ..self }
    }

    pub(crate) fn first_limit(&self) -> u32 {
        self.initial.unwrap_or(self.min.max(20).min(self.max))
    }
}

/// A limit on how often calls start.
#[derive(Clone, Debug)]
#[must_use]
pub struct RateLimit {
    calls: u32,
    per: Duration,
    pub(crate) burst: u32,
    pub(crate) max_wait: Duration,
    listeners: Listeners,
}

impl RateLimit {
    /// `calls` in each `per`, on average. By default they may all come at once, and a call over
    /// the limit is refused at once.
    pub fn new(calls: u32, per: Duration) -> Self {
        Self { calls, per, burst: calls, max_wait: Duration::ZERO, listeners: Listeners::default() }
    }

    /// `calls` each second.
    pub fn per_second(calls: u32) -> Self {
        Self::new(calls, Duration::from_secs(1))
    }

    /// How many calls may start together after a quiet spell. With 1, calls are evenly spaced.
    pub fn burst(self, burst: u32) -> Self {
        Self { burst, ..self }
    }

    /// Lets a call wait its turn, if that comes within this time and within its deadline.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// The time that one call's allowance takes to come back, rounded so as never to exceed the rate.
    pub(crate) fn period(&self) -> Duration {
        let nanos = self.per.as_nanos().div_ceil(self.calls.max(1).into());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}

/// The limits of one [`Limiter`]. A call takes its slot first, so that no queue stands between the
/// rate limit and the service.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct Limits {
    pub bulkhead: Option<Bulkhead>,
    pub adaptive: Option<Adaptive>,
    pub rate_limit: Option<RateLimit>,
}

impl Limits {
    pub fn check(&self) -> Result<(), SettingError> {
        let size = |setting, value: u32| {
            let fix = "it must be from 1 to 100,000,000";
            SettingError::unless((1..=100_000_000).contains(&value), setting, value, fix)
        };
        if let Some(bulkhead) = &self.bulkhead {
            size("bulkhead.limit", bulkhead.limit)?;
            let fix = "`adaptive` is set too; keep one, and use `adaptive.max` as the fixed limit";
            SettingError::unless(self.adaptive.is_none(), "bulkhead.limit", bulkhead.limit, fix)?;
        }
        if let Some(adaptive @ Adaptive { min, max, .. }) = &self.adaptive {
            size("adaptive.min", *min)?;
            size("adaptive.max", *max)?;
            SettingError::unless(min <= max, "adaptive.min", min, "it must be at most `max`")?;
            let (first, fix) = (adaptive.first_limit(), "it must be from `min` to `max`");
            SettingError::unless((min..=max).contains(&&first), "adaptive.initial", first, fix)?;
        }
        if let Some(rate) = &self.rate_limit {
            // Turns are counted in 64 bits of nanoseconds.
            const YEAR: Duration = Duration::from_secs(366 * 86_400);
            SettingError::if_zero("rate_limit.calls", rate.calls)?;
            SettingError::if_zero("rate_limit.burst", rate.burst)?;
            SettingError::if_instant("rate_limit.per", rate.per)?;
            let fix = "it must be at most a year";
            SettingError::unless(rate.per <= YEAR, "rate_limit.per", rate.per, fix)?;
            let refills = rate.period().saturating_mul(rate.burst) <= 2 * YEAR;
            let fix = "it must be at most two years' worth of calls";
            SettingError::unless(refills, "rate_limit.burst", rate.burst, fix)?;
        }
        Ok(())
    }

    /// The listeners of all the limits.
    pub fn listeners(&self) -> Listeners {
        let mut all = Listeners::default();
        self.bulkhead.iter().for_each(|it| all.extend(&it.listeners));
        self.adaptive.iter().for_each(|it| all.extend(&it.listeners));
        self.rate_limit.iter().for_each(|it| all.extend(&it.listeners));
        all
    }

    /// The longest that a call can wait in all the queues.
    pub fn longest_wait(&self) -> Duration {
        let for_slot = self.bulkhead.as_ref().filter(|it| it.queue > 0).map(|it| it.max_wait);
        let for_turn = self.rate_limit.as_ref().map(|it| it.max_wait);
        for_slot.unwrap_or_default().saturating_add(for_turn.unwrap_or_default())
    }

    fn into_maker(self, name: &str) -> Result<impl Fn() -> Limiter + use<>, SettingError> {
        self.check().map_err(|error| error.of(name))?;
        let events = Emitter::with(name, self.listeners());
        Ok(move || Limiter::new(events.clone(), &self))
    }
}

macro_rules! buildable {
    ($($settings:ident as $field:ident),*) => {$(
        impl $settings {
            /// Sends `listener` an event for each refusal.
            pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
                self.listeners.add(listener);
                self
            }

            /// Starts a limiter. `name` is for events.
            ///
            /// # Errors
            /// A limit, a rate or a burst is 0 or absurdly large. The error names it.
            pub fn build(self, name: &str) -> Result<Limiter, SettingError> {
                Ok(Limits { $field: Some(self), ..Limits::default() }.into_maker(name)?())
            }

            /// Starts a limiter for each key, and keeps up to `capacity` of them.
            ///
            /// # Errors
            /// A limit, a rate or a burst is 0 or absurdly large. The error names it.
            pub fn build_by_key<K: Hash + Eq>(
                self,
                name: &str,
                capacity: usize,
            ) -> Result<Keyed<K, Limiter>, SettingError> {
                let make = Limits { $field: Some(self), ..Limits::default() }.into_maker(name)?;
                Ok(Keyed::new(capacity, make))
            }
        }
    )*};
}

buildable!(Bulkhead as bulkhead, Adaptive as adaptive, RateLimit as rate_limit);

impl fmt::Display for Bulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at once", self.limit)?;
        match self.queue {
            0 => f.write_str(", no queue"),
            queue => write!(f, "; {queue} more wait up to {:?}", self.max_wait),
        }
    }
}

impl fmt::Display for Adaptive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {} at once, starting at {}", self.min, self.max, self.first_limit())
    }
}

impl fmt::Display for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {:?}, in bursts of up to {}", self.calls, self.per, self.burst)?;
        match self.max_wait {
            Duration::ZERO => f.write_str(", no queue"),
            max_wait => write!(f, "; more wait up to {max_wait:?}"),
        }
    }
}
