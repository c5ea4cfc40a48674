//! The delays between attempts.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use staunch_core::SettingError;

pub(crate) type Rng = Xoshiro256PlusPlus;
type Sequence = Box<dyn Iterator<Item = Duration> + Send>;

/// The delays between attempts. The default is 100 ms, doubling to 10 s, with full jitter.
///
/// ```
/// use staunch::{Backoff, Jitter};
/// # use std::time::Duration;
/// let backoff = Backoff::exponential(Duration::from_millis(50)).jitter(Jitter::None);
/// let millis: Vec<_> = backoff.delays().take(4).map(|delay| delay.as_millis()).collect();
/// assert_eq!(millis, [50, 100, 200, 400]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Backoff {
    shape: Shape,
    first: Duration,
    factor: Option<f64>,
    max: Duration,
    jitter: Jitter,
    /// The seed of the next call. Calls differ, as they must, but the same way on every run.
    seed: Option<Arc<AtomicU64>>,
}

#[derive(Clone)]
enum Shape {
    Exponential,
    Linear,
    Constant,
    Fibonacci,
    Custom(Arc<dyn Fn() -> Sequence + Send + Sync>),
}

/// How a delay `d` is spread, so that callers that failed together do not return together.
/// No jitter takes a delay above the backoff's cap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Jitter {
    /// Exactly `d`.
    None,
    /// From zero to `d`.
    #[default]
    Full,
    /// From half of `d` to `d`.
    Equal,
    /// From the first delay to three times the previous one, whatever the backoff's shape.
    Decorrelated,
    /// Within 25% of `d`, either way.
    Proportional,
    /// From `d` to 25% more.
    Upward,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::exponential(Duration::from_millis(100))
    }
}

impl Backoff {
    /// `first`, then twice as long each time.
    pub fn exponential(first: Duration) -> Self {
        Self::shaped(Shape::Exponential, first)
    }

    /// `step`, then one `step` longer each time.
    pub fn linear(step: Duration) -> Self {
        Self::shaped(Shape::Linear, step)
    }

    /// `first` times 1, 1, 2, 3, 5, 8 and so on.
    pub fn fibonacci(first: Duration) -> Self {
        Self::shaped(Shape::Fibonacci, first)
    }

    /// Always `delay`. Full jitter applies to this too, unless you choose another.
    pub fn constant(delay: Duration) -> Self {
        Self::shaped(Shape::Constant, delay).max(Duration::MAX)
    }

    /// These delays, with no jitter and no cap unless you add them. Each call takes a fresh copy,
    /// and stops retrying when it runs out.
    pub fn from_delays<I>(delays: I) -> Self
    where
        I: IntoIterator<Item = Duration, IntoIter: Send> + Clone + Send + Sync + 'static,
    {
        Self::from_fn(move || delays.clone().into_iter())
    }

    /// As [`from_delays`](Self::from_delays), with a function that makes each call's iterator.
    pub fn from_fn<I>(make: impl Fn() -> I + Send + Sync + 'static) -> Self
    where
        I: Iterator<Item = Duration> + Send + 'static,
    {
        let shape = Shape::Custom(Arc::new(move || Box::new(make())));
        Self::shaped(shape, Duration::ZERO).max(Duration::MAX).jitter(Jitter::None)
    }

    fn shaped(shape: Shape, first: Duration) -> Self {
        let max = first.max(Duration::from_secs(10));
        Self { shape, first, factor: None, max, jitter: Jitter::Full, seed: None }
    }

    /// The cap on each delay. A growing backoff's default is 10 s, or its first delay if longer.
    pub fn max(self, max: Duration) -> Self {
        Self { max, ..self }
    }

    /// What an exponential backoff multiplies by. The default is 2.
    pub fn factor(self, factor: f64) -> Self {
        Self { factor: Some(factor), ..self }
    }

    /// How delays are spread.
    pub fn jitter(self, jitter: Jitter) -> Self {
        Self { jitter, ..self }
    }

    /// Makes the jitter the same on every run, for tests and simulations.
    pub fn seed(self, seed: u64) -> Self {
        let first = Rng::seed_from_u64(seed).random();
        Self { seed: Some(Arc::new(AtomicU64::new(first))), ..self }
    }

    /// The delays of one call.
    pub fn delays(&self) -> Delays {
        self.delays_or_seeded_by(rand::random)
    }

    pub(crate) fn delays_or_seeded_by(&self, entropy: impl FnOnce() -> u64) -> Delays {
        let seed = self.seed.as_ref().map_or_else(entropy, |seed| seed.fetch_add(1, Relaxed));
        let custom = match &self.shape {
            Shape::Custom(make) => Some(make().into()),
            _ => None,
        };
        let rng = Rng::seed_from_u64(seed);
        Delays { backoff: self.clone(), custom, index: 0, previous: None, rng }
    }

    pub(crate) fn check(&self) -> Result<(), SettingError> {
        let Some(factor) = self.factor else { return Ok(()) };
        let fix = "only an exponential backoff has one";
        SettingError::unless(matches!(self.shape, Shape::Exponential), "factor", factor, fix)?;
        let fix = "it must be a number, at least 1";
        SettingError::unless(factor.is_finite() && factor >= 1.0, "factor", factor, fix)
    }

    /// The most that each delay can be. It leaves the seed alone.
    pub(crate) fn longest_delays(&self) -> impl Iterator<Item = Duration> + use<> {
        let mut delays = Self { seed: None, ..self.clone() }.delays();
        std::iter::from_fn(move || delays.advance(|_, _, longest| longest))
    }

    /// The delay at `index` before jitter and the cap.
    fn nominal(&self, index: u32) -> Duration {
        let times = match self.shape {
            Shape::Exponential => self.factor.unwrap_or(2.0).powf(index.into()),
            Shape::Linear => f64::from(index) + 1.0,
            // The 200th is past every duration.
            Shape::Fibonacci => (0..index.min(200)).fold((1.0, 1.0), |(a, b), _| (b, a + b)).0,
            Shape::Constant | Shape::Custom(_) => return self.first,
        };
        let seconds = self.first.as_secs_f64() * times.min(f64::MAX);
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }
}

/// The delays of one call, from [`Backoff::delays`].
pub struct Delays {
    backoff: Backoff,
    /// Only ever reached through `&mut`; the lock is there to make a call's future `Sync`.
    custom: Option<parking_lot::Mutex<Sequence>>,
    index: u32,
    previous: Option<Duration>,
    pub(crate) rng: Rng,
}

impl Delays {
    fn advance(&mut self, pick: fn(&mut Rng, Duration, Duration) -> Duration) -> Option<Duration> {
        let Backoff { max, jitter, .. } = self.backoff;
        let nominal = match &mut self.custom {
            Some(sequence) => sequence.get_mut().next()?,
            None => self.backoff.nominal(self.index),
        };
        self.index = self.index.saturating_add(1);

        let delay = nominal.min(max);
        if self.previous.is_none() && self.custom.is_some() {
            self.backoff.first = delay;
        }
        let (shortest, longest) = match jitter {
            Jitter::None => return Some(delay),
            Jitter::Full => (Duration::ZERO, delay),
            Jitter::Equal => (delay / 2, delay),
            Jitter::Proportional => (delay - delay / 4, delay.saturating_add(delay / 4)),
            Jitter::Upward => (delay, delay.saturating_add(delay / 4)),
            Jitter::Decorrelated => {
                let first = self.backoff.first;
                (first, self.previous.unwrap_or(first).saturating_mul(3))
            }
        };
        // The range moves under the cap. Clamping each draw would pile them up on it.
        let longest = longest.min(max);
        let delay = pick(&mut self.rng, shortest.min(longest - longest / 5), longest);
        self.previous = Some(delay);
        Some(delay)
    }
}

impl Iterator for Delays {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        self.advance(|rng, shortest, longest| rng.random_range(shortest..=longest))
    }

    fn nth(&mut self, n: usize) -> Option<Duration> {
        if self.custom.is_some() || self.backoff.jitter == Jitter::Decorrelated {
            self.take(n).for_each(drop);
        } else {
            self.index = self.index.saturating_add(n.try_into().unwrap_or(u32::MAX));
        }
        self.next()
    }
}

impl fmt::Debug for Delays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Delays").field(&self.backoff).finish()
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exponential => "exponential",
            Self::Linear => "linear",
            Self::Constant => "constant",
            Self::Fibonacci => "Fibonacci",
            Self::Custom(_) => "custom",
        })
    }
}

/// As in "exponential from 100ms to 10s, full jitter".
impl fmt::Display for Backoff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.shape {
            Shape::Custom(_) => f.write_str("custom")?,
            Shape::Constant => write!(f, "constant {:?}", self.first.min(self.max))?,
            shape => write!(f, "{shape:?} from {:?} to {:?}", self.first.min(self.max), self.max)?,
        }
        self.factor.iter().try_for_each(|factor| write!(f, " by {factor}"))?;
        match self.jitter {
            Jitter::None => f.write_str(", no jitter"),
            jitter => write!(f, ", {} jitter", format!("{jitter:?}").to_lowercase()),
        }
    }
}
