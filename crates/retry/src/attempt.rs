//! What a closure can see of its attempt.

use std::time::Duration;

use staunch_core::{Class, Deadline, events::CallId};

/// One attempt of a call, as given to the closure of `call_with`.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub(crate) number: u32,
    pub(crate) call: CallId,
    pub(crate) last_delay: Option<Duration>,
    pub(crate) last_class: Option<Class>,
    pub(crate) deadline: Deadline,
}

impl Attempt {
    /// 1 for the first attempt. A hedge takes the next number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The ID that the call's attempts and events share.
    pub fn call_id(&self) -> CallId {
        self.call
    }

    /// The delay before this attempt.
    pub fn last_delay(&self) -> Option<Duration> {
        self.last_delay
    }

    /// The class of the failure before this attempt.
    pub fn last_class(&self) -> Option<Class> {
        self.last_class
    }

    /// When this attempt will be cut off.
    pub fn deadline(&self) -> &Deadline {
        &self.deadline
    }
}
