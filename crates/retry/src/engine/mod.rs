//! The one attempt loop, behind closures, user-owned loops, blocking calls and tower layers.
//!
//! | File | Holds |
//! |---|---|
//! | `run` | The loop, and the hedge |
//! | `attempt` | One attempt: through the gates, then under its time limit |
//! | `state` | What a call remembers, with its one snapshot of the settings |
//! | `decide` | The pure function that says what follows a failure |
//! | `ending` | Acting on an attempt's result: telling the gates, the budget and the listeners |
//! | `wait` | The wait before an attempt: its delay, and its turn from the budget |
//!
//! The steps of a healthy attempt are `inline(always)`, so that it compiles to one function.
//! Together that saves a tenth of a policy's cost.

mod attempt;
mod decide;
mod ending;
mod plan;
mod run;
mod schedule;
mod state;
mod wait;
mod work;

use std::{fmt, sync::Arc};

pub use plan::Plan;
pub(crate) use run::Run;
pub(crate) use state::CallState;
use state::Snapshot;
use staunch_core::{
    events::{
        Emitter, Part,
        gauges::{Gauge, Gauges},
    },
    gate::Gate,
    internal::{Assemble, Configure, PerThreadArc},
};
pub(crate) use work::{Closure, ClosureWith, Once, Work};

use crate::budget::Account;

/// The gates that an [`Engine`] can put its attempts through: any [`Gate`] whose clones share
/// their state.
pub trait Gates: Gate + Clone + Send + Sync {}

impl<G: Gate + Clone + Send + Sync> Gates for G {}

/// Timeouts, retry and hedging, over the gates `G` that each attempt passes.
///
/// A [`Retrier`](crate::Retrier) is an engine with no gates, and a `Policy` is one with a breaker
/// and limits. Both dereference to it, so its methods are theirs.
pub struct Engine<G: Gates = ()> {
    current: PerThreadArc<Snapshot<G>>,
    /// The parts of the snapshot that never change.
    gates: G,
    events: Emitter,
    account: Arc<Account>,
}

impl<G: Gates> Engine<G> {
    /// An engine with another plan. If that makes no sense, it refuses every call.
    pub(crate) fn with_same_budget(&self, events: Emitter, plan: Plan) -> Self {
        let snapshot = |plan| Snapshot::new(plan, self.gates.clone(), events, self.account.clone());
        Self::of(match plan.check() {
            Ok(()) => {
                plan.budget().into_iter().for_each(|budget| self.account.configure(budget));
                snapshot(plan)
            }
            Err(error) => snapshot(Plan::default()).refusing(error.of(self.name())),
        })
    }

    /// An engine with this one's settings and budget, and other gates.
    pub fn with_gates(&self, gates: G) -> Self {
        let mut snapshot = Snapshot::clone(&self.current.get());
        snapshot.gates = gates;
        Self::of(snapshot)
    }

    fn of(snapshot: Snapshot<G>) -> Self {
        let Snapshot { gates, events, account, .. } = snapshot.clone();
        Self { current: PerThreadArc::new(snapshot), gates, events, account }
    }

    /// Its name in events.
    pub fn name(&self) -> &str {
        self.events.name()
    }

    /// The gates that each attempt passes.
    pub fn gates(&self) -> &G {
        &self.gates
    }

    /// Whether the budget remembers no trouble.
    pub fn is_quiet(&self) -> bool {
        self.account.is_quiet()
    }

    pub(crate) fn events(&self) -> &Emitter {
        &self.events
    }

    /// The state of a call that has yet to begin.
    #[inline]
    pub(crate) fn new_call<T, E>(&self, idempotent: bool) -> CallState<G, T, E> {
        CallState::new(self.current.get(), idempotent)
    }

    /// The state of a call whose timeouts count from now.
    #[inline]
    pub(crate) fn start_call<T, E>(&self, idempotent: bool) -> CallState<G, T, E> {
        CallState::starting_now(self.current.get(), idempotent)
    }
}

impl<G: Gates> Assemble<(Plan, G)> for Engine<G> {
    fn new(events: Emitter, (plan, gates): (Plan, G)) -> Self {
        let account = Arc::new(Account::new(plan.budget().unwrap_or_default()));
        Self::of(Snapshot::new(plan, gates, events.of(Part::Retry), account))
    }
}

impl<G: Gates> Configure<Plan> for Engine<G> {
    type Rest = ();

    /// The budget keeps its balance, and calls under way keep
    /// the settings that they began with.
    fn configure(&self, plan: Plan) {
        self.account.configure(plan.budget().unwrap_or_default());
        self.current.update(|snapshot| snapshot.take_plan(plan));
    }
}

impl<G: Gates> Gauges for Engine<G> {
    fn name(&self) -> &str {
        self.events.name()
    }

    fn read(&self) -> Vec<(Gauge, f64)> {
        let (spent, waiting) = self.account.spent_and_waiting();
        vec![
            (("budget_reserve_spent", None), spent),
            (("budget_retries_waiting", None), waiting as f64),
        ]
    }
}

impl<G: Gates> fmt::Debug for Engine<G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.name()).finish()
    }
}
