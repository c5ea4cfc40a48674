//! Events, times and gauges, for the `metrics` crate.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use metrics::Label;
use parking_lot::Mutex;

use super::{
    Part,
    gauges::{Gauge, Gauges},
};
use crate::internal::WeakList;

const REFRESH_EVERY: Duration = Duration::from_secs(1);
/// Names are meant to be few. Past this many, counters begin at their first event.
const MOST_PARTS: usize = 10_000;

pub(super) static IS_RECORDING: AtomicBool = AtomicBool::new(false);
pub(super) static WATCHED: LazyLock<Mutex<WeakList<dyn Gauges>>> = LazyLock::new(Mutex::default);
static PARTS: Mutex<BTreeSet<(Arc<str>, Part)>> = Mutex::new(BTreeSet::new());
static LAST_READ: Mutex<BTreeMap<(Arc<str>, Gauge), f64>> = Mutex::new(BTreeMap::new());

/// From now on, records counters, histograms and gauges in the `metrics` recorder. Install that
/// first. Each part's counters start at 0, and a thread reads its gauges every second. Calling this
/// again does nothing.
pub fn record_metrics() {
    if IS_RECORDING.swap(true, Relaxed) {
        return;
    }
    super::listen(|event| {
        let (counter, label) = event.what.name_and_label();
        count(&event.source, (counter, label), 1);
    });
    let parts = PARTS.lock().clone();
    parts.iter().for_each(|(name, part)| start_counters(name, *part));
    std::thread::spawn(|| {
        loop {
            super::shielded(refresh_gauges);
            std::thread::sleep(REFRESH_EVERY);
        }
    });
}

/// Reads the gauges of breakers, limits and budgets now, as [`record_metrics`] does every second.
pub fn refresh_gauges() {
    let (mut values, parts) = (LAST_READ.lock(), Vec::from_iter(WATCHED.lock().iter()));
    // A part that has gone is written as 0 once more, and then forgotten.
    values.retain(|_, value| std::mem::take(value) != 0.0);
    for part in parts {
        let name = Arc::<str>::from(part.name());
        for (gauge, value) in part.read() {
            *values.entry((name.clone(), gauge)).or_default() += value;
        }
    }
    values.iter().for_each(|((name, gauge), value)| set_gauge(name, *gauge, *value));
}

pub(super) fn announce(name: &Arc<str>, part: Part) {
    let mut parts = PARTS.lock();
    let is_new = parts.len() < MOST_PARTS && parts.insert((name.clone(), part));
    drop(parts);
    if is_new && IS_RECORDING.load(Relaxed) {
        start_counters(name, part);
    }
}

fn start_counters(name: &Arc<str>, part: Part) {
    for (counter, label, values) in part.counters() {
        for value in values.split(' ') {
            count(name, (counter, Some((*label, value)).filter(|_| !label.is_empty())), 0);
        }
    }
}

fn count(name: &Arc<str>, (counter, label): Gauge, by: u64) {
    metrics::counter!(["staunch_", counter, "_total"].concat(), labels(name, label)).increment(by);
}

pub(super) fn set_gauge(name: &Arc<str>, (gauge, label): Gauge, value: f64) {
    if IS_RECORDING.load(Relaxed) {
        metrics::gauge!(["staunch_", gauge].concat(), labels(name, label)).set(value);
    }
}

pub(super) fn record_time(
    name: &Arc<str>,
    histogram: &'static str,
    outcome: &'static str,
    time: Duration,
) {
    if IS_RECORDING.load(Relaxed) {
        metrics::histogram!(histogram, labels(name, Some(("outcome", outcome)))).record(time);
    }
}

fn labels(name: &Arc<str>, other: Option<(&'static str, &'static str)>) -> Vec<Label> {
    let other = other.map(|(key, value)| Label::from_static_parts(key, value));
    [Label::new("name", name.clone())].into_iter().chain(other).collect()
}
