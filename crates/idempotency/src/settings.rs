//! The settings of an [`Idempotency`](crate::Idempotency), and the reasons for their defaults.

use std::time::Duration;

use staunch_core::SettingError;

/// Longer times are cut to this, which every store's clock can still add.
pub(crate) const LONGEST: Duration = Duration::from_secs(50 * 365 * 86_400);
/// Above the Redis handle's own 2 s, so that its more exact error comes first.
pub(crate) const STORE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) window: Duration,
    /// `None` for the default, which depends on the window.
    pub(crate) keep_doubt_for: Option<Duration>,
    pub(crate) lease: Duration,
    pub(crate) max_wait: Duration,
    pub(crate) settle: Duration,
    pub(crate) store_timeout: Duration,
    pub(crate) max_result_size: usize,
    pub(crate) detached_timeout: Duration,
    pub(crate) max_detached: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            // Covers a client that retries the next morning.
            window: Duration::from_secs(24 * 3600),
            keep_doubt_for: None,
            // Outlasts a failover of the store, so that live work does not fall in doubt.
            lease: Duration::from_secs(30),
            max_wait: Duration::from_secs(30),
            // One attempt of the standard policy: time for a request in flight to land.
            settle: Duration::from_secs(10),
            store_timeout: STORE_TIMEOUT,
            // Larger values hold up a Redis server for everyone.
            max_result_size: 4 << 20,
            detached_timeout: Duration::from_secs(300),
            // A thousand requests a second that each hang for ten.
            max_detached: 10_000,
        }
    }
}

impl Settings {
    /// The default outlasts a long weekend, and the holiday of whoever would look.
    pub(crate) fn doubt_window(&self) -> Duration {
        self.keep_doubt_for.unwrap_or(self.window.max(Duration::from_secs(30 * 86_400)))
    }

    pub(crate) fn check(&self) -> Result<(), SettingError> {
        for (name, time) in [
            ("window", self.window),
            ("keep_doubt_for", self.doubt_window()),
            ("lease", self.lease),
            ("store_timeout", self.store_timeout),
            ("detached_timeout", self.detached_timeout),
        ] {
            SettingError::unless(time.as_millis() > 0, name, time, "it must be at least 1 ms")?;
        }
        SettingError::unless(self.max_detached > 0, "max_detached", 0, "it must be at least 1")
    }
}
