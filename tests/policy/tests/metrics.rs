//! Metrics. They have a process of their own, since recording them is for the whole of it.

use std::{collections::BTreeMap, io, time::Duration};

use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use staunch::{
    Bulkhead, Policy, RateLimit,
    events::{record_metrics, refresh_gauges},
    idempotency::{Idempotency, Key, MemoryStore},
};
use tokio::time::{advance, sleep};

#[tokio::test(start_paused = true)]
async fn counters_start_at_zero_and_histograms_and_gauges_are_true() {
    let recorder = DebuggingRecorder::new();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let read = || {
        let series = recorder.snapshotter().snapshot().into_vec().into_iter();
        BTreeMap::from_iter(series.map(|(key, _, _, value)| {
            let labels = Vec::from_iter(key.key().labels().map(|label| label.value()));
            let value = match value {
                DebugValue::Counter(count) => count as f64,
                DebugValue::Gauge(value) => value.0,
                DebugValue::Histogram(times) => times.iter().map(|time| time.0).sum(),
            };
            (format!("{} {}", key.key().name(), labels.join(" ")), value)
        }))
    };
    let seconds = Duration::from_secs;
    // One part is made before recording begins, and one after.
    let limits = Policy::builder("pay")
        .rate_limit(RateLimit::new(4, seconds(600)))
        .bulkhead(Bulkhead::new(8));
    let policy = limits.standard().build().unwrap();
    record_metrics();
    record_metrics();
    let charges = Idempotency::new("charge", MemoryStore::new());
    let at_first = read();
    assert!(at_first.values().all(|value| *value == 0.0));

    let refused = || async { Err::<(), _>(io::Error::from(io::ErrorKind::ConnectionRefused)) };
    policy.call(refused).await.unwrap_err();
    // Like work that blocks its thread, this ends in the poll that moves time past its deadline.
    let blocking = || async {
        futures_util::FutureExt::now_or_never(advance(seconds(11)));
        io::Result::Ok(())
    };
    policy.call(blocking).await.unwrap();
    policy.call(refused).await.unwrap_err();
    charges.run(&Key::once_per_id("a", &()).unwrap(), refused).await.unwrap_err();
    let hosts = policy.by_key::<u8>(8);
    hosts.get(&1);
    policy.circuit().force_open();
    sleep(seconds(100)).await;
    tokio::spawn(charges.keep_gauges());
    sleep(seconds(1)).await;
    refresh_gauges();

    let now = read();
    let counted = now.iter().filter(|(series, count)| series.contains("_total") && **count > 0.0);
    let counted = Vec::from_iter(counted.map(|(series, count)| (&**series, *count)));
    let expected = [
        ("staunch_attempts_total pay success", 1.0),
        ("staunch_attempts_total pay transient", 3.0),
        ("staunch_breaker_moves_total pay forced_open", 1.0),
        ("staunch_give_ups_total pay attempts_exhausted", 1.0),
        ("staunch_in_doubt_total charge", 1.0),
        ("staunch_overruns_total pay", 1.0),
        ("staunch_refusals_total pay rate_limited", 1.0),
        ("staunch_retries_total pay transient", 2.0),
    ];
    assert_eq!(counted, expected);
    assert!(expected.iter().all(|(series, _)| at_first.contains_key(*series)));
    for (series, value) in [
        ("staunch_attempt_duration_seconds pay success", 11.0),
        ("staunch_call_duration_seconds pay success", 11.0),
        ("staunch_breakers pay forced_open", 2.0),
        ("staunch_breakers pay closed", 0.0),
        ("staunch_limit pay", 8.0),
        ("staunch_budget_retries_waiting pay", 0.0),
        ("staunch_doubts charge", 1.0),
        ("staunch_doubts_oldest_seconds charge", 100.0),
    ] {
        assert_eq!(now.get(series), Some(&value), "{series}");
    }
}
