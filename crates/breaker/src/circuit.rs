//! The running breaker: the state machine behind a lock, and a way round it for healthy calls.
//!
//! 1. While the breaker is closed, a call only takes a number. The machine hears of it only if it
//!    is sampled or does not succeed.
//! 2. `unsampled_until` is written only under the lock. A call that reads a stale value gets in as
//!    if it had come a moment sooner.
//! 3. A breaker's lock is taken before those of its keys' breakers.
//! 4. Listeners and watchers are told after the locks are released.

use std::{
    borrow::Borrow,
    fmt,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use staunch_core::{
    ByError, Class, Classify, Error, Idle, Stop,
    deadline::within_current,
    events::{
        Emitter, Part, State, What,
        gauges::{self, Gauge, Gauges},
    },
    gate::{self, Admission, Call, Gate, Now, Verdict},
    internal::{Assemble, Configure, Padded, WeakList},
};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout_at},
};

use crate::{
    Breaker, Permit,
    machine::{Admitted, Answer, Command, Machine, Moment},
    sync::{AtomicU64, Mutex},
};

/// Besides the first call of each bucket, one in this many is sampled.
const SAMPLE_EVERY: u64 = 1024;
/// The value of `unsampled_until` while the breaker is disabled.
const DISABLED: u64 = u64::MAX;

/// A running circuit breaker, from [`Breaker::build`]. Clones share it.
#[derive(Clone)]
pub struct Circuit(Arc<Shared>);

struct Shared {
    born: Instant,
    /// Until this many nanoseconds after `born`, calls need not take the lock.
    unsampled_until: AtomicU64,
    next_number: Padded<AtomicU64>,
    events: Emitter,
    watchers: watch::Sender<State>,
    /// Wakes the calls that await a probe.
    probe_ended: Arc<Notify>,
    locked: Mutex<Locked>,
}

struct Locked {
    machine: Machine,
    /// The breakers made from this one by key.
    keyed: WeakList<Shared>,
}

/// What one attempt holds of a [`Circuit`].
#[derive(Default)]
pub struct CircuitPass {
    admitted: Option<Admitted>,
    waiting: Option<Box<ProbeWait>>,
}

struct ProbeWait {
    until: Instant,
    /// `None` between a probe's end and the next look at the breaker.
    probe_ends: Option<Wait>,
}

type Wait = Pin<Box<dyn Future<Output = Result<(), Stop>> + Send + Sync>>;

/// A change of state that has yet to be announced.
struct Move {
    circuit: Circuit,
    from: State,
    to: State,
}

impl Circuit {
    fn running(events: Emitter, machine: Machine) -> Self {
        let born = Instant::now();
        let shared = Arc::new(Shared {
            born,
            unsampled_until: AtomicU64::new(unsampled_until(&machine, born)),
            next_number: Padded(AtomicU64::new(0)),
            events,
            watchers: watch::Sender::new(machine.state()),
            probe_ended: Arc::default(),
            locked: Mutex::new(Locked { machine, keyed: WeakList::default() }),
        });
        gauges::watch(Arc::<Shared>::downgrade(&shared));
        Self(shared)
    }

    /// A new breaker with this one's settings, for one key such as a host. It counts its own calls,
    /// and follows this one's [`force_open`](Self::force_open), [`disable`](Self::disable) and
    /// [`reset`](Self::reset).
    #[must_use]
    pub fn for_key(&self) -> Self {
        let mut locked = self.0.locked.lock();
        let keyed = Self::running(self.0.events.clone(), locked.machine.sibling());
        locked.keyed.push(Arc::downgrade(&keyed.0));
        keyed
    }

    /// Runs `work` unless the breaker is open. A breaker alone sets no time limit.
    ///
    /// # Cancel safety
    /// A dropped call counts against the service only if it had run longer than answers take.
    #[inline]
    pub fn call<T, E: Classify, F: Future<Output = Result<T, E>>>(
        &self,
        work: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<T, Error<E>>> {
        Call::new(self).call(work)
    }

    /// Classes whole results with `classifier`, so that an `Ok` can be a failure.
    pub fn classify<C>(&self, classifier: C) -> Call<&Self, C> {
        Call::new(self).classify(classifier)
    }

    /// Classes errors with a function.
    pub fn classify_err<E, F: Fn(&E) -> Class>(&self, classify: F) -> Call<&Self, ByError<F>> {
        Call::new(self).classify_err(classify)
    }

    /// Asks leave for one call that you make yourself, async or not.
    ///
    /// # Errors
    /// [`Stop::CircuitOpen`].
    #[inline]
    pub fn permit(&self) -> Result<Permit, Stop> {
        let mut permit = Permit::new(self.clone());
        Self::admit_at_once(&mut permit).map(|()| permit)
    }

    /// The state now.
    pub fn state(&self) -> State {
        self.change(|machine, moment| {
            machine.advance(moment.now);
            machine.state()
        })
    }

    /// Follows the state. The move from open to half-open shows at the first call, or reading of
    /// [`state`](Self::state), after it is due.
    pub fn watch(&self) -> watch::Receiver<State> {
        self.0.watchers.subscribe()
    }

    /// Refuses every call until [`reset`](Self::reset). So do the breakers of its keys and hosts.
    pub fn force_open(&self) {
        self.command(Command::ForceOpen);
    }

    /// Lets every call through, uncounted, until [`reset`](Self::reset). So do the breakers of its
    /// keys and hosts.
    pub fn disable(&self) {
        self.command(Command::Disable);
    }

    /// Closes the breaker and forgets its failures. So do the breakers of its keys and hosts.
    pub fn reset(&self) {
        self.command(Command::Reset);
    }

    /// Whether it remembers no trouble.
    pub fn is_quiet(&self) -> bool {
        self.0.locked.lock().machine.is_idle(Instant::now())
    }

    fn command(&self, command: Command) {
        let mut keyed_moves = Vec::new();
        let own_move = self.obey(command, &mut keyed_moves);
        // One event is enough, where a thousand hosts would flood the log.
        keyed_moves.iter().for_each(Move::tell_watchers);
        own_move.iter().for_each(Move::announce);
    }

    fn obey(&self, command: Command, keyed_moves: &mut Vec<Move>) -> Option<Move> {
        let Locked { machine, keyed } = &mut *self.0.locked.lock();
        for keyed in keyed.iter() {
            let moved = Self(keyed).obey(command, keyed_moves);
            keyed_moves.extend(moved);
        }
        self.step(machine, |machine, moment| machine.obey(command, moment.next)).1
    }

    fn take_number(&self) -> u64 {
        self.0.next_number.0.fetch_add(1, Relaxed)
    }

    /// For a caller that cannot wait for a probe.
    #[inline]
    pub(crate) fn admit_at_once(
        permit: &mut gate::Permit<impl Gate + Borrow<Self>>,
    ) -> Result<(), Stop> {
        let admission = permit.try_admit()?;
        permit.gate().borrow().refuse_a_wait(admission)
    }

    #[inline]
    fn refuse_a_wait(&self, admission: Admission) -> Result<(), Stop> {
        if admission == Admission::Wait { Err(self.refuse_beside_probe()) } else { Ok(()) }
    }

    #[cold]
    fn refuse_beside_probe(&self) -> Stop {
        let retry_after = self.0.locked.lock().machine.probe_hint();
        self.refuse(retry_after)
    }

    fn refuse(&self, retry_after: Duration) -> Stop {
        let reason = Stop::circuit_open(retry_after);
        self.0.events.emit(What::Refused { reason });
        reason
    }

    /// `number` is the call's, if it has taken one.
    #[cold]
    fn admit_under_lock(
        &self,
        pass: &mut CircuitPass,
        number: Option<u64>,
    ) -> Result<Admission, Stop> {
        let waits_until = pass.waiting.take().map(|wait| wait.until);
        let (answer, now, probe_ends) = self.change(|machine, Moment { now, .. }| {
            let number = number.unwrap_or_else(|| self.take_number());
            let answer = machine.admit(number, now);
            // Under the lock, so that the probe cannot end unheard.
            let awaits = matches!(answer, Answer::AwaitProbe);
            (answer, now, awaits.then(|| self.0.probe_ended.clone().notified_owned()))
        });
        match (answer, probe_ends) {
            (Answer::Counted(call), _) => pass.admitted = Some(call),
            (Answer::Refused(retry_after), _) => return Err(self.refuse(retry_after)),
            (Answer::AwaitProbe, Some(probe_ends)) => {
                let until = waits_until.unwrap_or(now + Breaker::LONGEST_WAIT);
                if until <= now {
                    return Err(self.refuse_beside_probe());
                }
                let probe_ends =
                    async move { within_current(timeout_at(until, probe_ends)).await.map(drop) };
                pass.waiting =
                    Some(Box::new(ProbeWait { until, probe_ends: Some(Box::pin(probe_ends)) }));
                return Ok(Admission::Wait);
            }
            _ => {}
        }
        Ok(Admission::Granted)
    }

    #[cold]
    fn record(&self, pass: CircuitPass, verdict: Verdict) {
        let Some(call) = pass.admitted else { return };
        let was_half_open = self.change(|machine, moment| {
            let state = machine.state();
            machine.record(call, verdict, moment);
            state == State::HalfOpen
        });
        if was_half_open {
            self.0.probe_ended.notify_waiters();
        }
    }

    fn change<R>(&self, step: impl FnOnce(&mut Machine, Moment) -> R) -> R {
        let (output, moved) = self.step(&mut self.0.locked.lock().machine, step);
        moved.iter().for_each(Move::announce);
        output
    }

    /// Runs one step of this breaker's machine, whose lock the caller holds.
    fn step<R>(
        &self,
        machine: &mut Machine,
        step: impl FnOnce(&mut Machine, Moment) -> R,
    ) -> (R, Option<Move>) {
        let (shared, from) = (&*self.0, machine.state());
        let moment = Moment { now: Instant::now(), next: shared.next_number.0.load(Relaxed) };
        let output = step(machine, moment);
        let (to, until) = (machine.state(), unsampled_until(machine, shared.born));
        if shared.unsampled_until.load(Relaxed) != until {
            shared.unsampled_until.store(until, Relaxed);
        }
        (output, (from != to).then(|| Move { circuit: self.clone(), from, to }))
    }
}

impl Assemble<Option<Breaker>> for Circuit {
    /// With no settings, it starts disabled.
    fn new(events: Emitter, settings: Option<Breaker>) -> Self {
        Self::running(events.of(Part::Breaker), Machine::new(settings))
    }
}

impl Configure<Option<Breaker>> for Circuit {
    /// Announces the move, if there was one.
    type Rest = Option<Box<dyn FnOnce()>>;

    /// Keeps the state, unless the settings add or remove the breaker.
    fn configure(&self, settings: Option<Breaker>) -> Self::Rest {
        let configure = |machine: &mut Machine, at: Moment| machine.configure(settings, at.next);
        let ((), moved) = self.step(&mut self.0.locked.lock().machine, configure);
        moved.map(|moved| Box::new(move || moved.announce()) as _)
    }
}

fn unsampled_until(machine: &Machine, born: Instant) -> u64 {
    match machine.unsampled_spell() {
        Some((since, length)) => nanos(length.saturating_add(since - born)),
        None if machine.state() == State::Disabled => DISABLED,
        None => 0,
    }
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().min((DISABLED - 1).into()) as u64
}

impl Move {
    fn announce(&self) {
        self.tell_watchers();
        self.circuit.0.events.emit(What::Breaker { from: self.from, to: self.to });
    }

    fn tell_watchers(&self) {
        // Two moves can race here, so each checks afterwards that what it sent is still true.
        let (shared, mut sent, mut latest) = (&*self.circuit.0, None, self.to);
        while sent != Some(latest) {
            shared.watchers.send_replace(latest);
            sent = Some(latest);
            latest = shared.locked.lock().machine.state();
        }
        shared.probe_ended.notify_waiters();
    }
}

impl Gate for Circuit {
    type Pass = CircuitPass;

    #[inline]
    fn admit(&self, pass: &mut CircuitPass, now: &mut Now) -> Result<Admission, Stop> {
        let until = self.0.unsampled_until.load(Relaxed);
        if pass.waiting.as_ref().is_some_and(|wait| wait.probe_ends.is_some()) {
            return Ok(Admission::Wait);
        }
        if pass.admitted.is_some() || until == DISABLED {
            return Ok(Admission::Granted);
        }
        let started = now.get();
        match (started < self.0.born + Duration::from_nanos(until)).then(|| self.take_number()) {
            Some(number) if !number.is_multiple_of(SAMPLE_EVERY) => {
                pass.admitted = Some(Admitted { number, started, sampled: false });
                Ok(Admission::Granted)
            }
            number => self.admit_under_lock(pass, number),
        }
    }

    fn poll_wait(&self, pass: &mut CircuitPass, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        if let Some(wait) = &mut pass.waiting
            && let Some(probe_ends) = &mut wait.probe_ends
        {
            let outcome = ready!(probe_ends.as_mut().poll(cx));
            wait.probe_ends = None;
            outcome?;
        }
        Poll::Ready(Ok(()))
    }

    /// The breaker may have opened meanwhile, and time in a queue is not the service's latency.
    fn readmit(&self, pass: &mut CircuitPass, now: &mut Now) -> Result<(), Stop> {
        self.finish(pass, Verdict::Unsent);
        self.refuse_a_wait(self.admit(pass, now)?)
    }

    #[inline]
    fn finish(&self, pass: &mut CircuitPass, verdict: Verdict) {
        let is_plain_success =
            pass.admitted.as_ref().is_some_and(|call| !call.sampled) && verdict == Verdict::Healthy;
        if is_plain_success {
            pass.admitted = None;
        } else if pass.admitted.is_some() || pass.waiting.is_some() {
            self.record(std::mem::take(pass), verdict);
        }
    }
}

impl Gauges for Shared {
    fn name(&self) -> &str {
        self.events.name()
    }

    fn read(&self) -> Vec<(Gauge, f64)> {
        use State::*;
        let now = self.locked.lock().machine.state();
        let count =
            |state: State| (("breakers", Some(("state", state.name()))), f64::from(state == now));
        [Closed, Open, HalfOpen, ForcedOpen, Disabled].map(count).into()
    }
}

impl Idle for Circuit {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && self.is_quiet()
    }
}

impl fmt::Debug for Circuit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.0.locked.lock().machine.state();
        f.debug_struct("Circuit")
            .field("name", &self.0.events.name())
            .field("state", &state)
            .finish()
    }
}
