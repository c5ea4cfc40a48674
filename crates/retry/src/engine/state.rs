//! What a call remembers between its attempts, and the times that bind them.

use std::{sync::Arc, time::Duration};

use staunch_core::{
    Class, Deadline, Failure, SettingError, Stop,
    events::{CallId, Emitter, Observed, What},
    gate::Now,
    internal::{earlier, later},
};
use tokio::time::Instant;

use super::{Plan, decide::Progress, wait::Wait};
use crate::{
    Attempt, Retry,
    budget::{Account, Arrival, Spender},
    hedge::HedgeTimer,
};

/// The settings as they were when a call was made, with the parts that all calls share.
#[derive(Clone)]
pub(super) struct Snapshot<G> {
    timeout: Option<Duration>,
    attempt_timeout: Option<Duration>,
    pub retry: Option<Arc<Retry>>,
    pub hedge: Option<Arc<HedgeTimer>>,
    /// Whether `account` is in use.
    pub has_budget: bool,
    pub account: Arc<Account>,
    pub gates: G,
    pub events: Emitter,
    /// The bad setting for which every call is refused.
    pub fault: Option<SettingError>,
}

impl<G> Snapshot<G> {
    pub(super) fn new(plan: Plan, gates: G, events: Emitter, account: Arc<Account>) -> Self {
        let mut snapshot = Self {
            timeout: None,
            attempt_timeout: None,
            retry: None,
            hedge: None,
            has_budget: false,
            account,
            gates,
            events,
            fault: None,
        };
        snapshot.take_plan(plan);
        snapshot
    }

    /// A call with no time makes no attempt, so a healthy call need never look for `fault`.
    pub(super) fn refusing(self, fault: SettingError) -> Self {
        Self { timeout: Some(Duration::ZERO), fault: Some(fault), ..self }
    }

    pub(super) fn take_plan(&mut self, plan: Plan) {
        self.timeout = plan.total_limit();
        self.attempt_timeout = plan.attempt_limit();
        self.has_budget = plan.budget().is_some();
        self.retry = plan.retry.map(Arc::new);
        self.hedge = plan.hedge.map(|hedge| {
            let unchanged = self.hedge.take().filter(|timer| timer.is_for(hedge));
            unchanged.unwrap_or_else(|| Arc::new(HedgeTimer::new(hedge)))
        });
    }

    /// Whether a call has to know when it started.
    #[inline]
    fn needs_start(&self) -> bool {
        self.timeout.is_some() || self.hedge.is_some()
    }

    /// Whether retries wait for the budget. With no retry, it only pays for hedges.
    #[inline]
    pub(super) fn budgets_retries(&self) -> bool {
        self.has_budget && self.retry.is_some()
    }
}

/// One call.
pub(crate) struct CallState<G, T, E> {
    pub(super) settings: Arc<Snapshot<G>>,
    pub(super) idempotent: bool,
    pub(super) begun: bool,
    /// Whether it has met a pause already, and was held or let through as a probe.
    pub(super) met_pause: bool,
    /// The attempts that have started.
    pub(super) attempts: u32,
    /// The deadline that was current at the first poll.
    pub(super) caller: Deadline,
    /// Read only if a timeout or a hedge needs it.
    pub(super) started: Option<Instant>,
    id: Option<CallId>,
    pub(super) history: Option<Box<History<T, E>>>,
    pub(super) observed: Option<Box<Observed>>,
}

/// What only a call that has failed, or been sampled or held, needs.
pub(super) struct History<T, E> {
    pub progress: Progress,
    pub last: Option<Result<T, E>>,
    /// The last attempt's failure, with any doubt or give-up of the earlier ones.
    pub failure: Option<Failure>,
    /// What cut off or refused the last attempt.
    pub stop: Option<Stop>,
    pub delay: Option<Duration>,
    pub wait: Option<Wait>,
    pub spender: Spender,
}

impl<G, T, E> CallState<G, T, E> {
    #[inline]
    pub(super) fn new(settings: Arc<Snapshot<G>>, idempotent: bool) -> Self {
        Self {
            settings,
            idempotent,
            begun: false,
            met_pause: false,
            attempts: 0,
            caller: Deadline::never(),
            started: None,
            id: None,
            history: None,
            observed: None,
        }
    }

    /// Moves the call out, and leaves one that has not begun.
    pub(super) fn take(&mut self) -> Self {
        std::mem::replace(self, self.another())
    }

    /// A new call with the same settings.
    pub(crate) fn another<U, F>(&self) -> CallState<G, U, F> {
        CallState::new(self.settings.clone(), self.idempotent)
    }

    /// Counts attempts that failed before the call began.
    pub(crate) fn after_attempts(self, attempts: u32) -> Self {
        Self { attempts, ..self }
    }

    /// How many attempts the call has, if they fail as `class`.
    pub(crate) fn most_attempts(&self, class: Class) -> u32 {
        self.settings.retry.as_ref().map_or(1, |retry| retry.attempts_for(class))
    }

    /// Begins the call, and gives the deadline for what it does between attempts.
    pub(crate) fn deadline(&mut self) -> Deadline {
        self.begin(&mut Now::default());
        self.end().map_or_else(|| self.caller.clone(), |end| self.caller.until(end))
    }

    /// Gives what tells the budget that the service did answer the next attempt, though it failed.
    pub(crate) fn proof(&self) -> impl FnOnce() + use<G, T, E> {
        let account = self.settings.account.clone();
        let mark = account.mark();
        move || account.answered(mark)
    }

    /// A call whose clock starts now, and not at its first poll.
    #[inline]
    pub(super) fn starting_now(settings: Arc<Snapshot<G>>, idempotent: bool) -> Self {
        let started = settings.needs_start().then(Instant::now);
        Self { started, ..Self::new(settings, idempotent) }
    }

    /// Learns the caller's deadline, and whether the server has told new calls to wait.
    #[inline(always)]
    pub(crate) fn begin(&mut self, now: &mut Now) {
        if std::mem::replace(&mut self.begun, true) {
            return;
        }
        self.caller = Deadline::current();
        self.observed = Observed::call(&self.settings.events);
        if self.started.is_none() && self.settings.needs_start() {
            self.started = Some(now.get());
        }
        if self.settings.budgets_retries() {
            match self.settings.account.arrive() {
                Arrival::Goes => {}
                arrival => self.heed(arrival),
            }
        }
    }

    /// Whether there is still time for an attempt.
    #[inline(always)]
    pub(super) fn check(&self, now: &mut Now) -> Result<(), Stop> {
        // The call's own timeout cannot have passed at the instant that it began, unless it is zero.
        let just_started = self.started.is_some_and(|started| started == now.get())
            && self.settings.timeout != Some(Duration::ZERO);
        let end = if just_started { self.caller.instant() } else { self.end() };
        if self.caller.is_cancelled() {
            Err(Stop::Cancelled)
        } else if end.is_some_and(|end| end <= now.get()) {
            Err(Stop::DeadlineExceeded)
        } else {
            Ok(())
        }
    }

    /// When the whole call must end.
    #[inline]
    pub(super) fn end(&self) -> Option<Instant> {
        let own = || later(self.started?, self.settings.timeout?);
        earlier(self.caller.instant(), own())
    }

    /// When an attempt that starts now must end.
    #[inline(always)]
    pub(super) fn attempt_end(&self, now: &mut Now) -> Option<Instant> {
        let own = self.settings.attempt_timeout.and_then(|limit| later(now.get(), limit));
        // An attempt's limit is never longer than the call's, so it decides if both start together.
        let is_first = own.is_some() && self.started == Some(now.get());
        earlier(if is_first { self.caller.instant() } else { self.end() }, own)
    }

    #[inline]
    pub(super) fn may_repeat(&self) -> bool {
        self.settings.retry.is_some() || self.settings.hedge.is_some()
    }

    pub(super) fn attempt(&mut self, until: Option<Instant>) -> Attempt {
        Attempt {
            number: self.attempts,
            call: self.id(),
            last_delay: self.history.as_ref().and_then(|history| history.delay),
            last_class: self.history.as_ref().and_then(|history| Some(history.failure?.class)),
            deadline: until.map_or_else(|| self.caller.clone(), |until| self.caller.until(until)),
        }
    }

    pub(crate) fn attempts(&self) -> u32 {
        self.attempts
    }

    pub(super) fn id(&mut self) -> CallId {
        *self.id.get_or_insert_with(CallId::random)
    }

    /// Whether dropping it now would hide an effect that must not be repeated.
    #[inline]
    pub(super) fn is_left_in_doubt(&self, is_attempt_running: bool) -> bool {
        let earlier = || self.history.as_ref()?.failure;
        !self.idempotent
            && (is_attempt_running || earlier().is_some_and(|it| it.may_have_taken_effect))
    }

    /// Takes the history out, or starts one. The caller puts it back if the call goes on.
    pub(super) fn take_history(&mut self) -> Box<History<T, E>> {
        self.history.take().unwrap_or_else(|| {
            Box::new(History {
                progress: Progress::default(),
                last: None,
                failure: None,
                stop: None,
                delay: None,
                wait: None,
                spender: Spender::new(self.settings.account.clone()),
            })
        })
    }

    /// A failed response is kept only in case no other attempt is admitted. It may hold the very
    /// connection that the next attempt needs.
    #[inline]
    pub(super) fn drop_stale_response(&mut self) {
        if let Some(history) = &mut self.history {
            history.last.take_if(|last| last.is_ok());
        }
    }

    /// When to hedge the attempt that has just started, if at all.
    #[inline]
    pub(super) fn hedge_at(&self, now: &mut Now) -> Option<Instant> {
        let timer = self.settings.hedge.as_ref().filter(|_| self.idempotent && self.attempts == 1);
        let delay = timer?.delay()?;
        later(now.get(), delay)
    }

    /// Pays for a hedge, if the budget can.
    pub(super) fn pay_for_hedge(&mut self) -> bool {
        let paid = !self.settings.has_budget || self.settings.account.pay_for_hedge();
        if paid {
            let call = self.id();
            self.settings.events.emit(What::Hedge { call });
        }
        paid
    }
}
