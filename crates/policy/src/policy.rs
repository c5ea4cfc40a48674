//! The running policy.

use std::{
    any::Any,
    fmt,
    hash::Hash,
    ops::Deref,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use staunch_breaker::{Breaker, Circuit, State};
use staunch_core::{
    Idle, Keyed, SettingError,
    events::{Emitter, gauges},
    internal::{Assemble, Configure, StepSettings, WeakList},
};
use staunch_limit::{Costing, Limiter};
use staunch_retry::{Engine, Retry};

use crate::PolicyBuilder;

/// The gates of a [`Policy`]. Both are always there, switched off if unused, so that new settings
/// can be taken in place.
pub type PolicyGates = (Circuit, Limiter);

/// How to call one service. Clones are cheap, and share the breaker, the budget and the limits.
///
/// The steps run in a fixed order, outermost first: total timeout, retry or hedge, breaker, limits,
/// attempt timeout. Every call also obeys the current [`Deadline`](staunch_core::Deadline).
/// Printing a policy with `{}` explains it.
///
/// Calls start with the methods of [`Engine`], such as [`call`](Engine::call) and
/// [`idempotent`](Engine::idempotent).
///
/// ```
/// use staunch::Policy;
/// # use std::io;
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
/// let payments = Policy::standard("payments");
/// let receipt = payments.call(|| async { Ok::<_, io::Error>("paid") }).await?;
/// assert_eq!(receipt, "paid");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Policy {
    pub(crate) engine: Arc<Engine<PolicyGates>>,
    member: Arc<Member>,
}

/// A policy's place in its family.
struct Member {
    family: Arc<Mutex<Family>>,
    /// The maps that [`Policy::by_key`] has made from it, whatever their type of key.
    keyed: Mutex<WeakList<dyn Any + Send + Sync>>,
    /// The one among them that [`Policy::by_host`] gives.
    hosts: Mutex<Option<Weak<dyn Any + Send + Sync>>>,
}

/// A policy and those made from it by key, which all have the same settings.
struct Family {
    settings: PolicyBuilder,
    retry_events: Emitter,
    /// The limiters of keys follow this one.
    limiter: Limiter,
    engines: WeakList<Engine<PolicyGates>>,
}

impl Policy {
    /// 30 s in all and 10 s an attempt, with the default [`Retry`] and [`Breaker`].
    /// `name` is for events and errors.
    pub fn standard(name: impl AsRef<str>) -> Self {
        Self::start(Self::builder(name).standard())
    }

    /// A policy with only the steps that you list.
    pub fn builder(name: impl AsRef<str>) -> PolicyBuilder {
        PolicyBuilder::new(name.as_ref())
    }

    pub(crate) fn start(settings: PolicyBuilder) -> Self {
        let limit_events = settings.emitter(Some(&settings.limits.listeners()));
        let limiter = Limiter::new(limit_events, &settings.limits);
        let breaker_events = settings.emitter(settings.breaker.as_ref().map(Breaker::listeners));
        let circuit = Circuit::new(breaker_events, settings.breaker.clone());
        let retry_events = settings.emitter(settings.plan.retry.as_ref().map(Retry::listeners));
        let family = Family {
            settings,
            retry_events,
            limiter: limiter.clone(),
            engines: WeakList::default(),
        };
        Self::join(&Arc::new(Mutex::new(family)), || (circuit, limiter))
    }

    /// `gates` runs under the family's lock, so that it cannot miss new settings.
    fn join(family: &Arc<Mutex<Family>>, gates: impl FnOnce() -> PolicyGates) -> Self {
        let policy = Self::with_engine(family, |Family { settings, retry_events, .. }| {
            Engine::new(retry_events.clone(), (settings.plan(), gates()))
        });
        gauges::watch(Arc::<Engine<_>>::downgrade(&policy.engine));
        policy
    }

    fn with_engine(
        family: &Arc<Mutex<Family>>,
        engine: impl FnOnce(&Family) -> Engine<PolicyGates>,
    ) -> Self {
        let mut locked = family.lock();
        let engine = Arc::new(engine(&locked));
        locked.engines.push(Arc::downgrade(&engine));
        let member =
            Member { family: family.clone(), keyed: Mutex::default(), hosts: Mutex::default() };
        Self { engine, member: Arc::new(member) }
    }

    fn with_limiter(&self, limiter: Limiter) -> Self {
        let gates = (self.circuit().clone(), limiter);
        Self::with_engine(&self.member.family, |_| self.engine.with_gates(gates))
    }

    /// The policy's name.
    pub fn name(&self) -> &str {
        self.engine.name()
    }

    /// The breaker, to read, watch or force. It is disabled if the policy has none. What is forced
    /// on it reaches the breakers of the policy's keys and hosts too.
    pub fn circuit(&self) -> &Circuit {
        &self.engine.gates().0
    }

    /// The limits, to read.
    pub fn limiter(&self) -> &Limiter {
        &self.engine.gates().1
    }

    /// This policy, with its limits counted for one key, such as a tenant. The breaker and the budget
    /// are still this policy's. See [`Limiter::for_key`].
    pub fn limits_for(&self, key: &str) -> Self {
        self.with_limiter(self.limiter().for_key(key))
    }

    /// This policy, for one call whose attempts each take `cost` from the rate limit in place of 1.
    pub fn costing(&self, cost: u32) -> Costing<Self> {
        self.limiter().costing(cost).map(|limiter| self.with_limiter(limiter))
    }

    /// A policy like this one for each key, such as a host, with its own breaker and budget. They
    /// all share this one's limits, and follow its new settings and what is forced on its breaker.
    /// Up to `capacity` are kept.
    pub fn by_key<K: Hash + Eq + Send + Sync + 'static>(&self, capacity: usize) -> Keyed<K, Self> {
        let parent = self.clone();
        let keyed = Keyed::new(capacity, move || {
            let gates = || (parent.circuit().for_key(), parent.limiter().clone());
            Self::join(&parent.member.family, gates)
        });
        self.member.keyed.lock().push(keyed.downgrade());
        keyed
    }

    /// The policies of up to 1,024 hosts. Unlike [`by_key`](Self::by_key), it gives every caller
    /// the same ones, so all the HTTP clients on this policy share each host's breaker and budget.
    pub fn by_host(&self) -> Keyed<String, Self> {
        let mut kept = self.member.hosts.lock();
        let hosts = kept.as_ref().and_then(Weak::upgrade).and_then(Keyed::downcast);
        let hosts = hosts.unwrap_or_else(|| self.by_key(1024));
        *kept = Some(hosts.downgrade());
        hosts
    }

    /// The state of each key's breaker, for the keys of type `K` that [`by_key`](Self::by_key) keeps
    /// now. The hosts of an HTTP client's layer are `String`s.
    pub fn states_by_key<K: Hash + Eq + Clone + Send + Sync + 'static>(&self) -> Vec<(K, State)> {
        let maps: Vec<_> = self.member.keyed.lock().iter().collect();
        let maps = maps.into_iter().filter_map(Keyed::<K, Self>::downcast);
        let policies = maps.flat_map(|map| map.entries());
        policies.map(|(key, policy)| (key, policy.circuit().state())).collect()
    }

    /// The current settings, to change and give to [`reconfigure`](Self::reconfigure).
    pub fn settings(&self) -> PolicyBuilder {
        self.member.family.lock().settings.clone()
    }

    /// Takes new settings while running. The breaker keeps its state, the budget its balance, and
    /// the limits their calls in flight. A call under way keeps its timeouts, attempts and delays.
    /// The name and the listeners stay as they were.
    ///
    /// # Errors
    /// As for [`PolicyBuilder::build`]. Nothing has changed.
    pub fn reconfigure(&self, settings: PolicyBuilder) -> Result<(), SettingError> {
        settings.check()?;
        self.take_checked(settings);
        Ok(())
    }

    pub(crate) fn take_checked(&self, settings: PolicyBuilder) {
        let mut family = self.member.family.lock();
        family.settings.take_steps_of(settings);
        let Family { settings, limiter, engines, .. } = &*family;
        limiter.configure(&settings.limits);
        let mut moves = Vec::new();
        for engine in engines.iter() {
            engine.configure(settings.plan());
            moves.extend(engine.gates().0.configure(settings.breaker.clone()));
        }
        // Listeners may use the policy.
        drop(family);
        moves.into_iter().for_each(|announce| announce());
    }
}

impl Deref for Policy {
    type Target = Engine<PolicyGates>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.engine
    }
}

impl Idle for Policy {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.engine) == 1 && self.circuit().is_quiet() && self.engine.is_quiet()
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings().fmt(f)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Policy").field(&self.name()).finish()
    }
}
