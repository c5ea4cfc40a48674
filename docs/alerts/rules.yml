# Prometheus alerts for staunch. docs/runbook.md says what to do about each.
groups:
  - name: staunch
    rules:
      # The second part is for an event that comes before a new process is first scraped.
      - alert: StaunchNewDoubt
        expr: increase(staunch_in_doubt_total[15m]) > 0 or (staunch_in_doubt_total > 0 unless staunch_in_doubt_total offset 15m)
        annotations:
          summary: Work may or may not have taken effect.
      - alert: StaunchUnsettledDoubt
        expr: max by (name) (staunch_doubts_oldest_seconds) > 900
        annotations:
          summary: A doubt has not been settled in 15 minutes.
      - alert: StaunchParkedSaga
        expr: max by (name) (staunch_sagas_parked) > 0
        annotations:
          summary: A saga waits for a person.
      - alert: StaunchParkedMessage
        expr: max by (name) (staunch_outbox_messages{state=~"parked.*"}) > 0
        annotations:
          summary: A message waits for a person.
      - alert: StaunchOutboxBehind
        expr: max by (name) (staunch_outbox_oldest_seconds{state="waiting"}) > 900
        annotations:
          summary: A message has waited for 15 minutes.
      - alert: StaunchBreakerOpen
        expr: sum by (name) (staunch_breakers{state=~"open|half_open|forced_open"}) > 0
        for: 2m
        annotations:
          summary: Calls to a service are being refused.
      - alert: StaunchBudgetSpent
        expr: sum by (name) (rate(staunch_give_ups_total{reason="budget_exhausted"}[5m])) > 0
        for: 5m
        annotations:
          summary: More calls fail than retries can hide.
      - alert: StaunchStoreFailing
        expr: sum by (name) (rate(staunch_store_failures_total[5m])) > 0
        for: 2m
        annotations:
          summary: A store is failing.
      - alert: StaunchOverruns
        expr: sum by (name) (increase(staunch_overruns_total[15m])) > 0
        annotations:
          summary: Work is ignoring its deadline.
