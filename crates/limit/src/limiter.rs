//! The running limits.

use std::{
    fmt,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use parking_lot::{Mutex, RwLock};
use staunch_core::{
    Classify, Error, Idle, Stop, Verdict,
    events::{Emitter, What},
    stripe::Padded,
};
use tokio::time::Instant;

use crate::{Limits, adaptive::Controller, queue::Wait, rate::Rate, slots::Slots};

/// A running bulkhead, adaptive limit or rate limit. Clones share it.
#[derive(Clone)]
pub struct Limiter(Arc<Shared>);

struct Shared {
    counts_slots: AtomicBool,
    adapts: AtomicBool,
    limits_rate: AtomicBool,
    events: Emitter,
    slots: Slots,
    controller: Padded<Mutex<Option<Controller>>>,
    rate: RwLock<Option<Arc<Rate>>>,
}

/// A call's way through the limits, as plain data. Its holder must settle it, even when dropped.
#[derive(Default)]
pub struct Ticket {
    stage: Stage,
    wait: Option<Wait>,
    holds_slot: bool,
    /// Read only for an adaptive limit.
    started: Option<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    WantsSlot,
    WantsTurn,
    Admitted,
}

impl Limiter {
    /// `limits` must have been checked.
    #[doc(hidden)]
    pub fn new(events: Emitter, limits: &Limits) -> Self {
        let (counts_slots, adapts, limits_rate, controller, rate) = Default::default();
        let slots = Slots::new();
        let shared = Shared { counts_slots, adapts, limits_rate, events, slots, controller, rate };
        let limiter = Self(Arc::new(shared));
        limiter.configure(limits);
        limiter
    }

    /// Takes limits that have been checked. Calls in flight still count.
    #[doc(hidden)]
    pub fn configure(&self, limits: &Limits) {
        let shared = &*self.0;
        let mut controller = shared.controller.0.lock();
        *controller = limits.adaptive.as_ref().map(|settings| {
            let mut controller = controller.take().unwrap_or_else(|| Controller::new(settings));
            controller.configure(settings);
            controller
        });
        let bulkhead = limits.bulkhead.as_ref();
        let limit = bulkhead.map(|it| it.limit).or(controller.as_ref().map(Controller::limit));
        limit.inspect(|limit| shared.slots.set_limit(*limit));
        let (room, max_wait) = bulkhead.map(|it| (it.queue, it.max_wait)).unwrap_or_default();
        shared.slots.set_queue(room, max_wait);
        shared.counts_slots.store(limit.is_some(), Relaxed);
        shared.adapts.store(controller.is_some(), Relaxed);

        let mut rate = shared.rate.write();
        *rate = limits.rate_limit.as_ref().and_then(|settings| {
            let unchanged = rate.take().filter(|rate| rate.has(settings));
            unchanged.or_else(|| Rate::new(settings).map(Arc::new))
        });
        shared.limits_rate.store(rate.is_some(), Relaxed);
    }

    /// Runs `work` once the limit lets it.
    ///
    /// # Cancel safety
    /// Dropping the future gives up its place in the queue, or its slot.
    pub async fn call<T, E: Classify, F: Future<Output = Result<T, E>>>(
        &self,
        work: impl FnOnce() -> F,
    ) -> Result<T, Error<E>> {
        let mut permit = Permit::new(self);
        poll_fn(|cx| permit.poll_admit(cx)).await.map_err(Error::refused)?;
        let result = work().await;
        let failure = result.as_ref().err().map(E::failure);
        permit.settle(Verdict::of(failure));
        Error::lift(result, failure)
    }

    /// Waits for leave for one call that you make yourself. Keep the permit until the call ends.
    ///
    /// # Errors
    /// [`Stop::AtCapacity`], [`Stop::RateLimited`], or the end of the current deadline.
    pub async fn acquire(&self) -> Result<Permit<Self>, Stop> {
        let mut permit = Permit::new(self.clone());
        poll_fn(|cx| permit.poll_admit(cx)).await?;
        Ok(permit)
    }

    /// The limit on calls in flight, if there is one.
    pub fn limit(&self) -> Option<u32> {
        self.0.counts_slots.load(Relaxed).then(|| self.0.slots.limit())
    }

    /// The calls that hold a slot.
    pub fn in_flight(&self) -> u32 {
        self.0.slots.in_flight()
    }

    /// The calls that wait for a slot.
    pub fn waiting(&self) -> u32 {
        self.0.slots.waiting()
    }

    #[doc(hidden)]
    #[inline]
    pub fn poll_admit(&self, ticket: &mut Ticket, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        while !self.try_admit(ticket)? {
            ready!(self.poll_wait(ticket, cx))?;
        }
        Poll::Ready(Ok(()))
    }

    /// Goes as far as it can without waiting. True if the call may start.
    #[inline]
    pub(crate) fn try_admit(&self, ticket: &mut Ticket) -> Result<bool, Stop> {
        let shared = &*self.0;
        if ticket.wait.is_some() {
            return Ok(false);
        }
        if ticket.stage == Stage::WantsSlot && shared.counts_slots.load(Relaxed) {
            ticket.wait = shared.slots.take().map_err(|reason| self.refuse(reason))?;
            if ticket.wait.is_some() {
                return Ok(false);
            }
            ticket.holds_slot = true;
        }
        if ticket.stage != Stage::Admitted && shared.limits_rate.load(Relaxed) {
            ticket.stage = Stage::WantsTurn;
            ticket.wait = self.take_turn()?;
            if ticket.wait.is_some() {
                return Ok(false);
            }
        }
        ticket.stage = Stage::Admitted;
        if ticket.holds_slot && shared.adapts.load(Relaxed) {
            ticket.started = Some(Instant::now());
        }
        Ok(true)
    }

    fn take_turn(&self) -> Result<Option<Wait>, Stop> {
        let turn = self.0.rate.read().as_ref().map_or(Ok(None), Rate::take);
        turn.map_err(|reason| self.refuse(reason))
    }

    #[cold]
    fn poll_wait(&self, ticket: &mut Ticket, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        let Some(wait) = &mut ticket.wait else { return Poll::Ready(Ok(())) };
        let outcome = ready!(wait.as_mut().poll(cx));
        ticket.wait = None;
        outcome.map_err(|reason| self.refuse(reason))?;
        if ticket.stage == Stage::WantsSlot {
            (ticket.holds_slot, ticket.stage) = (true, Stage::WantsTurn);
        } else {
            ticket.stage = Stage::Admitted;
        }
        Poll::Ready(Ok(()))
    }

    #[cold]
    fn refuse(&self, reason: Stop) -> Stop {
        self.0.events.emit(What::Refused { reason });
        reason
    }

    /// Gives back what the ticket holds, and leaves it as new.
    #[doc(hidden)]
    #[inline]
    pub fn settle(&self, ticket: &mut Ticket, verdict: Verdict) {
        ticket.stage = Stage::WantsSlot;
        ticket.wait = None;
        if std::mem::take(&mut ticket.holds_slot) {
            if let Some(started) = ticket.started.take() {
                self.learn(started, verdict);
            }
            self.0.slots.release();
        }
    }

    fn learn(&self, started: Instant, verdict: Verdict) {
        if verdict == Verdict::Unsent {
            return;
        }
        // An abandoned call would have taken at least as long as it did.
        let (took, healthy) = (started.elapsed(), verdict != Verdict::Unhealthy);
        let slots = &self.0.slots;
        if let Some(controller) = &mut *self.0.controller.0.lock()
            && let Some(limit) = controller.record(took, healthy, slots.in_flight())
        {
            slots.set_limit(limit);
        }
    }
}

impl Idle for Limiter {
    fn is_idle(&self) -> bool {
        self.0.rate.read().as_deref().is_none_or(Rate::is_rested)
    }

    fn is_irreplaceable(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl AsRef<Self> for Limiter {
    #[inline]
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.0.events.name();
        f.debug_struct("Limiter").field("name", &name).field("limit", &self.limit()).finish()
    }
}

/// Leave for one call. Dropping it frees the slot.
#[must_use]
pub struct Permit<H: AsRef<Limiter> = Limiter> {
    limiter: H,
    ticket: Ticket,
}

impl<H: AsRef<Limiter>> Permit<H> {
    #[inline]
    pub(crate) fn new(limiter: H) -> Self {
        Self { limiter, ticket: Ticket::default() }
    }

    /// Frees the slot, and tells an adaptive limit that the call failed.
    pub fn failure(mut self, error: &impl Classify) {
        self.settle(Verdict::of(Some(error.failure())));
    }

    #[inline]
    pub(crate) fn try_admit(&mut self) -> Result<bool, Stop> {
        self.limiter.as_ref().try_admit(&mut self.ticket)
    }

    #[inline]
    pub(crate) fn poll_admit(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        self.limiter.as_ref().poll_admit(&mut self.ticket, cx)
    }

    #[inline]
    pub(crate) fn settle(&mut self, verdict: Verdict) {
        self.limiter.as_ref().settle(&mut self.ticket, verdict);
    }
}

impl<H: AsRef<Limiter>> Drop for Permit<H> {
    #[inline]
    fn drop(&mut self) {
        self.settle(Verdict::Abandoned);
    }
}

impl<H: AsRef<Limiter>> fmt::Debug for Permit<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Permit").field(self.limiter.as_ref()).finish()
    }
}
