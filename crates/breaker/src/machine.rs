//! The breaker's states and every move between them. Nothing here reads a clock or takes a lock.
//!
//! 1. Calls are numbered as they start. A result from before the last move changes no state.
//! 2. At most `probes` probes hold a slot at once. A slot comes back when its probe ends in any
//!    way, or has run too long.

use std::time::Duration;

use staunch_core::{events::State, gate::Verdict};
use tokio::time::Instant;

use crate::{
    Breaker,
    latency::{Latency, Wait},
    runs::Runs,
    settings::Span,
    window::{Entry, Window},
};

/// If nobody calls for this long once a probe is due, what opened the breaker is old news. The next
/// calls may be a batch, and refusing all but one would lose it to an outage that is over. So they
/// wait for the probe's result.
const LULL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Machine {
    settings: Breaker,
    /// False in a policy that has no breaker.
    wanted: bool,
    phase: Phase,
    latency: Latency,
}

#[derive(Debug)]
enum Phase {
    Closed(Closed),
    Open { since: Instant, length: Duration, failed_probes: u32 },
    HalfOpen(HalfOpen),
    ForcedOpen,
    Disabled,
}

#[derive(Debug)]
struct Closed {
    window: Window,
    runs: Runs,
    /// The number of the latest sampled call that succeeded.
    latest_good: Option<u64>,
    last_bad: Option<Instant>,
}

#[derive(Debug)]
struct HalfOpen {
    probes: Vec<Admitted>,
    passed: u32,
    failed_probes: u32,
    /// When a probe became due, until the first call comes.
    due: Option<Instant>,
    /// Whether the first call came only after a [`LULL`].
    after_lull: bool,
}

/// The breaker's answer to a call.
pub(crate) enum Answer {
    /// It goes, as a sample or as a probe.
    Counted(Admitted),
    Uncounted,
    /// It may wait for the probes.
    AwaitProbe,
    /// It should come back after this long.
    Refused(Duration),
}

/// A call that was let in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Admitted {
    pub number: u64,
    pub started: Instant,
    /// Whether its success is recorded. Most successes are known only by not having failed.
    pub sampled: bool,
}

/// The time, and the number that the next call will have.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub now: Instant,
    pub next: u64,
}

/// What an operator can do to a breaker.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Command {
    ForceOpen,
    Disable,
    Reset,
}

impl Machine {
    /// With no settings, it is the disabled breaker of a policy that has none.
    pub(crate) fn new(settings: Option<Breaker>) -> Self {
        let wanted = settings.is_some();
        let (settings, latency) = (settings.unwrap_or_default(), Latency::default());
        let mut machine = Self { settings, wanted, phase: Phase::Disabled, latency };
        machine.obey(machine.settings.forced.unwrap_or(Command::Reset), 0);
        machine
    }

    /// A new breaker with the same settings, and under the same command.
    pub(crate) fn sibling(&self) -> Self {
        let mut sibling = Self::new(self.wanted.then(|| self.settings.clone()));
        match self.phase {
            Phase::ForcedOpen => sibling.phase = Phase::ForcedOpen,
            Phase::Disabled => sibling.phase = Phase::Disabled,
            _ => {}
        }
        sibling
    }

    pub(crate) fn state(&self) -> State {
        match self.phase {
            Phase::Closed(_) => State::Closed,
            Phase::Open { .. } => State::Open,
            Phase::HalfOpen(_) => State::HalfOpen,
            Phase::ForcedOpen => State::ForcedOpen,
            Phase::Disabled => State::Disabled,
        }
    }

    /// Makes the one move that time alone causes.
    pub(crate) fn advance(&mut self, now: Instant) {
        if let Phase::Open { since, length, failed_probes } = self.phase
            && now - since >= length
        {
            self.phase = Phase::HalfOpen(HalfOpen {
                probes: Vec::new(),
                passed: 0,
                failed_probes,
                due: Some(since + length),
                after_lull: false,
            });
        }
    }

    /// Answers the call `number`.
    pub(crate) fn admit(&mut self, number: u64, now: Instant) -> Answer {
        self.advance(now);
        let call = Admitted { number, started: now, sampled: true };
        let turned_away = match &mut self.phase {
            Phase::Closed(closed) => {
                closed.window.sample(&self.settings, number, now);
                return Answer::Counted(call);
            }
            Phase::Disabled => return Answer::Uncounted,
            Phase::ForcedOpen => return Answer::Refused(self.settings.open_for),
            Phase::Open { since, length, .. } => Answer::Refused(*length - (now - *since)),
            Phase::HalfOpen(HalfOpen { probes, passed, due, after_lull, .. }) => {
                *after_lull |= due.take().is_some_and(|due| now - due >= LULL);
                probes.retain(|probe| now - probe.started < self.latency.probe_time());
                if probes.is_empty() || probes.len() as u32 + *passed < self.settings.probes {
                    probes.push(call);
                    return Answer::Counted(call);
                }
                if *after_lull { Answer::AwaitProbe } else { Answer::Refused(self.probe_hint()) }
            }
        };
        if self.settings.observe_only { Answer::Uncounted } else { turned_away }
    }

    /// When a call that is refused beside a probe should come back.
    pub(crate) fn probe_hint(&self) -> Duration {
        self.settings.open_for.min(Duration::from_secs(1))
    }

    /// From when, and for how long, calls may start without [`admit`](Self::admit).
    pub(crate) fn unsampled_spell(&self) -> Option<(Instant, Duration)> {
        let Phase::Closed(closed) = &self.phase else { return None };
        let since = closed.window.newest_bucket_opened()?;
        // Only a call that is sampled is timed to its end.
        self.settings.slow_calls.is_none().then(|| (since, self.settings.window.step()))
    }

    /// Records how a call ended.
    pub(crate) fn record(
        &mut self,
        call: Admitted,
        verdict: Verdict,
        Moment { now, next }: Moment,
    ) {
        let took = now - call.started;
        let (entry, failed_in_row) = self.weigh(verdict, took);
        match &mut self.phase {
            Phase::Closed(closed) if closed.window.covers(call.number) => {
                let by_rate =
                    closed.window.add(&self.settings, (call.number, call.started), entry, next);
                let mut by_run = false;
                if verdict == Verdict::Healthy {
                    closed.latest_good = closed.latest_good.max(Some(call.number));
                } else {
                    let failed = failed_in_row.then_some(call.started);
                    let run = closed.runs.add(&self.settings, call.number, failed);
                    let min_span = match verdict {
                        Verdict::Abandoned => self.settings.shortest_hang(),
                        _ => self.settings.shortest_outage(),
                    };
                    // A hang is reported only at its timeout, by when the service may be back.
                    by_run = run.is_outage(&self.settings, min_span)
                        && closed.latest_good < Some(run.last);
                }
                if failed_in_row || matches!(entry, Entry::Bad { .. }) {
                    closed.last_bad = Some(now);
                }
                if by_rate || by_run {
                    self.open(0, Duration::ZERO, now);
                }
            }
            Phase::HalfOpen(HalfOpen { probes, passed, failed_probes, .. }) => {
                let Some(slot) = probes.iter().position(|probe| *probe == call) else { return };
                probes.swap_remove(slot);
                let failed_probes = failed_probes.saturating_add(1);
                match entry {
                    Entry::Ignored if !failed_in_row => {}
                    Entry::Ignored | Entry::Bad { .. } => self.open(failed_probes, took, now),
                    Entry::Good if *passed + 1 < self.settings.probes => *passed += 1,
                    Entry::Good => self.close(next),
                }
            }
            _ => {}
        }
    }

    /// What a call adds to the window, and whether it counts among failures in a row.
    fn weigh(&mut self, verdict: Verdict, took: Duration) -> (Entry, bool) {
        let slow = self.settings.slow_calls.is_some_and(|(slower_than, _)| took > slower_than);
        match (verdict, self.latency.rate(took)) {
            (Verdict::Healthy, _) => {
                self.latency.add(took);
                (if slow { Entry::Bad { failed: false, slow } } else { Entry::Good }, false)
            }
            (Verdict::Unhealthy, _) | (Verdict::Abandoned, Wait::Hung) => {
                (Entry::Bad { failed: true, slow }, true)
            }
            (Verdict::Abandoned, Wait::Overdue) => (Entry::Ignored, true),
            (Verdict::Abandoned, Wait::Short) | (Verdict::Unsent, _) => (Entry::Ignored, false),
        }
    }

    /// Whether it remembers no trouble.
    pub(crate) fn is_idle(&self, now: Instant) -> bool {
        let longest_open = self.settings.longest_open();
        match &self.phase {
            Phase::Closed(closed) => closed.last_bad.is_none_or(|at| match self.settings.window {
                Span::Time(length) => now - at >= length,
                Span::Count(_) => now - at >= longest_open,
            }),
            // One that nobody has called for so long would otherwise keep its room for ever.
            Phase::Open { since, length, .. } => now - *since > length.saturating_add(longest_open),
            Phase::Disabled => !self.wanted,
            _ => false,
        }
    }

    pub(crate) fn configure(&mut self, settings: Option<Breaker>, next: u64) {
        let was_wanted = std::mem::replace(&mut self.wanted, settings.is_some());
        let lifted = self.settings.forced.take().map(|_| Command::Reset);
        if let Some(settings) = settings {
            if matches!(self.phase, Phase::Closed(_))
                && !settings.window.has_buckets_of(self.settings.window)
            {
                self.close(next);
            }
            self.settings = settings;
        }
        // Reconfiguring does not undo `force_open`.
        if was_wanted != self.wanted && !matches!(self.phase, Phase::ForcedOpen) {
            self.close(next);
        }
        if let Some(command) = self.settings.forced.or(lifted) {
            self.obey(command, next);
        }
    }

    pub(crate) fn obey(&mut self, command: Command, next: u64) {
        match command {
            Command::ForceOpen => self.phase = Phase::ForcedOpen,
            Command::Disable => self.phase = Phase::Disabled,
            Command::Reset => self.close(next),
        }
    }

    fn close(&mut self, next: u64) {
        let (window, runs) = (Window::starting_at(next), Runs::default());
        let closed = Closed { window, runs, latest_good: None, last_bad: None };
        self.phase = if self.wanted { Phase::Closed(closed) } else { Phase::Disabled };
    }

    /// `probed_for` is how long the failed probe ran. Calls were refused meanwhile, so that counts.
    fn open(&mut self, failed_probes: u32, probed_for: Duration, now: Instant) {
        let open_for = self.settings.open_for;
        let doubled = open_for.saturating_mul(2u32.saturating_pow(failed_probes));
        let longest = doubled.min(self.settings.longest_open());
        // Jitter keeps a fleet's probes apart, but nothing cuts below `open_for`.
        let length = rand::random_range(longest - longest / 5..=longest);
        let length = length.saturating_sub(probed_for).max(open_for);
        self.phase = Phase::Open { since: now, length, failed_probes };
    }
}
