# Every orchestrator reports the whole installation. So take `max` over instances before any `sum`.
groups:
  - name: skillyard.rates
    rules:
      - record: skill_outcome:skillyard_calls:rate5m
        expr: max by (job, skill, outcome) (rate(skillyard_calls_total[5m]))
      - record: skill:skillyard_faults:rate5m
        expr: >-
          sum by (job, skill) (max by (job, skill, class) (
            rate(skillyard_failures_total{class=~"timeout|skill_fault|platform"}[5m])))
      - record: skill:skillyard_call_duration_seconds:p95_5m
        expr: histogram_quantile(0.95, max by (job, skill, le) (rate(skillyard_call_duration_seconds_bucket[5m])))

  - name: skillyard.alerts
    rules:
      - alert: SkillyardDown
        expr: max by (job) (up{job="skillyard"}) == 0 or absent(up{job="skillyard"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No orchestrator answers, or none can reach Postgres. Skillyard's own alerts are silent too.
      - alert: SkillyardQueueWithoutWorker
        expr: max by (job, queue) (skillyard_queue_workers) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker serves the queue {{ $labels.queue }}.
      - alert: SkillyardWorkerPaused
        expr: max by (job, worker) (skillyard_worker_paused) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.worker }} takes no calls. `skillyard doctor` says why.
      - alert: SkillyardQueueSlow
        expr: max by (job, queue) (skillyard_queue_oldest_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Calls wait over a minute in the queue {{ $labels.queue }}. Add workers, or check Redis.
      - alert: SkillyardSlaMissed
        expr: max by (job, skill, owner) (skillyard_sla_alerting) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.skill }} misses its SLA. See `skillyard stats {{ $labels.skill }}`."
      - alert: SkillyardSkillFailing
        expr: >-
          skill:skillyard_faults:rate5m * 300 >= 10 and
          skill:skillyard_faults:rate5m > 0.25 * sum by (job, skill) (skill_outcome:skillyard_calls:rate5m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the calls of {{ $labels.skill }} fail through no fault of their callers.
      - alert: SkillyardBreakerOpen
        expr: max by (job, skill) (skillyard_open_breakers) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The circuit breaker of {{ $labels.skill }} has not closed again.
      - alert: SkillyardOutcomeUnknown
        expr: max by (job, skill) (skillyard_unresolved_outcomes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A call of {{ $labels.skill }} may or may not have taken effect. Check it, and resolve it.
      - alert: SkillyardApprovalsWaiting
        expr: max by (job, skill) (skillyard_pending_approvals) > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: Calls of {{ $labels.skill }} have been awaiting approval for four hours.
      - alert: SkillyardWebhookFailing
        expr: max by (job) (skillyard_undelivered_alerts) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Skillyard's alerts are not reaching its webhook. See `skillyard doctor`.
