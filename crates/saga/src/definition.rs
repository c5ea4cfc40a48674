//! The steps and settings of a saga.

use std::time::Duration;

use staunch_core::{SettingError, events::Emitter};

use crate::step::Step;

pub(crate) const NAME_RULE: &str = "it must have 1 to 255 bytes and no NUL";

pub(crate) fn is_name(name: &str) -> bool {
    (1..=255).contains(&name.len()) && !name.contains('\0')
}

pub(crate) struct Definition<I> {
    pub version: u32,
    pub steps: Vec<Step<I>>,
    pub lease: Duration,
    pub window: Duration,
    pub step_timeout: Duration,
    pub retry_for: Duration,
    pub retry_undo_for: Duration,
    pub settle_for: Duration,
    pub stores_error_text: bool,
    /// Its name is the saga's.
    pub events: Emitter,
}

impl<I> Definition<I> {
    pub fn name(&self) -> &str {
        self.events.name()
    }

    pub fn step_names(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().map(|step| &*step.name)
    }

    pub fn check(&self) -> Result<(), SettingError> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        SettingError::unless(is_name(self.name()), "name", self.name(), NAME_RULE)?;
        SettingError::if_zero("steps", self.steps.len() as u32)?;
        for name in self.step_names() {
            SettingError::unless(is_name(name), "step", name, NAME_RULE)?;
            let unique = self.step_names().filter(|other| *other == name).count() == 1;
            SettingError::unless(unique, "step", name, "another step has that name")?;
        }
        for (setting, time) in
            [("lease", self.lease), ("window", self.window), ("settle_for", self.settle_for)]
        {
            let sensible = (Duration::from_millis(10)..=CENTURY).contains(&time);
            SettingError::unless(sensible, setting, time, "it must be from 10 ms to 100 years")?;
        }
        SettingError::if_instant("step_timeout", self.step_timeout)
    }
}
