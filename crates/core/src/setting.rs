//! The error for a setting that makes no sense.

use std::{fmt, time::Duration};

/// A setting that makes no sense. The message names the setting, its value and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}`{setting}` is {value}, but {fix}", Owner(owner))]
pub struct SettingError {
    owner: Option<String>,
    setting: String,
    value: String,
    fix: &'static str,
}

impl SettingError {
    /// `fix` completes "… is VALUE, but", as in "it must be at least 1".
    pub fn new(setting: &str, value: impl fmt::Debug, fix: &'static str) -> Self {
        Self { owner: None, setting: setting.into(), value: format!("{value:?}"), fix }
    }

    /// Fails unless `holds`.
    pub fn unless(
        holds: bool,
        setting: &str,
        value: impl fmt::Debug,
        fix: &'static str,
    ) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(setting, value, fix)) }
    }

    /// Fails if a duration is zero.
    pub fn if_instant(setting: &str, value: Duration) -> Result<(), Self> {
        Self::unless(!value.is_zero(), setting, value, "it must be longer than zero")
    }

    /// Fails if a count is zero.
    pub fn if_zero(setting: &str, value: u32) -> Result<(), Self> {
        Self::unless(value > 0, setting, value, "it must be at least 1")
    }

    /// Puts the setting inside a section, as in `retry.max_attempts`.
    #[must_use]
    pub fn within(self, section: &str) -> Self {
        Self { setting: format!("{section}.{}", self.setting), ..self }
    }

    /// Names the policy, or other part, that the setting belongs to.
    #[must_use]
    pub fn of(self, owner: &str) -> Self {
        Self { owner: Some(owner.into()), ..self }
    }

    /// The setting's name.
    pub fn setting(&self) -> &str {
        &self.setting
    }
}

struct Owner<'a>(&'a Option<String>);

impl fmt::Display for Owner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|owner| write!(f, "in {owner:?}, "))
    }
}
