# Unit tests of alerts.yaml. Samples are a minute apart.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: 70% used is alarming early in the day
    interval: 1m
    input_series:
      - series: outpace_limit_info{provider="crm", limit="daily", kind="quota"}
        values: 1x60
      - series: outpace_limit_capacity{provider="crm", scope="account=acme", limit="daily"}
        values: 12000x60
      - series: outpace_limit_reset_seconds{provider="crm", scope="account=acme", limit="daily"}
        values: 72000-60x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="daily", source="estimated"}
        values: 4200-30x60
    alert_rule_test:
      - { eval_time: 3m, alertname: OutpaceBudgetRunningOut }
      - eval_time: 20m
        alertname: OutpaceBudgetRunningOut
        exp_alerts:
          - exp_labels: { severity: warning, provider: crm, scope: account=acme, limit: daily }
            exp_annotations:
              summary: crm account=acme will run out of daily before it resets
              action: Find the top spender with `outpace status`. Slow it down, or give others a `reserve`.
      - { eval_time: 20m, alertname: OutpaceQuotaSpent }

  - name: a quota with too little left for any call is spent
    interval: 1m
    input_series:
      - series: outpace_limit_info{provider="crm", limit="daily", kind="quota"}
        values: 1x60
      - series: outpace_limit_capacity{provider="crm", scope="account=acme", limit="daily"}
        values: 1000x60
      - series: outpace_limit_reset_seconds{provider="crm", scope="account=acme", limit="daily"}
        values: 72000-60x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="daily", source="estimated"}
        values: 1000 700 400 100x57
      - series: outpace_limit_runs_out_seconds{provider="crm", scope="account=acme", limit="daily"}
        values: _ _ _ 0x57
    alert_rule_test:
      - { eval_time: 10m, alertname: OutpaceBudgetRunningOut }
      - eval_time: 10m
        alertname: OutpaceQuotaSpent
        exp_alerts:
          - exp_labels: { severity: critical, provider: crm, scope: account=acme, limit: daily }
            exp_annotations:
              summary: crm account=acme has spent all of daily
              action: See whose limit it is with `outpace status`. Raise our own budget, or buy more from the provider.

  - name: 70% used, at the same pace, is fine late in the day
    interval: 1m
    input_series:
      - series: outpace_limit_info{provider="crm", limit="daily", kind="quota"}
        values: 1x60
      - series: outpace_limit_capacity{provider="crm", scope="account=acme", limit="daily"}
        values: 12000x60
      - series: outpace_limit_reset_seconds{provider="crm", scope="account=acme", limit="daily"}
        values: 4800-60x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="daily", source="estimated"}
        values: 4200-30x60
    alert_rule_test:
      - { eval_time: 20m, alertname: OutpaceBudgetRunningOut }

  - name: spend that only the provider sees is forecast too
    interval: 1m
    input_series:
      - series: outpace_limit_info{provider="crm", limit="daily", kind="quota"}
        values: 1x60
      - series: outpace_limit_capacity{provider="crm", scope="account=acme", limit="daily"}
        values: 12000x60
      - series: outpace_limit_reset_seconds{provider="crm", scope="account=acme", limit="daily"}
        values: 72000-60x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="daily", source="estimated"}
        values: 11000x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="daily", source="observed"}
        values: 9000-100x60
    alert_rule_test:
      - eval_time: 20m
        alertname: OutpaceBudgetRunningOut
        exp_alerts:
          - exp_labels: { severity: warning, provider: crm, scope: account=acme, limit: daily }
            exp_annotations:
              summary: crm account=acme will run out of daily before it resets
              action: Find the top spender with `outpace status`. Slow it down, or give others a `reserve`.
      - { eval_time: 10m, alertname: OutpaceUnseenSpend }
      - eval_time: 20m
        alertname: OutpaceUnseenSpend
        exp_alerts:
          - exp_labels: { severity: warning, provider: crm, scope: account=acme, limit: daily }
            exp_annotations:
              summary: crm account=acme has less of daily left than we count
              action: Find what uses this key without the gateway, or correct the limit's amount and costs.

  - name: counts that nearly agree are no gap
    interval: 1m
    input_series:
      - series: outpace_limit_info{provider="crm", limit="daily", kind="quota"}
        values: 1x60
      - series: outpace_limit_capacity{provider="crm", scope="account=acme", limit="daily"}
        values: 12000x60
      - series: outpace_limit_reset_seconds{provider="crm", scope="account=acme", limit="daily"}
        values: 72000-60x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="daily", source="estimated"}
        values: 11000x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="daily", source="observed"}
        values: 10500x60
    alert_rule_test:
      - { eval_time: 20m, alertname: OutpaceUnseenSpend }

  - name: an hourly window that fills to three quarters is fine
    interval: 1m
    input_series:
      - series: outpace_limit_info{provider="crm", limit="hourly", kind="rate"}
        values: 1x60
      - series: outpace_limit_capacity{provider="crm", scope="account=acme", limit="hourly"}
        values: 12000x60
      - series: outpace_limit_reset_seconds{provider="crm", scope="account=acme", limit="hourly"}
        values: 3600x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="hourly", source="estimated"}
        values: 12000-150x60
    alert_rule_test:
      - { eval_time: 30m, alertname: OutpaceBudgetRunningOut }
      - { eval_time: 60m, alertname: OutpaceBudgetRunningOut }

  - name: an hourly window spent at twice its pace runs out
    interval: 1m
    input_series:
      - series: outpace_limit_info{provider="crm", limit="hourly", kind="rate"}
        values: 1x60
      - series: outpace_limit_capacity{provider="crm", scope="account=acme", limit="hourly"}
        values: 12000x60
      - series: outpace_limit_reset_seconds{provider="crm", scope="account=acme", limit="hourly"}
        values: 3600x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="hourly", source="estimated"}
        values: 12000-400x30 0x30
    alert_rule_test:
      - eval_time: 25m
        alertname: OutpaceBudgetRunningOut
        exp_alerts:
          - exp_labels: { severity: warning, provider: crm, scope: account=acme, limit: hourly }
            exp_annotations:
              summary: crm account=acme will run out of hourly before it resets
              action: Find the top spender with `outpace status`. Slow it down, or give others a `reserve`.
      - { eval_time: 40m, alertname: OutpaceQuotaSpent }

  - name: a short window is meant to be run up to
    interval: 1m
    input_series:
      - series: outpace_limit_info{provider="crm", limit="minute", kind="quota"}
        values: 1x60
      - series: outpace_limit_capacity{provider="crm", scope="account=acme", limit="minute"}
        values: 12000x60
      - series: outpace_limit_reset_seconds{provider="crm", scope="account=acme", limit="minute"}
        values: 60x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="minute", source="estimated"}
        values: 1200-60x20 0x40
    alert_rule_test:
      - { eval_time: 19m, alertname: OutpaceBudgetRunningOut }
      - { eval_time: 30m, alertname: OutpaceQuotaSpent }

  - name: a spent quota is no longer a forecast
    interval: 1m
    input_series:
      - series: outpace_limit_info{provider="crm", limit="daily", kind="quota"}
        values: 1x60
      - series: outpace_limit_capacity{provider="crm", scope="account=acme", limit="daily"}
        values: 12000x60
      - series: outpace_limit_reset_seconds{provider="crm", scope="account=acme", limit="daily"}
        values: 72000-60x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="daily", source="estimated"}
        values: 1200-60x20 0x40
    alert_rule_test:
      - { eval_time: 25m, alertname: OutpaceBudgetRunningOut }
      - eval_time: 25m
        alertname: OutpaceQuotaSpent
        exp_alerts:
          - exp_labels: { severity: critical, provider: crm, scope: account=acme, limit: daily }
            exp_annotations:
              summary: crm account=acme has spent all of daily
              action: See whose limit it is with `outpace status`. Raise our own budget, or buy more from the provider.

  - name: a quota of 0 is a ban, not trouble
    interval: 1m
    input_series:
      - series: outpace_limit_info{provider="crm", limit="daily", kind="quota"}
        values: 1x60
      - series: outpace_limit_capacity{provider="crm", scope="account=acme", limit="daily"}
        values: 0x60
      - series: outpace_limit_reset_seconds{provider="crm", scope="account=acme", limit="daily"}
        values: 72000-60x60
      - series: outpace_limit_remaining{provider="crm", scope="account=acme", limit="daily", source="estimated"}
        values: 0x60
    alert_rule_test:
      - { eval_time: 25m, alertname: OutpaceQuotaSpent }

  - name: a queue that grows matters; one that is long but steady does not
    interval: 1m
    input_series:
      - series: outpace_queue_size{provider="crm"}
        values: 0+20x30
      - series: outpace_queue_size{provider="mail"}
        values: 5000x30
    alert_rule_test:
      - { eval_time: 5m, alertname: OutpaceQueueGrowing }
      - eval_time: 15m
        alertname: OutpaceQueueGrowing
        exp_alerts:
          - exp_labels: { severity: warning, provider: crm }
            exp_annotations:
              summary: Calls to crm come faster than they can go
              action: See who waits, and for what, with `outpace status`. Slow that caller or lower its priority.

  - name: a pause is long across its probes; a short one is not
    interval: 1m
    input_series:
      - series: outpace_paused_seconds{provider="crm", scope="account=acme"}
        values: 50x7 0 50x20
      - series: outpace_paused_seconds{provider="mail"}
        values: 0x10 60x3 0x20
    alert_rule_test:
      - { eval_time: 10m, alertname: OutpaceLongPause }
      - eval_time: 20m
        alertname: OutpaceLongPause
        exp_alerts:
          - exp_labels: { severity: critical, provider: crm, scope: account=acme }
            exp_annotations:
              summary: crm account=acme has been paused for 15 minutes
              action: Read the cause in `outpace status` and `outpace incidents`. Mend it, then `outpace resume`.

  - name: the first odd Retry-After is noticed, for an hour
    interval: 1m
    input_series:
      - series: outpace_throttles_total{provider="crm", hint="malformed"}
        values: _x5 1x100 2x20
      - series: outpace_throttles_total{provider="crm", hint="seconds"}
        values: 0+1x120
    alert_rule_test:
      - { eval_time: 4m, alertname: OutpaceIncidentNeedsReview }
      - eval_time: 6m
        alertname: OutpaceIncidentNeedsReview
        exp_alerts:
          - exp_labels: { severity: info, provider: crm, hint: malformed }
            exp_annotations:
              summary: crm sent a Retry-After that was read as malformed
              action: Read it with `outpace incidents --review`, and add a throttle rule that says where the wait is.
      - { eval_time: 90m, alertname: OutpaceIncidentNeedsReview }
      - eval_time: 110m
        alertname: OutpaceIncidentNeedsReview
        exp_alerts:
          - exp_labels: { severity: info, provider: crm, hint: malformed }
            exp_annotations:
              summary: crm sent a Retry-After that was read as malformed
              action: Read it with `outpace incidents --review`, and add a throttle rule that says where the wait is.

  - name: trouble with one node names that node
    interval: 1m
    input_series:
      - series: outpace_reload_failed{instance="a"}
        values: 0 1x10
      - series: outpace_reload_failed{instance="b"}
        values: 0x10
      - series: outpace_store_up{instance="a"}
        values: 1 0x10
      - series: outpace_store_up{instance="b"}
        values: 1x10
      - series: up{job="outpace", instance="c"}
        values: 1 0x10
      - series: up{job="node", instance="c"}
        values: 0x10
    alert_rule_test:
      - eval_time: 8m
        alertname: OutpaceReloadFailed
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: a runs an older policy than the one on disk
              action: Run `outpace check` on the file and mend it. The node would not survive a restart.
      - eval_time: 8m
        alertname: OutpaceStoreLost
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: a cannot use its store
              action: Read why in `outpace status`. Bring Redis back or free the disk; do not restart the nodes.
      - eval_time: 8m
        alertname: OutpaceDown
        exp_alerts:
          - exp_labels: { severity: critical, job: outpace, instance: c }
            exp_annotations:
              summary: c cannot be scraped
              action: Ask its `/healthz`. If that answers, check the token that Prometheus sends; if not, read its log.

  - name: deferred calls that need a person, wait long or fill their store
    interval: 1m
    input_series:
      - series: outpace_deferred_review{provider="crm", instance="a"}
        values: 0 2x20
      - series: outpace_deferred_review{provider="crm", instance="b"}
        values: 0 2x20
      - series: outpace_deferred_oldest_seconds{provider="crm"}
        values: 90000+60x20
      - series: outpace_deferred_drain_seconds{provider="erp"}
        values: 200000x20
      - series: outpace_deferred_oldest_seconds{provider="mail"}
        values: 600x20
      - series: outpace_deferred_drain_seconds{provider="mail"}
        values: 21600x20
      - series: outpace_deferred_full_ratio{provider="crm"}
        values: 0.9x20
      - series: outpace_deferred_full_ratio{provider="mail"}
        values: 0.5x20
    alert_rule_test:
      - { eval_time: 0m, alertname: OutpaceDeferredCallsNeedReview }
      - eval_time: 2m
        alertname: OutpaceDeferredCallsNeedReview
        exp_alerts:
          - exp_labels: { severity: warning, provider: crm }
            exp_annotations:
              summary: 2 deferred calls to crm have failed, are held or may not have arrived
              action: List them with `outpace calls`. Replace a rejected credential; check any other at the provider, then dismiss it.
      - eval_time: 18m
        alertname: OutpaceBacklogSlow
        exp_alerts:
          - exp_labels: { severity: warning, provider: crm }
            exp_annotations:
              summary: Deferred calls to crm wait for more than a day
              action: See what holds them with `outpace calls` and `outpace status`. Submit fewer, or raise the limit.
          - exp_labels: { severity: warning, provider: erp }
            exp_annotations:
              summary: Deferred calls to erp wait for more than a day
              action: See what holds them with `outpace calls` and `outpace status`. Submit fewer, or raise the limit.
      - eval_time: 8m
        alertname: OutpaceBacklogNearlyFull
        exp_alerts:
          - exp_labels: { severity: warning, provider: crm }
            exp_annotations:
              summary: Deferred calls to crm will soon be refused
              action: Raise `defer.max_calls` or `defer.max_size`, or submit fewer.

  - name: a host that stays down on any node is an outage, and a short one is not
    interval: 1m
    input_series:
      - series: outpace_provider_down{provider="crm", instance="a"}
        values: 0x10
      - series: outpace_provider_down{provider="crm", host="crm.example:443", instance="b"}
        values: 1x10
      - series: outpace_provider_down{provider="erp", host="erp.example:443", instance="a"}
        values: _ _ _ 1 stale
    alert_rule_test:
      - { eval_time: 2m, alertname: OutpaceProviderDown }
      - eval_time: 6m
        alertname: OutpaceProviderDown
        exp_alerts:
          - exp_labels: { severity: critical, provider: crm, host: "crm.example:443" }
            exp_annotations:
              summary: crm is down at crm.example:443
              action: Read the last failure in `outpace status`. Check the provider's status page, then our way to it.

  - name: a job that has vanished, and then every job
    interval: 1m
    input_series:
      - series: up{job="outpace-eu", instance="a"}
        values: 1x5 stale
      - series: up{job="outpace-us", instance="b"}
        values: 1x30 stale
    alert_rule_test:
      - { eval_time: 8m, alertname: OutpaceAbsent }
      - eval_time: 20m
        alertname: OutpaceAbsent
        exp_alerts:
          - exp_labels: { severity: critical, job: outpace-eu }
            exp_annotations:
              summary: Prometheus has no target for outpace-eu
              action: Check that the gateway is deployed, and that Prometheus still discovers it.
      - eval_time: 7h
        alertname: OutpaceAbsent
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Prometheus has no target for any gateway
              action: Check that the gateway is deployed, and that Prometheus still discovers it.
