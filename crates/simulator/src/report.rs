//! What a run shows.

use std::time::Duration;

/// What happened in a run.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The calls that began after the warm-up.
    pub calls: u64,
    /// How many of them succeeded.
    pub successes: u64,
    /// The attempts that began in each second.
    pub load: Vec<u32>,
    /// The calls that succeeded in each second.
    pub goodput: Vec<u32>,
    /// How each process fared in the outage.
    pub processes: Vec<Process>,
}

/// How one process fared in the outage.
#[derive(Clone, Copy, Debug, Default)]
pub struct Process {
    /// The calls that began in the outage.
    pub calls: u64,
    /// The attempts that began in it.
    pub attempts: u64,
    /// Those that followed another attempt of their call that had begun in it.
    pub retries: u64,
    /// When the last attempt that began in it ended.
    pub last_attempt_ended: Duration,
    /// When the last call began that began after it and failed.
    pub last_failure_after: Option<Duration>,
    /// How often its breaker opened without closing, the last time that it did.
    pub openings: u32,
}

impl Report {
    /// The percentage of calls that succeeded.
    pub fn success(&self) -> f64 {
        if self.calls == 0 { 100.0 } else { 100.0 * self.successes as f64 / self.calls as f64 }
    }

    /// The attempts that all processes began in the outage.
    pub fn attempts_in_outage(&self) -> u64 {
        self.processes.iter().map(|process| process.attempts).sum()
    }
}
