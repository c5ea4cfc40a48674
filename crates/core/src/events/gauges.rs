//! Values that parts have now, such as a breaker's state, for whoever records metrics.

use std::sync::Weak;

/// A gauge's name after `staunch_`, and its label other than the part's name, if it has one.
pub type Gauge = (&'static str, Option<(&'static str, &'static str)>);

/// A part that has gauges.
pub trait Gauges: Send + Sync {
    /// Its name in events. The values of parts with one name are added up.
    fn name(&self) -> &str;

    /// Its values. This runs on a thread of its own, and must not read the clock, which in a test
    /// may be paused for one runtime only.
    fn read(&self) -> Vec<(Gauge, f64)>;
}

/// Reads `part` for as long as it lives.
pub fn watch(_part: Weak<dyn Gauges>) {
    #[cfg(feature = "metrics")]
    super::metrics::WATCHED.lock().push(_part);
}
