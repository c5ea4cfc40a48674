//! The running policy.

use std::{
    fmt,
    hash::Hash,
    sync::{Arc, Weak},
    task::{Context, Poll},
};

use parking_lot::Mutex;
use staunch_breaker::{Breaker, Circuit};
use staunch_core::{Idle, Keyed, SettingError, Stop, Verdict, events::Emitter};
use staunch_limit::Limiter;
use staunch_retry::{
    Retry,
    engine::{Engine, Steps},
};

use crate::PolicyBuilder;

/// How to call one service. Clones are cheap, and share the breaker, the budget and the limits.
///
/// The steps run in a fixed order, outermost first: total timeout, retry or hedge, breaker, limits,
/// attempt timeout. Every call also obeys the current [`Deadline`](staunch_core::Deadline).
/// Printing a policy with `{}` explains it.
#[derive(Clone)]
pub struct Policy(Arc<Shared>);

/// Every step is always here, switched off if unused, so that new settings can be taken in place.
struct Shared {
    engine: Engine,
    circuit: Circuit,
    limiter: Limiter,
    family: Arc<Mutex<Family>>,
}

/// A policy and those made from it by key, which all have the same settings.
struct Family {
    settings: PolicyBuilder,
    retry_events: Emitter,
    breaker_events: Emitter,
    members: Vec<Weak<Shared>>,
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
        let events = settings.emitter(Some(&settings.limits.listeners()));
        let limiter = Limiter::new(events, &settings.limits);
        let retry_events = settings.emitter(settings.plan.retry.as_ref().map(Retry::listeners));
        let breaker_events = settings.emitter(settings.breaker.as_ref().map(Breaker::listeners));
        let family = Family { settings, retry_events, breaker_events, members: Vec::new() };
        Self::in_family(Arc::new(Mutex::new(family)), limiter)
    }

    fn in_family(family: Arc<Mutex<Family>>, limiter: Limiter) -> Self {
        let Family { settings, retry_events, breaker_events, members } = &mut *family.lock();
        let engine = Engine::new(retry_events.clone(), settings.plan.clone());
        let circuit = Circuit::new(breaker_events.clone(), settings.breaker.clone());
        let shared = Arc::new(Shared { engine, circuit, limiter, family: family.clone() });
        // Sweeping only when the list is full keeps it within a few times the living members.
        if members.len() == members.capacity() {
            members.retain(|member| member.strong_count() > 0);
            members.reserve(members.len());
        }
        members.push(Arc::downgrade(&shared));
        Self(shared)
    }

    staunch_retry::call_methods!();

    /// The policy's name.
    pub fn name(&self) -> &str {
        self.0.engine.events().name()
    }

    /// The breaker, to read, watch or force. It is disabled if the policy has none.
    pub fn circuit(&self) -> &Circuit {
        &self.0.circuit
    }

    /// The limits, to read.
    pub fn limiter(&self) -> &Limiter {
        &self.0.limiter
    }

    /// A policy like this one for each key, such as a host, with its own breaker and budget. They
    /// all share this one's limits, and follow its new settings. Up to `capacity` are kept.
    pub fn by_key<K: Hash + Eq>(&self, capacity: usize) -> Keyed<K, Self> {
        let (family, limiter) = (self.0.family.clone(), self.0.limiter.clone());
        Keyed::new(capacity, move || Self::in_family(family.clone(), limiter.clone()))
    }

    /// The current settings, to change and give to [`reconfigure`](Self::reconfigure).
    pub fn settings(&self) -> PolicyBuilder {
        self.0.family.lock().settings.clone()
    }

    /// Takes new settings while running. The breaker keeps its state, the budget its balance, and
    /// the limits their calls in flight. The name and the listeners stay as they were.
    ///
    /// # Errors
    /// A setting makes no sense. Nothing has changed.
    pub fn reconfigure(&self, settings: PolicyBuilder) -> Result<(), SettingError> {
        settings.check()?;
        self.take_checked(settings);
        Ok(())
    }

    pub(crate) fn take_checked(&self, settings: PolicyBuilder) {
        let mut family = self.0.family.lock();
        family.settings.take_steps_of(settings);
        let Family { settings, members, .. } = &*family;
        self.0.limiter.configure(&settings.limits);
        let mut moves = Vec::new();
        for member in members.iter().filter_map(Weak::upgrade) {
            member.engine.configure(settings.plan.clone());
            moves.extend(member.circuit.configure(settings.breaker.clone()));
        }
        // Listeners may use the policy.
        drop(family);
        moves.into_iter().for_each(|announce| announce());
    }
}

/// What an attempt holds of the breaker and the limits.
#[derive(Default)]
pub struct Ticket {
    breaker: staunch_breaker::Ticket,
    past_breaker: bool,
    limits: staunch_limit::Ticket,
}

#[doc(hidden)]
impl Steps for Policy {
    type Ticket = Ticket;

    #[inline]
    fn engine(&self) -> &Engine {
        &self.0.engine
    }

    #[inline]
    fn poll_admit(&self, ticket: &mut Ticket, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        if !std::mem::replace(&mut ticket.past_breaker, true) {
            self.0.circuit.admit_into(&mut ticket.breaker)?;
        }
        self.0.limiter.poll_admit(&mut ticket.limits, cx)
    }

    /// The breaker may have opened meanwhile, and time in a queue is not the service's latency.
    fn readmit(&self, ticket: &mut Ticket) -> Result<(), Stop> {
        self.0.circuit.settle(&mut ticket.breaker, Verdict::Unsent);
        self.0.circuit.admit_into(&mut ticket.breaker)
    }

    #[inline]
    fn settle(&self, ticket: &mut Ticket, verdict: Verdict) {
        ticket.past_breaker = false;
        self.0.circuit.settle(&mut ticket.breaker, verdict);
        self.0.limiter.settle(&mut ticket.limits, verdict);
    }
}

impl Idle for Policy {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && self.0.circuit.is_quiet() && self.0.engine.is_quiet()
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
