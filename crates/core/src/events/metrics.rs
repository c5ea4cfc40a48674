//! Events as counters of the `metrics` crate.

use std::sync::Once;

use metrics::Label;

/// Counts every event from now on, in whichever `metrics` recorder is installed, as
/// `staunch_<event>_total` with the label `name` and at most one more. Calling it again does
/// nothing.
pub fn record_metrics() {
    static LISTEN: Once = Once::new();
    LISTEN.call_once(|| {
        super::listen(|event| {
            let (counter, label) = event.what.name_and_label();
            let mut labels = vec![Label::new("name", event.source.clone())];
            labels.extend(label.map(|(key, value)| Label::from_static_parts(key, value)));
            metrics::counter!(["staunch_", counter, "_total"].concat(), labels).increment(1);
        });
    });
}
