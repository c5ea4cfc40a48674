//! Tools for your own tests: faults to inject, a recorder of events to assert on, and a check that
//! your classes are true.

mod check;
mod faults;
mod proxy;

use std::{collections::VecDeque, sync::Arc};

pub use check::{CheckError, ClassCheck, Trial};
pub use faults::{Fault, FaultService, Faults};
use parking_lot::Mutex;

use crate::events::{Event, What};

/// Keeps the latest 100,000 events that its listeners hear. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Recorder(Arc<Mutex<VecDeque<Event>>>);

impl Recorder {
    /// An empty recorder.
    pub fn new() -> Self {
        Self::default()
    }

    /// A listener to give to a builder.
    pub fn listener(&self) -> impl Fn(&Event) + Send + Sync + use<> {
        let events = self.0.clone();
        move |event| {
            let mut events = events.lock();
            if events.len() == 100_000 {
                events.pop_front();
            }
            events.push_back(event.clone());
        }
    }

    /// The events so far, oldest first.
    pub fn events(&self) -> Vec<Event> {
        self.0.lock().iter().cloned().collect()
    }

    /// How many of the events so far `matches` picks.
    pub fn count(&self, matches: impl Fn(&What) -> bool) -> usize {
        self.events().iter().filter(|event| matches(&event.what)).count()
    }

    /// Forgets the events so far.
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
