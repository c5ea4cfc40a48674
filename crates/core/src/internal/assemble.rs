//! How a policy makes its steps, which live in other crates, and gives them new settings.

use crate::{
    SettingError,
    events::{Emitter, Listeners},
};

/// The settings of one step.
pub trait StepSettings {
    /// Fails with the first setting that makes no sense.
    fn check(&self) -> Result<(), SettingError>;

    /// Those who asked to hear of this step.
    fn listeners(&self) -> &Listeners;
}

/// A step that is made from the settings `S`.
pub trait Assemble<S> {
    /// `settings` must have been checked.
    fn new(events: Emitter, settings: S) -> Self;
}

/// A step that can take the settings `S` while it runs.
pub trait Configure<S> {
    /// What is left for the caller to do once it holds no lock.
    type Rest;

    /// `settings` must have been checked.
    fn configure(&self, settings: S) -> Self::Rest;
}
