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

use parking_lot::Mutex;
use staunch_core::{
    ByError, Class, Classify, Error, Idle, Stop,
    events::{
        Emitter, Part, What,
        gauges::{self, Gauge, Gauges},
    },
    gate::{Admission, Call, Gate, Now, Verdict},
    internal::Padded,
    nested::DetachedWork,
};
use tokio::time::Instant;

use crate::{Limits, Permit, adaptive::Controller, queue::Wait, rate::Rate, slots::Slots};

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
    rate: Arc<Rate>,
}

/// What one attempt holds of a [`Limiter`].
#[derive(Default)]
pub struct LimitPass {
    stage: Stage,
    wait: Option<Wait>,
    holds_slot: bool,
    /// Takes the slot over, once detached work shares it.
    shared_slot: Option<Arc<SharedSlot>>,
    /// Read only for an adaptive limit.
    started: Option<Instant>,
}

struct SharedSlot(Limiter);

impl Drop for SharedSlot {
    fn drop(&mut self) {
        self.0.0.slots.release();
    }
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
        let limiter = Self(Arc::new(Shared {
            counts_slots: AtomicBool::new(false),
            adapts: AtomicBool::new(false),
            limits_rate: AtomicBool::new(false),
            events: events.of(Part::Limit),
            slots: Slots::new(),
            controller: Padded::default(),
            rate: Arc::default(),
        }));
        limiter.configure(limits);
        gauges::watch(Arc::<Shared>::downgrade(&limiter.0));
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

        shared.rate.configure(limits.rate_limit.as_ref());
        shared.limits_rate.store(limits.rate_limit.is_some(), Relaxed);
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

    fn take_turn(&self) -> Result<Option<Wait>, Stop> {
        self.0.rate.take().map_err(|reason| self.refuse(reason))
    }

    #[cold]
    fn refuse(&self, reason: Stop) -> Stop {
        self.0.events.emit(What::Refused { reason });
        reason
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

impl Gate for Limiter {
    type Pass = LimitPass;

    #[inline]
    fn admit(&self, pass: &mut LimitPass, now: &mut Now) -> Result<Admission, Stop> {
        let shared = &*self.0;
        if pass.wait.is_some() {
            return Ok(Admission::Wait);
        }
        if pass.stage == Stage::WantsSlot && shared.counts_slots.load(Relaxed) {
            pass.wait = shared.slots.take().map_err(|reason| self.refuse(reason))?;
            if pass.wait.is_some() {
                return Ok(Admission::Wait);
            }
            pass.holds_slot = true;
        }
        if pass.stage != Stage::Admitted && shared.limits_rate.load(Relaxed) {
            pass.stage = Stage::WantsTurn;
            pass.wait = self.take_turn()?;
            if pass.wait.is_some() {
                return Ok(Admission::Wait);
            }
        }
        pass.stage = Stage::Admitted;
        if pass.holds_slot && shared.adapts.load(Relaxed) {
            pass.started = Some(now.get());
        }
        Ok(Admission::Granted)
    }

    #[cold]
    fn poll_wait(&self, pass: &mut LimitPass, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        let Some(wait) = &mut pass.wait else { return Poll::Ready(Ok(())) };
        let outcome = ready!(wait.as_mut().poll(cx));
        pass.wait = None;
        outcome.map_err(|reason| self.refuse(reason))?;
        if pass.stage == Stage::WantsSlot {
            (pass.holds_slot, pass.stage) = (true, Stage::WantsTurn);
        } else {
            pass.stage = Stage::Admitted;
        }
        Poll::Ready(Ok(()))
    }

    fn share(&self, pass: &mut LimitPass, work: &DetachedWork) {
        if pass.holds_slot {
            work.keep(
                pass.shared_slot.get_or_insert_with(|| Arc::new(SharedSlot(self.clone()))).clone(),
            );
        }
    }

    #[inline]
    fn finish(&self, pass: &mut LimitPass, verdict: Verdict) {
        pass.stage = Stage::WantsSlot;
        pass.wait = None;
        if std::mem::take(&mut pass.holds_slot) {
            if let Some(started) = pass.started.take() {
                self.learn(started, verdict);
            }
            if pass.shared_slot.take().is_none() {
                self.0.slots.release();
            }
        }
    }
}

impl Gauges for Shared {
    fn name(&self) -> &str {
        self.events.name()
    }

    fn read(&self) -> Vec<(Gauge, f64)> {
        let slots = &self.slots;
        let values = [
            ("limit", slots.limit()),
            ("limit_in_flight", slots.in_flight()),
            ("limit_waiting", slots.waiting()),
        ];
        let values = values.into_iter().filter(|_| self.counts_slots.load(Relaxed));
        values.map(|(gauge, value)| ((gauge, None), value.into())).collect()
    }
}

impl Idle for Limiter {
    fn is_idle(&self) -> bool {
        self.0.rate.is_rested()
    }

    fn is_irreplaceable(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.0.events.name();
        f.debug_struct("Limiter").field("name", &name).field("limit", &self.limit()).finish()
    }
}
