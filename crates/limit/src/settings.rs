//! The settings of the limits.

use std::{fmt, hash::Hash, time::Duration};

use staunch_core::{
    Keyed, SettingError, Stop,
    events::{Emitter, Event, Listeners},
    internal::Assemble,
};

use crate::{LimitStore, Limiter, sharing::Sharing};

/// A fixed limit on the calls in flight, with a first-come, first-served queue.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
/// let exports = staunch::Bulkhead::new(2).queue(10).build("exports")?;
/// exports.call(|| async { std::io::Result::Ok(()) }).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Bulkhead {
    pub(crate) limit: u32,
    pub(crate) queue: u32,
    pub(crate) max_wait: Duration,
    pub(crate) sharing: Sharing,
    listeners: Listeners,
}

impl Bulkhead {
    /// Up to `limit` calls run, and by default as many again wait, for up to 10 s.
    pub fn new(limit: u32) -> Self {
        let (max_wait, listeners) = (Duration::from_secs(10), Listeners::default());
        Self { limit, queue: limit, max_wait, sharing: Sharing::default(), listeners }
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
///
/// ```
/// use staunch::{Adaptive, Policy};
///
/// let search = Policy::builder("search").standard().adaptive(Adaptive::new().max(200)).build()?;
/// # Ok::<(), staunch::SettingError>(())
/// ```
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
///
/// ```
/// use staunch::RateLimit;
/// # use std::{io, time::Duration};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), staunch::BoxError> {
/// let texts = RateLimit::per_second(1).build("sms")?;
/// let send = || async { Ok::<_, io::Error>(()) };
/// texts.call(send).await?;
/// let refused = texts.call(send).await.unwrap_err();
/// assert_eq!(refused.retry_after(), Some(Duration::from_secs(1)));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RateLimit {
    pub(crate) calls: u32,
    pub(crate) per: Duration,
    pub(crate) strict: bool,
    pub(crate) burst: u32,
    pub(crate) max_wait: Duration,
    pub(crate) sharing: Sharing,
    listeners: Listeners,
}

impl RateLimit {
    /// `calls` in each `per`, on average. By default they may all come at once, and a call over
    /// the limit is refused at once.
    pub fn new(calls: u32, per: Duration) -> Self {
        Self {
            calls,
            per,
            strict: false,
            burst: calls,
            max_wait: Duration::ZERO,
            sharing: Sharing::default(),
            listeners: Listeners::default(),
        }
    }

    /// `calls` each second.
    pub fn per_second(calls: u32) -> Self {
        Self::new(calls, Duration::from_secs(1))
    }

    /// Never lets more than `calls` start in any span of `per`. Use it for someone else's quota.
    pub fn strict(self) -> Self {
        Self { strict: true, ..self }
    }

    /// How many calls may start together after a quiet spell. With 1, calls are evenly spaced.
    pub fn burst(self, burst: u32) -> Self {
        Self { burst, ..self }
    }

    /// Lets a call wait its turn, if that comes within this time and within its deadline.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    #[inline]
    pub(crate) fn check_cost(&self, cost: u32) -> Result<(), Stop> {
        if cost <= self.burst { Ok(()) } else { Err(Stop::cost_too_high(cost, self.burst)) }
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
            bulkhead.sharing.check().map_err(|error| error.within("bulkhead"))?;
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
            let (fits, fix) =
                (!rate.strict || rate.burst == rate.calls, "`strict` is set too; keep one");
            SettingError::unless(fits, "rate_limit.burst", rate.burst, fix)?;
            rate.sharing.check().map_err(|error| error.within("rate_limit"))?;
        }
        Ok(())
    }

    fn sharings(&self) -> impl Iterator<Item = &Sharing> {
        let bulkhead = self.bulkhead.iter().map(|it| &it.sharing);
        bulkhead.chain(self.rate_limit.iter().map(|it| &it.sharing))
    }

    /// Whether a limit is to be shared, and has not been told where.
    pub fn lacks_a_store(&self) -> bool {
        self.sharings().any(|it| it.store.as_ref().is_some_and(LimitStore::is_missing))
    }

    /// Gives `store` to the shared limits that lack one.
    pub fn share_through(&mut self, store: &LimitStore) {
        let bulkhead = self.bulkhead.iter_mut().map(|it| &mut it.sharing.store);
        let stores = bulkhead.chain(self.rate_limit.iter_mut().map(|it| &mut it.sharing.store));
        stores.flatten().filter(|it| it.is_missing()).for_each(|it| *it = store.clone());
    }

    /// Makes each shared limit a local one, of the size of one process's share.
    pub fn divide_among(&mut self, processes: u32) {
        let processes = processes.max(1);
        if let Some(it) = self.bulkhead.as_mut().filter(|it| it.sharing.is_on()) {
            (it.limit, it.sharing) = ((it.limit / processes).max(1), Sharing::default());
        }
        if let Some(it) = self.rate_limit.as_mut().filter(|it| it.sharing.is_on()) {
            let calls = (it.calls / processes).max(1);
            // A share of less than one call is a call less often.
            it.per = it.per.mul_f64((f64::from(processes) / f64::from(it.calls)).max(1.0));
            (it.calls, it.burst) = (calls, (it.burst / processes).max(1));
            it.sharing = Sharing::default();
        }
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
                let limits = Limits { $field: Some(self), ..Limits::default() };
                let (is_local, fix) = (!limits.sharings().any(Sharing::is_on), "a shared limit's keys are text; use `build`, then `for_key`");
                SettingError::unless(is_local, "shared", true, fix).map_err(|error| error.of(name))?;
                Ok(Keyed::new(capacity, limits.into_maker(name)?))
            }
        }
    )*};
}

buildable!(Bulkhead as bulkhead, Adaptive as adaptive, RateLimit as rate_limit);

macro_rules! shareable {
    ($($settings:ident),*) => {$(
        impl $settings {
            /// Makes this one limit for all the processes that give it the same name and the same
            /// Redis. Pass a `&Redis`. While Redis is away, each process keeps to its share.
            pub fn shared(mut self, redis: impl Into<LimitStore>) -> Self {
                self.sharing.store = Some(redis.into());
                self
            }

            /// Counts at least this many processes when working out a share. Without it, a process
            /// that has never reached Redis has no share, and refuses every call.
            pub fn processes(mut self, processes: u32) -> Self {
                self.sharing.processes = Some(processes);
                self
            }
        }
    )*};
}

shareable!(Bulkhead, RateLimit);

impl fmt::Display for Bulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at once{}", self.limit, self.sharing)?;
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
        let Self { calls, per, burst, sharing, .. } = self;
        match self.strict {
            true => write!(f, "at most {calls} in any {per:?}{sharing}")?,
            false => write!(f, "{calls} in {per:?}{sharing}, in bursts of up to {burst}")?,
        }
        match self.max_wait {
            Duration::ZERO => f.write_str(", no queue"),
            max_wait => write!(f, "; more wait up to {max_wait:?}"),
        }
    }
}
