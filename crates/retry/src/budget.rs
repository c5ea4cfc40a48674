//! The retry budget.

use std::time::Duration;

use staunch_core::{
    SettingError,
    stripe::Padded,
    tally::{Collector, Mutex, Tally},
};
use tokio::time::Instant;

/// How many retries a policy may spend across all its calls.
///
/// A retry or a hedge costs 1, and a retry that succeeds gets it back. Successes earn credit, not
/// requests, so a service that is down earns none; and credit decays, so a good hour cannot pay
/// for a storm. A small reserve, refilled by a trickle, keeps retries alive for rare calls.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Budget {
    reserve: u32,
    per_success: f64,
    decay: Duration,
    trickle: f64,
}

impl Default for Budget {
    fn default() -> Self {
        // Steady credit is `per_success × decay`, or 160 ms of traffic: enough to retry every call
        // caught in a 100 ms blip, and under 2% of the calls in a 10 s outage.
        Self { reserve: 10, per_success: 0.1, decay: Duration::from_millis(1600), trickle: 2.0 }
    }
}

impl Budget {
    /// The default budget.
    pub fn new() -> Self {
        Self::default()
    }

    /// The retries on hand at the start and after a quiet spell. The default is 10.
    pub fn reserve(self, reserve: u32) -> Self {
        Self { reserve, ..self }
    }

    /// The credit that each success earns. The default is 0.1.
    pub fn per_success(self, per_success: f64) -> Self {
        Self { per_success, ..self }
    }

    /// The time in which unspent credit falls to 37%. The default is 1.6 s.
    pub fn decay(self, decay: Duration) -> Self {
        Self { decay, ..self }
    }

    /// The retries added to the reserve each second. The default is 2.
    pub fn trickle(self, per_second: f64) -> Self {
        Self { trickle: per_second, ..self }
    }

    pub(crate) fn check(&self) -> Result<(), SettingError> {
        let amount = |setting, value: f64| {
            let fix = "it must be from 0 to a million";
            SettingError::unless((0.0..=1e6).contains(&value), setting, value, fix)
        };
        amount("per_success", self.per_success)?;
        amount("trickle", self.trickle)?;
        SettingError::if_instant("decay", self.decay)
    }
}

impl std::fmt::Display for Budget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { reserve, per_success, decay, trickle } = self;
        write!(f, "{per_success} for each success, decaying in {decay:?}, ")?;
        write!(f, "and a reserve of {reserve} refilled at {trickle} a second")
    }
}

/// The balance of a running budget.
#[derive(Debug)]
pub(crate) struct Account {
    successes: Tally,
    balance: Padded<Mutex<Balance>>,
}

#[derive(Debug)]
struct Balance {
    settings: Budget,
    collector: Collector,
    as_of: Instant,
    credit: f64,
    /// How far the reserve is below full.
    drawn: f64,
}

impl Account {
    pub(crate) fn new(settings: Budget) -> Self {
        let (collector, as_of) = (Collector::default(), Instant::now());
        let balance = Balance { settings, collector, as_of, credit: 0.0, drawn: 0.0 };
        Self { successes: Tally::default(), balance: Padded(Mutex::new(balance)) }
    }

    pub(crate) fn configure(&self, settings: Budget) {
        self.update(|balance| balance.settings = settings);
    }

    #[inline]
    pub(crate) fn earn(&self) {
        if self.successes.wants_timing() { self.earn_now() } else { self.successes.add() }
    }

    #[inline(never)]
    fn earn_now(&self) {
        self.update(|balance| balance.credit += balance.settings.per_success);
    }

    /// Pays for one retry, if there is enough.
    pub(crate) fn spend(&self) -> bool {
        self.update(|balance| {
            let from_credit = balance.credit.min(1.0);
            let drawn = balance.drawn + (1.0 - from_credit);
            let affordable = drawn <= balance.settings.reserve.into();
            if affordable {
                (balance.credit, balance.drawn) = (balance.credit - from_credit, drawn);
            }
            affordable
        })
    }

    pub(crate) fn refund(&self) {
        self.update(|balance| {
            let to_reserve = balance.drawn.min(1.0);
            balance.drawn -= to_reserve;
            balance.credit += 1.0 - to_reserve;
        });
    }

    /// Whether a fresh account would allow no more than this one.
    pub(crate) fn is_full(&self) -> bool {
        self.update(|balance| balance.drawn == 0.0)
    }

    fn update<R>(&self, step: impl FnOnce(&mut Balance) -> R) -> R {
        self.balance.0.with(|balance| {
            let now = Instant::now();
            let Budget { per_success, decay, trickle, .. } = balance.settings;
            let left_since = |then: Instant| (-(now - then).div_duration_f64(decay)).exp();
            let (successes, at) = balance.collector.collect(&self.successes, now);
            let earned = successes as f64 * per_success * left_since(at);
            balance.credit = balance.credit * left_since(balance.as_of) + earned;
            balance.drawn =
                (balance.drawn - trickle * (now - balance.as_of).as_secs_f64()).max(0.0);
            balance.as_of = now;
            step(balance)
        })
    }
}
