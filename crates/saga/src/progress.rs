//! A saga's state machine, which is also its stored form. It does no I/O.
//!
//! 1. Going forward, the steps before `outputs.len()` are done, and that step may have begun.
//! 2. Going back, the first `undo.left` steps are still to undo, and the last of those may have
//!    begun to be undone.
//! 3. So one write is both the record after a step and the record before the next.

use serde::{Deserialize, Serialize};

use crate::{ParkReason, Status, store::Owner};

const FORMAT: u32 = 1;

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
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Undo {
    left: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Do(usize),
    Undo(usize),
    Done,
    Undone,
}

impl Progress {
    pub fn new(version: u32, steps: Vec<String>, fingerprint: String) -> Self {
        let run = Owner::random().to_string();
        Self { format: FORMAT, version, steps, fingerprint, run, outputs: Vec::new(), undo: None }
    }

    pub fn read(text: &str) -> Result<Self, ParkReason> {
        let sound = |this: &Self| {
            let (done, steps) = (this.outputs.len(), this.steps.len());
            let in_range =
                this.undo.map_or(done <= steps, |undo| done < steps && undo.left <= done + 1);
            this.format == FORMAT && in_range
        };
        serde_json::from_str(text).ok().filter(sound).ok_or(ParkReason::Unreadable)
    }

    pub fn write(&self) -> String {
        serde_json::to_string(self).expect("numbers and strings always serialise")
    }

    pub fn is_of<'a>(&self, version: u32, steps: impl Iterator<Item = &'a str>) -> bool {
        self.version == version && self.steps.iter().map(String::as_str).eq(steps)
    }

    pub fn next(&self) -> Next {
        match self.undo {
            None if self.outputs.len() < self.steps.len() => Next::Do(self.outputs.len()),
            None => Next::Done,
            Some(Undo { left: 0 }) => Next::Undone,
            Some(Undo { left }) => Next::Undo(left - 1),
        }
    }

    pub fn status(&self) -> Status {
        match self.next() {
            Next::Do(_) | Next::Undo(_) => Status::Active,
            Next::Done => Status::Done,
            Next::Undone => Status::Undone,
        }
    }

    /// The first step with no output, which is the one that failed if any did.
    pub fn failed_step(&self) -> String {
        self.steps.get(self.outputs.len()).cloned().unwrap_or_default()
    }

    pub fn step_succeeded(&mut self, output: &[u8]) {
        self.outputs.push(hex::encode(output));
    }

    pub fn step_failed(&mut self, may_have_taken_effect: bool) {
        self.undo = Some(Undo { left: self.outputs.len() + usize::from(may_have_taken_effect) });
    }

    pub fn step_undone(&mut self, step: usize) {
        self.undo = Some(Undo { left: step });
    }
}
