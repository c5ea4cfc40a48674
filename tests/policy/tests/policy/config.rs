use staunch::{Class, Policies, Policy, PolicyFile, breaker::State};

use crate::support::*;

const TOML: &str = r#"
[payments]
timeout = "4 min"
attempt_timeout = "1.5s"
breaker = { failure_rate = "25%", count_window = 50, slow_calls = { slower_than = "1s", rate = 0.8 } }
bulkhead = { limit = 8, queue = 0 }
rate_limit = { calls = 600, per = "1min", burst = 10 }
hedge = { after = "p95" }
[payments.retry]
max_attempts = 4
max_retry_after = "5s"
backoff = { first = "250ms", max = "1s", jitter = "equal" }
on_conflict = { max_attempts = 6, backoff = { delays = ["1ms", "2ms"] } }
budget = { reserve = 5, max_wait = "1s" }
"#;

fn explained(file: PolicyFile) -> String {
    Policies::new(file).get("payments").unwrap().to_string()
}

#[test]
fn a_file_sets_every_step_and_the_policy_explains_itself() {
    let expected = r#"policy "payments"
  1. timeout: 240s in all
  2. retry: up to 4 attempts; exponential from 250ms to 1s, equal jitter
       delays of at most 250ms, 500ms, 1s
       when overloaded: exponential from 1s to 30s, upward jitter
       when throttled: exponential from 1s to 30s, upward jitter
       when conflict: up to 6 attempts; custom, no jitter
       waits for a hint from the server of up to 5s
       budget: a reserve of 5 and one more every 30.0s; 0.1 for each success, decaying in 1.6s; a retry waits up to 1s
  3. hedge: idempotent calls, after the observed p95
  4. breaker: opens when 25% of the last 50 calls (at least 20) fail, or 80% take over 1s, or 20 in a row fail, over 3s; stays open 5s to 60s; probes 1 at a time
  5. bulkhead: 8 at once, no queue
  6. rate limit: 600 in 60s, in bursts of up to 10, no queue
  7. attempt timeout: 1.5s
  worst case: 7 attempts, 206.5s"#;
    assert_eq!(explained(toml::from_str(TOML).unwrap()), expected);

    let value: toml::Table = TOML.parse().unwrap();
    let (json, yaml) = (serde_json::to_string(&value), serde_yaml_ng::to_string(&value));
    assert_eq!(explained(serde_json::from_str(&json.unwrap()).unwrap()), expected);
    assert_eq!(explained(serde_yaml_ng::from_str(&yaml.unwrap()).unwrap()), expected);
}

#[test]
fn standard_fills_in_what_a_file_leaves_out() {
    let yaml = |text| explained(serde_yaml_ng::from_str(text).unwrap());
    assert_eq!(yaml("payments: {standard: true}"), Policy::standard("payments").to_string());
    let short = yaml("payments: {standard: true, timeout: 2s, breaker: false}");
    assert!(short.contains("attempt timeout: 2s") && !short.contains("breaker"), "{short}");
    assert!(yaml("payments:\n  retry:\n").contains("up to 3 attempts"));
}

#[test]
fn each_mistake_names_the_policy_the_field_and_the_fix() {
    for (mistake, field, fix) in [
        (r#""timeout": 30"#, "`timeout` is 30", "with a unit"),
        (r#""timeout": "30""#, "`timeout`", "with a unit"),
        (r#""timeout": "5M""#, "`timeout`", "lower case"),
        (r#""timeout": "-1s""#, "`timeout`", "with a unit"),
        (r#""timeout": "0s""#, "`timeout`", "longer than zero"),
        (r#""timeout": "1s", "timeout": "2s""#, "`timeout`", "twice"),
        (r#""timout": "1s""#, "`timout`", "`timeout`"),
        (r#""retry": {"max_retries": 2}"#, "`retry.max_retries`", "`max_attempts`"),
        (r#""retry": {"max_attempts": 2.5}"#, "`retry.max_attempts`", "whole number"),
        (r#""retry": {"max_attempts": -1}"#, "`retry.max_attempts`", "whole number"),
        (r#""retry": {"max_attempts": 0}"#, "`retry.max_attempts`", "at least 1"),
        (r#""retry": 3"#, "`retry` is 3", "`max_attempts`"),
        (r#""retry": {"backoff": {"jitter": true}}"#, "`retry.backoff.jitter`", "\"full\""),
        (r#""breaker": {"failure_rate": 50}"#, "`breaker.failure_rate`", "0.5 is half"),
        (r#""breaker": {"window": "5s", "count_window": 9}"#, "`breaker.window`", "keep one"),
        (r#""bulkhead": {}"#, "`bulkhead.limit`", "add it"),
        (r#""hedge": {"after": "p99"}"#, "`hedge.after`", "\"p95\""),
    ] {
        let file = serde_json::from_str::<PolicyFile>(&format!(r#"{{"payments": {{{mistake}}}}}"#));
        let message = file.unwrap_err().to_string();
        assert!(
            [r#""payments""#, field, fix].iter().all(|part| message.contains(part)),
            "{message}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_running_policy_takes_a_good_file_and_ignores_a_bad_one() {
    let file = |text| toml::from_str::<PolicyFile>(text);
    let policies = Policies::new(file("a = { breaker = {} }").unwrap());
    let (policy, backend) = (policies.get("a").unwrap(), Backend::failing(Class::Transient));
    policy.call(|| backend.call()).await.unwrap_err();

    policies.update(file("a = { breaker = {}, retry = {} }\nb = {}").unwrap()).unwrap();
    policy.call(|| backend.call()).await.unwrap_err();
    assert_eq!((backend.count(), policies.all().len()), (1 + 3, 2));

    policy.circuit().force_open();
    let before = policy.to_string();
    assert!(policies.update(file("a = {}").unwrap()).unwrap_err().to_string().contains("\"b\""));
    assert_eq!(
        policy.reconfigure(policy.settings().timeout(ms(0))).unwrap_err().setting(),
        "timeout"
    );
    assert_eq!((policy.to_string(), policy.circuit().state()), (before, State::ForcedOpen));
    assert!(policies.get("c").unwrap_err().to_string().contains(r#"["a", "b"]"#));
}

#[test]
fn a_backoff_that_gives_no_delays_changes_the_default_of_its_class() {
    let text = r#"
        [payments.retry]
        on_throttled = { backoff = { max = "60s" } }
        on_conflict = { backoff = { jitter = "none" } }
    "#;
    let explained = explained(toml::from_str(text).unwrap());
    for line in ["from 1s to 60s, upward jitter", "from 5ms to 250ms, no jitter"] {
        assert!(explained.contains(line), "{explained}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_forces_a_breaker_and_its_keys_until_the_line_is_taken_out() {
    let file = |force: &str| toml::from_str(&format!("pay.breaker = {{ {force} }}")).unwrap();
    let policies = Policies::new(file("force = 'open'"));
    let (policy, backend) = (policies.get("pay").unwrap(), Backend::instant([Ok(1)]));
    let host = policy.by_key::<u8>(8).get(&1);
    host.call(|| backend.call()).await.unwrap_err();
    assert_eq!((backend.count(), policy.circuit().state()), (0, State::ForcedOpen));
    for (force, state) in [
        ("force = 'disabled'", State::Disabled),
        ("force = 'open'", State::ForcedOpen),
        ("", State::Closed),
    ] {
        policies.update(file(force)).unwrap();
        assert_eq!([policy.circuit().state(), host.circuit().state()], [state; 2]);
    }
}
