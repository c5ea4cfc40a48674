//! The running breaker: the state machine behind a lock, and a way round it for healthy calls.
//!
//! 1. `summary` is written only under the lock. A call that reads a stale one is admitted as of
//!    that older generation, so its result is dropped.
//! 2. Untimed successes go to the tally, which is collected before anything else is recorded. So
//!    a run of failures is always broken by a success that came between them.
//! 3. Listeners and watchers are told after the lock is released.

#[cfg(not(staunch_loom))]
use std::sync::atomic::AtomicU64;
use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
};

#[cfg(staunch_loom)]
use loom::sync::atomic::AtomicU64;
use staunch_core::{
    Idle, Stop, Verdict,
    events::{Emitter, State, What},
    stripe::Padded,
    tally::{Collector, Mutex, Tally},
};
use tokio::{sync::watch, time::Instant};

use crate::{
    Breaker,
    machine::{Machine, Role},
};

/// A running circuit breaker, from [`Breaker::build`]. Clones share it.
#[derive(Clone)]
pub struct Circuit(Arc<Shared>);

struct Shared {
    summary: AtomicU64,
    successes: Tally,
    events: Emitter,
    watchers: watch::Sender<State>,
    locked: Padded<Mutex<Locked>>,
}

struct Locked {
    machine: Machine,
    collector: Collector,
}

/// What a call must know to get in without the lock: the generation, above these flags.
#[derive(Clone, Copy)]
struct Summary(u64);

impl Summary {
    const CLOSED: u64 = 1;
    const SAMPLING: u64 = 2;
    const DISABLED: u64 = 4;

    fn of(machine: &Machine, now: Instant) -> Self {
        let flags = match machine.state() {
            State::Closed if machine.can_sample(now) => Self::CLOSED | Self::SAMPLING,
            State::Closed => Self::CLOSED,
            State::Disabled => Self::DISABLED,
            _ => 0,
        };
        Self(machine.generation << 3 | flags)
    }

    #[inline]
    fn generation(self) -> u64 {
        self.0 >> 3
    }

    #[inline]
    fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }
}

/// An admitted call, as plain data. Its holder must settle it, even when dropped.
#[derive(Debug, Default)]
pub struct Ticket {
    generation: u64,
    role: Role,
    started: Option<Instant>,
}

impl Circuit {
    /// With no settings, it starts disabled.
    #[doc(hidden)]
    pub fn new(events: Emitter, settings: Option<Breaker>) -> Self {
        let machine = Machine::new(settings);
        Self(Arc::new(Shared {
            summary: AtomicU64::new(Summary::of(&machine, Instant::now()).0),
            successes: Tally::default(),
            events,
            watchers: watch::Sender::new(machine.state()),
            locked: Padded(Mutex::new(Locked { machine, collector: Collector::default() })),
        }))
    }

    /// The state now.
    pub fn state(&self) -> State {
        self.change(|machine, now| {
            machine.advance(now);
            machine.state()
        })
    }

    /// Follows the state. The move from open to half-open shows at the first call, or reading of
    /// [`state`](Self::state), after it is due.
    pub fn watch(&self) -> watch::Receiver<State> {
        self.0.watchers.subscribe()
    }

    /// Refuses every call until [`reset`](Self::reset).
    pub fn force_open(&self) {
        self.change(|machine, _| machine.force_open());
    }

    /// Lets every call through, uncounted, until [`reset`](Self::reset).
    pub fn disable(&self) {
        self.change(|machine, _| machine.disable());
    }

    /// Closes the breaker and forgets its failures.
    pub fn reset(&self) {
        self.change(|machine, _| machine.close());
    }

    /// Takes settings that have been checked, and keeps the state, unless they add or remove the
    /// breaker. That move is left for the caller to announce once it holds no lock.
    #[doc(hidden)]
    #[must_use]
    pub fn configure(&self, settings: Option<Breaker>) -> Option<impl FnOnce() + use<>> {
        let ((), from, to) = self.change_quietly(|machine, _| machine.configure(settings));
        let circuit = self.clone();
        (from != to).then_some(move || circuit.announce(from, to))
    }

    #[doc(hidden)]
    #[inline(always)]
    pub fn admit(&self) -> Result<Ticket, Stop> {
        let mut ticket = Ticket::default();
        self.admit_into(&mut ticket).map(|()| ticket)
    }

    /// Fills in a ticket that is new or settled. Moving one costs more than admitting it.
    #[doc(hidden)]
    #[inline]
    pub fn admit_into(&self, ticket: &mut Ticket) -> Result<(), Stop> {
        let summary = Summary(self.0.summary.load(Relaxed));
        if summary.has(Summary::CLOSED) {
            (ticket.generation, ticket.role) = (summary.generation(), Role::Counted);
            ticket.started = None;
            if !summary.has(Summary::SAMPLING) || self.0.successes.wants_timing() {
                ticket.started = Some(Instant::now());
            }
        } else if !summary.has(Summary::DISABLED) {
            *ticket = self.admit_under_lock()?;
        }
        Ok(())
    }

    #[cold]
    fn admit_under_lock(&self) -> Result<Ticket, Stop> {
        let admission = self.change(|machine, now| {
            let role = machine.admit(now).map_err(Stop::circuit_open)?;
            Ok(Ticket { generation: machine.generation, role, started: Some(now) })
        });
        admission.inspect_err(|&reason| self.0.events.emit(What::Refused { reason }))
    }

    /// Records how the call ended. Settling a ticket again does nothing.
    #[doc(hidden)]
    #[inline]
    pub fn settle(&self, ticket: &mut Ticket, verdict: Verdict) {
        match (std::mem::take(&mut ticket.role), ticket.started, verdict) {
            (Role::Uncounted, ..) | (Role::Counted, _, Verdict::Unsent) => {}
            (Role::Counted, None, Verdict::Healthy) => {
                if Summary(self.0.summary.load(Relaxed)).generation() == ticket.generation {
                    self.0.successes.add();
                }
            }
            (role, started, _) => self.record((ticket.generation, role), started, verdict),
        }
    }

    #[inline(never)]
    fn record(&self, admitted: (u64, Role), started: Option<Instant>, verdict: Verdict) {
        self.change(|machine, now| {
            machine.record(admitted, verdict, started.map(|started| now - started), now);
        });
    }

    fn change<R>(&self, step: impl FnOnce(&mut Machine, Instant) -> R) -> R {
        let (output, from, to) = self.change_quietly(step);
        if from != to {
            self.announce(from, to);
        }
        output
    }

    fn change_quietly<R>(
        &self,
        step: impl FnOnce(&mut Machine, Instant) -> R,
    ) -> (R, State, State) {
        let shared = &*self.0;
        shared.locked.0.with(|Locked { machine, collector }| {
            let now = Instant::now();
            let (successes, at) = collector.collect(&shared.successes, now);
            machine.add_successes(successes, at);

            let from = machine.state();
            let output = step(machine, now);
            let summary = Summary::of(machine, now).0;
            if shared.summary.load(Relaxed) != summary {
                shared.summary.store(summary, Relaxed);
            }
            (output, from, machine.state())
        })
    }

    fn announce(&self, from: State, to: State) {
        // Two moves can race here, so each checks afterwards that what it sent is still true.
        let mut sent = None;
        let mut latest = to;
        while sent != Some(latest) {
            self.0.watchers.send_replace(latest);
            sent = Some(latest);
            latest = self.0.locked.0.with(|locked| locked.machine.state());
        }
        self.0.events.emit(What::Breaker { from, to });
    }

    /// Whether it remembers no trouble.
    #[doc(hidden)]
    pub fn is_quiet(&self) -> bool {
        self.0.locked.0.with(|locked| locked.machine.is_idle(Instant::now()))
    }
}

impl Idle for Circuit {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && self.is_quiet()
    }
}

impl fmt::Debug for Circuit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.0.locked.0.with(|locked| locked.machine.state());
        f.debug_struct("Circuit")
            .field("name", &self.0.events.name())
            .field("state", &state)
            .finish()
    }
}
