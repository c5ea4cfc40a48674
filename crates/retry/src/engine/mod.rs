//! The one attempt loop, behind closures, user-owned loops, blocking calls and tower layers.
//!
//! [`Run`] is the loop. A `Flight` is one attempt in it, and a `Course` is what the call remembers
//! between attempts; `landing` decides what follows each. An [`Engine`] is what a policy's calls share.

mod course;
mod flight;
mod landing;
mod plan;
mod run;
mod work;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

pub use course::Course;
use parking_lot::RwLock;
pub use plan::Plan;
pub use run::Run;
use staunch_core::{Stop, Verdict, events::Emitter};
pub use work::{Closure, ClosureWith, Work};

use crate::{budget::Account, hedge::Latencies};

/// A policy, as the loop sees it: an engine, and the gates that each attempt passes.
pub trait Steps: Clone + Send + Sync {
    /// What an attempt holds while it passes the gates and runs.
    type Ticket: Default;

    fn engine(&self) -> &Engine;

    /// Lets an attempt in or refuses it. Any wait must be bounded.
    fn poll_admit(&self, ticket: &mut Self::Ticket, cx: &mut Context<'_>)
    -> Poll<Result<(), Stop>>;

    /// Checks again an attempt that had to wait, just before it starts.
    fn readmit(&self, ticket: &mut Self::Ticket) -> Result<(), Stop>;

    /// Gives back whatever the ticket holds. It is called once for each attempt, admitted or not.
    fn settle(&self, ticket: &mut Self::Ticket, verdict: Verdict);
}

/// The timeouts, retry and hedging of one policy.
///
/// A call that succeeds at once reads only the atomics, which mirror the plan.
#[derive(Debug)]
pub struct Engine {
    features: AtomicU8,
    timeout: AtomicLimit,
    attempt_timeout: AtomicLimit,
    hedge_after: AtomicLimit,
    account: Account,
    events: Emitter,
    latencies: Latencies,
    plan: RwLock<Arc<Plan>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Features(u8);

impl Features {
    const RETRY: u8 = 1;
    const BUDGET: u8 = 2;
    const TIMEOUTS: u8 = 4;
    const HEDGE: u8 = 8;
    const HEDGE_AT_P95: u8 = 16;

    #[inline]
    fn has(self, any_of: u8) -> bool {
        self.0 & any_of != 0
    }
}

impl Engine {
    /// `plan` must have been checked.
    pub fn new(events: Emitter, plan: Plan) -> Self {
        let engine = Self {
            features: AtomicU8::default(),
            timeout: AtomicLimit::default(),
            attempt_timeout: AtomicLimit::default(),
            hedge_after: AtomicLimit::default(),
            account: Account::new(plan.budget().unwrap_or_default()),
            events,
            latencies: Latencies::default(),
            plan: RwLock::default(),
        };
        engine.configure(plan);
        engine
    }

    /// Takes a plan that has been checked, and keeps the budget's balance.
    pub fn configure(&self, plan: Plan) {
        let mut current = self.plan.write();
        let features = [
            (Features::RETRY, plan.retry.is_some()),
            (Features::BUDGET, plan.budget().is_some()),
            (Features::TIMEOUTS, plan.total_limit().or(plan.attempt_limit()).is_some()),
            (Features::HEDGE, plan.hedge.is_some()),
            (Features::HEDGE_AT_P95, plan.hedge.is_some_and(|hedge| hedge.after.is_none())),
        ];
        self.features.store(features.iter().map(|&(bit, on)| bit * u8::from(on)).sum(), Relaxed);
        self.timeout.set(plan.total_limit());
        self.attempt_timeout.set(plan.attempt_limit());
        if plan.hedge != current.hedge {
            self.hedge_after.set(plan.hedge.and_then(|hedge| hedge.after));
        }
        self.account.configure(plan.budget().unwrap_or_default());
        *current = Arc::new(plan);
    }

    pub fn events(&self) -> &Emitter {
        &self.events
    }

    /// Whether the budget shows no recent trouble.
    pub fn is_quiet(&self) -> bool {
        self.account.is_full()
    }
}

/// An optional duration in nanoseconds, where 0 is none. So is anything over 584 years.
#[derive(Debug, Default)]
struct AtomicLimit(AtomicU64);

impl AtomicLimit {
    fn set(&self, limit: Option<Duration>) {
        let nanos = limit.and_then(|limit| limit.as_nanos().max(1).try_into().ok());
        self.0.store(nanos.unwrap_or(0), Relaxed);
    }

    #[inline]
    fn get(&self) -> Option<Duration> {
        Some(self.0.load(Relaxed)).filter(|nanos| *nanos > 0).map(Duration::from_nanos)
    }
}
