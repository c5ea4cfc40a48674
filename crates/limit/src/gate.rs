//! One attempt's way through a limiter: its slot, and then its turn.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use staunch_core::{
    Stop,
    events::What,
    gate::{Admission, Gate, Now, Verdict},
    nested::DetachedWork,
};
use tokio::time::Instant;

use crate::{
    Limiter,
    cost::{Charge, Meter, Receipt},
    limiter::State,
    queue::{Grant, SlotGuard, Wait},
    rate::Turn,
    sharing::{SharedLimit, SharedLimits},
};

/// What one attempt holds of a [`Limiter`].
#[derive(Default)]
pub struct LimitPass {
    stage: Stage,
    wait: Option<Wait>,
    holds_own_slot: bool,
    /// Holds a slot in Redis, or takes an own slot over once detached work shares it.
    slot_guard: Option<SlotGuard>,
    /// Read only for an adaptive limit.
    started: Option<Instant>,
    /// Kept only if it may have to be given back.
    charge: Option<Arc<Charge>>,
    had_no_effect: bool,
}

struct OwnSlot(Arc<State>);

impl Drop for OwnSlot {
    fn drop(&mut self) {
        self.0.slots.release();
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
    #[inline]
    fn take_slot(&self, pass: &mut LimitPass) -> Result<(), Stop> {
        if self.state.shares_slots.load(Relaxed) {
            pass.wait = Some(self.take_shared(|shared| &shared.slots, 1)?);
        } else {
            pass.wait = self.state.slots.take()?;
            pass.holds_own_slot = pass.wait.is_none();
        }
        Ok(())
    }

    fn estimate(&self) -> u32 {
        self.cost.as_ref().map_or(1, |cost| cost.estimate)
    }

    fn take_turn(&self, pass: &mut LimitPass) -> Result<(), Stop> {
        let turn = match self.state.shares_rate.load(Relaxed) {
            true => Turn::Later(self.take_shared(|shared| &shared.rate, self.estimate())?),
            false => self.state.rate.take(self.estimate())?,
        };
        match turn {
            Turn::Later(wait) => pass.wait = Some(wait),
            Turn::Now(receipt) => self.keep_charge(pass, || self.state.rate.clone(), receipt),
        }
        Ok(())
    }

    #[inline]
    fn keep_charge(
        &self,
        pass: &mut LimitPass,
        meter: impl FnOnce() -> Arc<dyn Meter>,
        receipt: Receipt,
    ) {
        if self.cost.is_some() || receipt.own_entry.is_some() {
            let charge = pass.charge.insert(Charge::new(meter(), receipt, self.estimate()));
            self.cost.iter().for_each(|cost| cost.note(charge));
        }
    }

    fn refund(&self, charge: &Arc<Charge>, to: u32) {
        self.cost.iter().for_each(|cost| cost.forget(charge));
        charge.settle(to);
    }

    #[inline(never)]
    fn take_shared(
        &self,
        which: fn(&SharedLimits) -> &Option<Arc<dyn SharedLimit>>,
        cost: u32,
    ) -> Result<Wait, Stop> {
        let limit = which(&self.state.current.read().shared).clone();
        limit.ok_or(Stop::Misconfigured)?.take(cost)
    }

    #[cold]
    fn refuse(&self, reason: Stop) -> Stop {
        self.state.events.emit(What::Refused { reason });
        reason
    }

    fn learn(&self, started: Instant, verdict: Verdict) {
        if verdict == Verdict::Unsent {
            return;
        }
        // An abandoned call would have taken at least as long as it did.
        let (took, healthy) = (started.elapsed(), verdict != Verdict::Unhealthy);
        let slots = &self.state.slots;
        if let Some(controller) = &mut *self.state.controller.0.lock()
            && let Some(limit) = controller.record(took, healthy, slots.in_flight())
        {
            slots.set_limit(limit);
        }
    }

    #[cold]
    fn finish_charge(&self, pass: &mut LimitPass, verdict: Verdict) {
        let had_no_effect = std::mem::take(&mut pass.had_no_effect);
        if let Some(charge) = pass.charge.take().filter(|_| had_no_effect && self.cost.is_some()) {
            // A request that the service turned away still counts, or nothing would limit those.
            self.refund(&charge, if verdict == Verdict::Unsent { 0 } else { 1 });
        }
    }
}

impl Gate for Limiter {
    type Pass = LimitPass;

    #[inline]
    fn admit(&self, pass: &mut LimitPass, now: &mut Now) -> Result<Admission, Stop> {
        let state = &*self.state;
        if pass.wait.is_some() {
            return Ok(Admission::Wait);
        }
        if pass.stage == Stage::WantsSlot && state.counts_slots.load(Relaxed) {
            self.take_slot(pass).map_err(|reason| self.refuse(reason))?;
            if pass.wait.is_some() {
                return Ok(Admission::Wait);
            }
        }
        if pass.stage != Stage::Admitted && state.limits_rate.load(Relaxed) {
            pass.stage = Stage::WantsTurn;
            self.take_turn(pass).map_err(|reason| self.refuse(reason))?;
            if pass.wait.is_some() {
                return Ok(Admission::Wait);
            }
        }
        pass.stage = Stage::Admitted;
        if pass.holds_own_slot && state.adapts.load(Relaxed) {
            pass.started = Some(now.get());
        }
        Ok(Admission::Granted)
    }

    #[cold]
    fn poll_wait(&self, pass: &mut LimitPass, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        let Some(wait) = &mut pass.wait else { return Poll::Ready(Ok(())) };
        let grant = ready!(wait.as_mut().poll(cx));
        pass.wait = None;
        match grant.map_err(|reason| self.refuse(reason))? {
            Grant::Slot => (pass.holds_own_slot, pass.stage) = (true, Stage::WantsTurn),
            #[cfg(feature = "redis")]
            Grant::SharedSlot(guard) => {
                (pass.slot_guard, pass.stage) = (Some(guard), Stage::WantsTurn)
            }
            Grant::Turn(meter, receipt) => {
                self.keep_charge(pass, || meter, receipt);
                pass.stage = Stage::Admitted;
            }
        }
        Poll::Ready(Ok(()))
    }

    fn put_off(&self, pass: &mut LimitPass) {
        if let Some(charge) = pass.charge.take_if(|charge| charge.is_timed()) {
            self.refund(&charge, 0);
            pass.stage = Stage::WantsTurn;
        }
    }

    fn share(&self, pass: &mut LimitPass, work: &DetachedWork) {
        if pass.holds_own_slot {
            pass.slot_guard.get_or_insert_with(|| Arc::new(OwnSlot(self.state.clone())));
        }
        pass.slot_guard.iter().for_each(|guard| work.keep(guard.clone()));
    }

    fn had_no_effect(&self, pass: &mut LimitPass) {
        pass.had_no_effect = pass.charge.is_some();
    }

    #[inline]
    fn finish(&self, pass: &mut LimitPass, verdict: Verdict) {
        pass.stage = Stage::WantsSlot;
        pass.wait = None;
        let slot_guard = pass.slot_guard.take();
        if std::mem::take(&mut pass.holds_own_slot) {
            if let Some(started) = pass.started.take() {
                self.learn(started, verdict);
            }
            if slot_guard.is_none() {
                self.state.slots.release();
            }
        }
        if pass.charge.is_some() {
            self.finish_charge(pass, verdict);
        }
    }
}
