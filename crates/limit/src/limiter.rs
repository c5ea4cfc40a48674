//! The running limits.

use std::{
    fmt,
    future::poll_fn,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, RwLock};
use staunch_core::{
    ByError, Class, Classify, Error, Idle, Keyed, Stop,
    events::{
        Emitter, Part,
        gauges::{self, Gauge, Gauges},
    },
    gate::Call,
    internal::{Assemble, Configure, Padded},
};

use crate::{
    Costing, Limits, Permit,
    adaptive::Controller,
    cost::Cost,
    rate::Rate,
    sharing::{SharedLimits, Usage},
    slots::Slots,
};

/// How many keys' limits are kept in memory.
const KEYS: usize = 100_000;

/// A running bulkhead, adaptive limit or rate limit. Clones share it.
#[derive(Clone)]
pub struct Limiter {
    pub(crate) state: Arc<State>,
    /// `None` if each call costs 1.
    pub(crate) cost: Option<Arc<Cost>>,
}

pub(crate) struct State {
    pub counts_slots: AtomicBool,
    pub adapts: AtomicBool,
    pub limits_rate: AtomicBool,
    pub shares_slots: AtomicBool,
    pub shares_rate: AtomicBool,
    pub events: Emitter,
    pub slots: Slots,
    pub controller: Padded<Mutex<Option<Controller>>>,
    pub rate: Arc<Rate>,
    pub current: Arc<RwLock<Current>>,
    keys: OnceLock<Keyed<String, Limiter>>,
}

/// What a new key's limiter starts from.
#[derive(Clone, Default)]
pub(crate) struct Current {
    limits: Arc<Limits>,
    pub shared: SharedLimits,
}

impl Limiter {
    fn without_limits(events: Emitter) -> Self {
        let state = State {
            counts_slots: AtomicBool::new(false),
            adapts: AtomicBool::new(false),
            limits_rate: AtomicBool::new(false),
            shares_slots: AtomicBool::new(false),
            shares_rate: AtomicBool::new(false),
            events,
            slots: Slots::new(),
            controller: Padded::default(),
            rate: Arc::default(),
            current: Arc::default(),
            keys: OnceLock::new(),
        };
        Self { state: Arc::new(state), cost: None }
    }

    /// The same limits for one key, such as a tenant, counted apart from this limiter's and from
    /// every other key's. Up to 100,000 keys are kept, and the idle ones make room.
    pub fn for_key(&self, key: &str) -> Self {
        let keys = self.state.keys.get_or_init(|| {
            let (events, parent) = (self.state.events.clone(), self.state.current.clone());
            Keyed::from_key(KEYS, move |key: &String| {
                let limiter = Self::without_limits(events.clone());
                limiter.state.follow(key, &SharedLimits::default(), &parent.read());
                limiter
            })
        });
        Self { cost: self.cost.clone(), ..keys.get(key) }
    }

    /// This limiter, for one call that takes `cost` from the rate limit in place of 1.
    pub fn costing(&self, cost: u32) -> Costing<Self> {
        let cost = Cost::new(cost);
        Costing { limited: Self { state: self.state.clone(), cost: Some(cost.clone()) }, cost }
    }

    /// Runs `work` once the limit lets it.
    ///
    /// # Cancel safety
    /// Dropping the future gives up its place in the queue, or its slot.
    #[inline]
    pub fn call<T, E: Classify, F: Future<Output = Result<T, E>>>(
        &self,
        work: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<T, Error<E>>> {
        Call::new(self).call(work)
    }

    /// Classes whole results with `classifier`, so that an adaptive limit sees a failure in an `Ok`.
    pub fn classify<C>(&self, classifier: C) -> Call<&Self, C> {
        Call::new(self).classify(classifier)
    }

    /// Classes errors with a function.
    pub fn classify_err<E, F: Fn(&E) -> Class>(&self, classify: F) -> Call<&Self, ByError<F>> {
        Call::new(self).classify_err(classify)
    }

    /// Waits for leave for one call that you make yourself. Keep the permit until the call ends.
    ///
    /// # Errors
    /// [`Stop::AtCapacity`], [`Stop::RateLimited`], or the end of the current deadline.
    pub async fn acquire(&self) -> Result<Permit, Stop> {
        let mut permit = Permit::new(self.clone());
        poll_fn(|cx| permit.poll_admit(cx)).await?;
        Ok(permit)
    }

    /// The limit on calls in flight, if there is one.
    pub fn limit(&self) -> Option<u32> {
        self.state.limit()
    }

    /// The calls of this process that hold a slot.
    pub fn in_flight(&self) -> u32 {
        self.state.in_flight()
    }

    /// The calls of this process that wait for a slot.
    pub fn waiting(&self) -> u32 {
        self.state.waiting()
    }
}

impl Assemble<&Limits> for Limiter {
    fn new(events: Emitter, limits: &Limits) -> Self {
        let limiter = Self::without_limits(events.of(Part::Limit));
        limiter.configure(limits);
        gauges::watch(Arc::<State>::downgrade(&limiter.state));
        limiter
    }
}

impl Configure<&Limits> for Limiter {
    type Rest = ();

    /// Calls in flight still count.
    fn configure(&self, limits: &Limits) {
        let mut shared = self.state.current.read().shared.clone();
        shared.configure(&self.state.events, limits);
        self.state.take(Current { limits: Arc::new(limits.clone()), shared });
    }
}

impl State {
    fn take(&self, new: Current) {
        let before = std::mem::replace(&mut *self.current.write(), new.clone());
        let Limits { bulkhead, adaptive, rate_limit } = &*new.limits;
        let shares_slots = bulkhead.as_ref().is_some_and(|it| it.sharing.is_on());
        let bulkhead = bulkhead.as_ref().filter(|_| !shares_slots);

        let mut controller = self.controller.0.lock();
        *controller = adaptive.as_ref().map(|settings| {
            let mut controller = controller.take().unwrap_or_else(|| Controller::new(settings));
            controller.configure(settings);
            controller
        });
        let limit = bulkhead.map(|it| it.limit).or(controller.as_ref().map(Controller::limit));
        limit.inspect(|limit| self.slots.set_limit(*limit));
        let (room, max_wait) = bulkhead.map(|it| (it.queue, it.max_wait)).unwrap_or_default();
        self.slots.set_queue(room, max_wait);
        self.shares_slots.store(shares_slots, Relaxed);
        self.counts_slots.store(limit.is_some() || shares_slots, Relaxed);
        self.adapts.store(controller.is_some(), Relaxed);
        drop(controller);

        self.rate.configure(rate_limit.as_ref());
        self.shares_rate.store(rate_limit.as_ref().is_some_and(|it| it.sharing.is_on()), Relaxed);
        self.limits_rate.store(rate_limit.is_some(), Relaxed);

        for (key, limiter) in self.keys.get().map(Keyed::entries).unwrap_or_default() {
            limiter.state.follow(&key, &before.shared, &new);
        }
    }

    /// Takes the settings of the limiter that this one is a key of.
    fn follow(&self, key: &str, before: &SharedLimits, parent: &Current) {
        let mut shared = self.current.read().shared.clone();
        shared.follow(key, before, &parent.shared);
        self.take(Current { limits: parent.limits.clone(), shared });
    }

    fn limit(&self) -> Option<u32> {
        let fixed = self.current.read().limits.bulkhead.as_ref().map(|it| it.limit);
        fixed.or_else(|| self.adapts.load(Relaxed).then(|| self.slots.limit()))
    }

    fn shared_slots(&self) -> Usage {
        self.current.read().shared.slots.as_ref().map(|it| it.usage()).unwrap_or_default()
    }

    fn in_flight(&self) -> u32 {
        self.slots.in_flight() + self.shared_slots().own as u32
    }

    fn waiting(&self) -> u32 {
        self.slots.waiting() + self.shared_slots().waiting
    }
}

impl Gauges for State {
    fn name(&self) -> &str {
        self.events.name()
    }

    fn read(&self) -> Vec<(Gauge, f64)> {
        let Some(limit) = self.limit() else { return Vec::new() };
        let keys = self.keys.get().map(Keyed::entries).unwrap_or_default();
        let total =
            |of: fn(&Self) -> u32| of(self) + keys.iter().map(|(_, it)| of(&it.state)).sum::<u32>();
        let values = [
            ("limit", limit),
            ("limit_in_flight", total(Self::in_flight)),
            ("limit_waiting", total(Self::waiting)),
        ];
        values.map(|(gauge, value)| ((gauge, None), value.into())).into()
    }
}

impl Idle for Limiter {
    fn is_idle(&self) -> bool {
        let shared_rate = self.state.current.read().shared.rate.clone();
        self.state.rate.is_rested() && shared_rate.is_none_or(|it| it.usage().own == 0)
    }

    fn is_irreplaceable(&self) -> bool {
        Arc::strong_count(&self.state) > 1 || self.state.shared_slots().own > 0
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.state.events.name();
        f.debug_struct("Limiter").field("name", &name).field("limit", &self.limit()).finish()
    }
}
