# For `promtool test rules`. Each alert is quiet for 20 minutes, and then has cause to fire.
rule_files: [rules.yml]
tests:
  - input_series: [{ series: 'staunch_in_doubt_total{name="a"}', values: 0x19 1x20 }]
    interval: 1m
    alert_rule_test:
      - { alertname: StaunchNewDoubt, eval_time: 18m, exp_alerts: [] }
      - alertname: StaunchNewDoubt
        eval_time: 28m
        exp_alerts: [{ exp_labels: { name: a }, exp_annotations: { summary: Work may or may not have taken effect. } }]
  - input_series: [{ series: 'staunch_doubts_oldest_seconds{name="a"}', values: 0x19 1000x20 }]
    interval: 1m
    alert_rule_test:
      - { alertname: StaunchUnsettledDoubt, eval_time: 18m, exp_alerts: [] }
      - alertname: StaunchUnsettledDoubt
        eval_time: 28m
        exp_alerts: [{ exp_labels: { name: a }, exp_annotations: { summary: A doubt has not been settled in 15 minutes. } }]
  - input_series: [{ series: 'staunch_sagas_parked{name="a"}', values: 0x19 1x20 }]
    interval: 1m
    alert_rule_test:
      - { alertname: StaunchParkedSaga, eval_time: 18m, exp_alerts: [] }
      - alertname: StaunchParkedSaga
        eval_time: 28m
        exp_alerts: [{ exp_labels: { name: a }, exp_annotations: { summary: A saga waits for a person. } }]
  - input_series: [{ series: 'staunch_outbox_messages{name="a",state="parked_in_doubt"}', values: 0x19 1x20 }]
    interval: 1m
    alert_rule_test:
      - { alertname: StaunchParkedMessage, eval_time: 18m, exp_alerts: [] }
      - alertname: StaunchParkedMessage
        eval_time: 28m
        exp_alerts: [{ exp_labels: { name: a }, exp_annotations: { summary: A message waits for a person. } }]
  - input_series: [{ series: 'staunch_outbox_oldest_seconds{name="a",state="waiting"}', values: 0x19 1000x20 }]
    interval: 1m
    alert_rule_test:
      - { alertname: StaunchOutboxBehind, eval_time: 18m, exp_alerts: [] }
      - alertname: StaunchOutboxBehind
        eval_time: 28m
        exp_alerts: [{ exp_labels: { name: a }, exp_annotations: { summary: A message has waited for 15 minutes. } }]
  - input_series: [{ series: 'staunch_breakers{name="a",state="open"}', values: 0x19 1x20 }]
    interval: 1m
    alert_rule_test:
      - { alertname: StaunchBreakerOpen, eval_time: 18m, exp_alerts: [] }
      - alertname: StaunchBreakerOpen
        eval_time: 28m
        exp_alerts: [{ exp_labels: { name: a }, exp_annotations: { summary: Calls to a service are being refused. } }]
  - input_series: [{ series: 'staunch_give_ups_total{name="a",reason="budget_exhausted"}', values: 0x19 1+1x20 }]
    interval: 1m
    alert_rule_test:
      - { alertname: StaunchBudgetSpent, eval_time: 18m, exp_alerts: [] }
      - alertname: StaunchBudgetSpent
        eval_time: 28m
        exp_alerts: [{ exp_labels: { name: a }, exp_annotations: { summary: More calls fail than retries can hide. } }]
  - input_series: [{ series: 'staunch_store_failures_total{name="a",operation="claim"}', values: 0x19 1+1x20 }]
    interval: 1m
    alert_rule_test:
      - { alertname: StaunchStoreFailing, eval_time: 18m, exp_alerts: [] }
      - alertname: StaunchStoreFailing
        eval_time: 28m
        exp_alerts: [{ exp_labels: { name: a }, exp_annotations: { summary: A store is failing. } }]
  - input_series: [{ series: 'staunch_overruns_total{name="a"}', values: 0x19 1x20 }]
    interval: 1m
    alert_rule_test:
      - { alertname: StaunchOverruns, eval_time: 18m, exp_alerts: [] }
      - alertname: StaunchOverruns
        eval_time: 28m
        exp_alerts: [{ exp_labels: { name: a }, exp_annotations: { summary: Work is ignoring its deadline. } }]
  - input_series: [{ series: 'staunch_in_doubt_total{name="a"}', values: _x20 1x20 }]
    interval: 1m
    alert_rule_test:
      - { alertname: StaunchNewDoubt, eval_time: 18m, exp_alerts: [] }
      - alertname: StaunchNewDoubt
        eval_time: 28m
        exp_alerts: [{ exp_labels: { name: a }, exp_annotations: { summary: Work may or may not have taken effect. } }]
