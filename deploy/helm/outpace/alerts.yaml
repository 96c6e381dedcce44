# Alerts for Outpace. They take one Prometheus job to be one gateway, with all its nodes.
# Test them with `promtool test rules alerts.test.yaml`.
groups:
  - name: outpace
    rules:
      # A quota must last until its reset. A sliding window or a bucket gives back as it goes, so it
      # is judged a quarter as far ahead. What is back within five minutes is meant to be run up to.
      - record: outpace:limit_horizon:seconds
        expr: |
          (outpace_limit_reset_seconds > 300)
          * on (job, instance, provider, limit) group_left (kind)
          (outpace_limit_info{kind="quota"} or outpace_limit_info{kind=~"rate|bucket"} / 4)

      # What will be left then, at the pace of the last 15 minutes, by the count that leaves less.
      - record: outpace:limit_remaining:forecast
        expr: |
          min by (job, provider, account, scope, limit) (
            outpace_limit_remaining
            + deriv(outpace_limit_remaining[15m])
            * ignoring (source, kind) group_left () outpace:limit_horizon:seconds
          )

      # The gateway's own forecast. It follows a change sooner, and knows what a call costs.
      - record: outpace:quota_runs_out:seconds
        expr: |
          min by (job, provider, account, scope, limit) (
            outpace_limit_runs_out_seconds
            and ignoring (kind) outpace:limit_horizon:seconds{kind="quota"}
            and outpace_limit_capacity > 0
          )

      - alert: OutpaceBudgetRunningOut
        expr: |
          (outpace:limit_remaining:forecast < 0 or outpace:quota_runs_out:seconds > 0)
          and min by (job, provider, account, scope, limit) (outpace_limit_remaining) > 0
          unless outpace:quota_runs_out:seconds == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.provider }} {{ $labels.scope }} will run out of {{ $labels.limit }} before it resets"
          action: Find the top spender with `outpace status`. Slow it down, or give others a `reserve`.

      - alert: OutpaceQuotaSpent
        expr: |
          min by (job, provider, account, scope, limit) (
            outpace_limit_remaining < 1
            and ignoring (source) outpace_limit_capacity >= 1
            and ignoring (source, kind) outpace:limit_horizon:seconds{kind="quota"}
          )
          or outpace:quota_runs_out:seconds == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.provider }} {{ $labels.scope }} has spent all of {{ $labels.limit }}"
          action: See whose limit it is with `outpace status`. Raise our own budget, or buy more from the provider.

      - alert: OutpaceQueueGrowing
        expr: sum by (job, provider) (deriv(outpace_queue_size[5m])) * 60 > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Calls to {{ $labels.provider }} come faster than they can go"
          action: See who waits, and for what, with `outpace status`. Slow that caller or lower its priority.

      # The range bridges the moments in which a probe is out.
      - alert: OutpaceLongPause
        expr: max by (job, provider, account, scope) (max_over_time(outpace_paused_seconds[2m])) > 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.provider }} {{ $labels.scope }} has been paused for 15 minutes"
          action: Read the cause in `outpace status` and `outpace incidents`. Mend it, then `outpace resume`.

      # Each node has its own breakers. The range bridges a host that comes and goes.
      - alert: OutpaceProviderDown
        expr: max by (job, provider, host) (max_over_time(outpace_provider_down[1m])) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.provider }} is down at {{ $labels.host }}"
          action: Read the last failure in `outpace status`. Check the provider's status page, then our way to it.

      - alert: OutpaceUnseenSpend
        expr: |
          max by (job, provider, account, scope, limit) (
            (
              outpace_limit_remaining{source="estimated"}
              - ignoring (source) outpace_limit_remaining{source="observed"}
            ) / (outpace_limit_capacity > 0)
          ) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.provider }} {{ $labels.scope }} has less of {{ $labels.limit }} left than we count"
          action: Find what uses this key without the gateway, or correct the limit's amount and costs.

      # A counter is born at 1, which `increase` alone would miss.
      - alert: OutpaceIncidentNeedsReview
        expr: |
          count by (job, provider, hint) (
            increase(outpace_throttles_total{hint=~"nonstandard|malformed|out_of_range"}[1h]) > 0
            or outpace_throttles_total{hint=~"nonstandard|malformed|out_of_range"}
            unless last_over_time(outpace_throttles_total[1h] offset 1h)
          )
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.provider }} sent a Retry-After that was read as {{ $labels.hint }}"
          action: Read it with `outpace incidents --review`, and add a throttle rule that says where the wait is.

      # Nodes that share a store each report all of its deferred calls.
      - alert: OutpaceDeferredCallsNeedReview
        expr: max by (job, provider) (outpace_deferred_review) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} deferred calls to {{ $labels.provider }} have failed, are held or may not have arrived"
          action: List them with `outpace calls`. Replace a rejected credential; check any other at the provider, then dismiss it.

      - alert: OutpaceBacklogSlow
        expr: |
          max by (job, provider) (outpace_deferred_oldest_seconds) > 86400
          or max by (job, provider) (outpace_deferred_drain_seconds) > 86400
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Deferred calls to {{ $labels.provider }} wait for more than a day"
          action: See what holds them with `outpace calls` and `outpace status`. Submit fewer, or raise the limit.

      - alert: OutpaceBacklogNearlyFull
        expr: max by (job, provider) (outpace_deferred_full_ratio) > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Deferred calls to {{ $labels.provider }} will soon be refused"
          action: Raise `defer.max_calls` or `defer.max_size`, or submit fewer.

      - alert: OutpaceReloadFailed
        expr: outpace_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} runs an older policy than the one on disk"
          action: Run `outpace check` on the file and mend it. The node would not survive a restart.

      - alert: OutpaceStoreLost
        expr: outpace_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use its store"
          action: Read why in `outpace status`. Bring Redis back or free the disk; do not restart the nodes.

      - alert: OutpaceDown
        expr: up{job=~".*outpace.*"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          action: Ask its `/healthz`. If that answers, check the token that Prometheus sends; if not, read its log.

      # A job whose targets are all gone has no `up`, so the alert above cannot fire for it.
      - alert: OutpaceAbsent
        expr: |
          (
            count by (job) (last_over_time(up{job=~".*outpace.*"}[6h]))
            unless count by (job) (up{job=~".*outpace.*"})
          )
          or absent(last_over_time(up{job=~".*outpace.*"}[6h]))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: 'Prometheus has no target for {{ or $labels.job "any gateway" }}'
          action: Check that the gateway is deployed, and that Prometheus still discovers it.
