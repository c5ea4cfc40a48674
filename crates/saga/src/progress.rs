//! A saga's state machine, which is also its stored form. It does no I/O.
//!
//! 1. Going forward, the steps before `outputs.len()` are done, and that step may have begun.
//! 2. Going back, the first `undo.left` steps are still to undo, and the last of those may have
//!    begun to be undone.
//! 3. So one write is both the record after a step and the record before the next. Only a
//!    saga that is `idle` has begun nothing, and it writes again before it does.

use serde::{Deserialize, Serialize};
use staunch_core::events::TraceContext;

use crate::{ParkReason, Status, StepError, store::Owner};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Progress {
    format: u32,
    version: u32,
    steps: Vec<String>,
    /// Of the input, in hex.
    pub fingerprint: String,
    /// Random. It tells this saga from one that had its ID before, or raced it for the ID.
    pub run: String,
    /// In hex.
    pub outputs: Vec<String>,
    undo: Option<Undo>,
    /// Format 2. A saga that has none of it is written in format 1.
    #[serde(default, skip_serializing_if = "Retry::is_empty")]
    pub retry: Retry,
    /// Format 2, too: the trace that it was started in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<String>,
}

/// What a saga remembers between tries.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Retry {
    /// Whether it is known that no action is under way.
    pub idle: bool,
    /// How often the next action or undo has failed.
    pub failures: u32,
    /// Whether an earlier try of the next action may have taken effect.
    pub in_doubt: bool,
    pub cause: Option<String>,
    /// Whether the step that was in doubt must be undone once more, when all the others have been.
    settle: bool,
}

impl Retry {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Undo {
    left: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Do(usize),
    Undo(usize),
    /// Undo this step again, in case its action landed after its first undo.
    Settle(usize),
    Done,
    Undone,
}

impl Progress {
    pub fn new(version: u32, steps: Vec<String>, fingerprint: String) -> Self {
        let run = Owner::random().to_string();
        let (outputs, undo, retry) = Default::default();
        Self {
            format: 1,
            version,
            steps,
            fingerprint,
            run,
            outputs,
            undo,
            retry,
            trace: TraceContext::save(),
        }
    }

    pub fn read(text: &str) -> Result<Self, ParkReason> {
        let sound = |this: &Self| {
            let (done, steps) = (this.outputs.len(), this.steps.len());
            let in_range =
                this.undo.map_or(done <= steps, |undo| done < steps && undo.left <= done + 1);
            (1..=2).contains(&this.format) && in_range
        };
        serde_json::from_str(text).ok().filter(sound).ok_or(ParkReason::Unreadable)
    }

    /// The text that every record of this version has, and no other.
    pub fn mark<'a>(version: u32, steps: impl Iterator<Item = &'a str>) -> String {
        format!(r#","version":{version},"steps":{},"#, serde_json::Value::from_iter(steps))
    }

    pub fn write(&mut self) -> String {
        self.format = if self.retry.is_empty() && self.trace.is_none() { 1 } else { 2 };
        serde_json::to_string(self).expect("numbers and strings always serialise")
    }

    pub fn is_of<'a>(&self, version: u32, steps: impl Iterator<Item = &'a str>) -> bool {
        self.version == version && self.has_steps(steps)
    }

    pub fn has_steps<'a>(&self, steps: impl Iterator<Item = &'a str>) -> bool {
        self.steps.iter().map(String::as_str).eq(steps)
    }

    pub fn next(&self) -> Next {
        match self.undo {
            None if self.outputs.len() < self.steps.len() => Next::Do(self.outputs.len()),
            None => Next::Done,
            Some(Undo { left: 0 }) if self.retry.settle => Next::Settle(self.outputs.len()),
            Some(Undo { left: 0 }) => Next::Undone,
            Some(Undo { left }) => Next::Undo(left - 1),
        }
    }

    pub fn status(&self) -> Status {
        match self.next() {
            Next::Do(_) | Next::Undo(_) | Next::Settle(_) => Status::Active,
            Next::Done => Status::Done,
            Next::Undone => Status::Undone,
        }
    }

    /// The first step with no output, which is the one that failed if any did.
    pub fn failed_step(&self) -> String {
        self.steps.get(self.outputs.len()).cloned().unwrap_or_default()
    }

    /// The step that is next to be done or undone.
    pub fn next_step(&self) -> Option<&str> {
        match self.next() {
            Next::Do(step) | Next::Undo(step) | Next::Settle(step) => Some(&self.steps[step]),
            Next::Done | Next::Undone => None,
        }
    }

    /// Whether every step has been undone once.
    pub fn is_undone(&self) -> bool {
        matches!(self.next(), Next::Settle(_) | Next::Undone)
    }

    pub fn step_succeeded(&mut self, output: &[u8]) {
        self.outputs.push(hex::encode(output));
        self.retry = Retry::default();
    }

    pub fn turn_back(&mut self) {
        self.undo = Some(Undo { left: self.outputs.len() + usize::from(self.retry.in_doubt) });
        self.retry = Retry::default();
    }

    pub fn step_undone(&mut self) {
        let settle = match self.next() {
            Next::Undo(step) => {
                self.undo = Some(Undo { left: step });
                self.retry.settle || step == self.outputs.len()
            }
            _ => false,
        };
        self.retry = Retry { settle, ..Retry::default() };
    }

    /// An operator has dealt with the next undo, so it is not run at all.
    pub fn skip_undo(&mut self) {
        let settles_another = self.retry.settle && matches!(self.next(), Next::Undo(_));
        self.step_undone();
        self.retry.settle = settles_another;
    }

    pub fn note_failure(&mut self, error: &StepError, with_text: bool) {
        self.retry.failures = self.retry.failures.saturating_add((!error.found_no_room()).into());
        (self.retry.cause, self.retry.idle) = (Some(error.cause(with_text)), true);
    }
}
