# Prometheus alert rules for a scrape job called `inkmill`. docs/operations.md says what to do about each.
# That job needs an operator's key, as `authorization: {credentials_file: FILE}`.
# Every API reports the same figures from Redis, so the rules take their `max`.
groups:
  - name: inkmill
    rules:
      - alert: InkmillDown
        expr: max(up{job="inkmill"}) == 0 or absent(up{job="inkmill"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No API answers /metrics, so all are down, Redis is, or the scraper's key is not an operator's.

      - alert: InkmillNotReady
        expr: inkmill_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to Redis or the store, or the two do not match."

      - alert: InkmillNoWorkers
        expr: >
          max by (model) (inkmill_jobs_queued) > 0
          unless on (model) max by (model) (inkmill_workers{state=~"idle|busy"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Jobs wait for {{ $labels.model }}, and it has no worker that is ready."

      - alert: InkmillJobsNotStarting
        expr: >
          max by (model) (inkmill_jobs_queued) > 0
          and on (model) max by (model) (inkmill_jobs_running) == 0
          and on (model) max by (model) (inkmill_workers{state="idle"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs wait for {{ $labels.model }} while its workers are idle. They may need a native worker."

      - alert: InkmillFallingBehind
        expr: >
          max by (model) (inkmill_desired_workers)
          > 2 * sum by (model) (max by (model, state) (inkmill_workers{state=~"loading|idle|busy"}))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has under half of the workers that it needs."

      - alert: InkmillWorkersCrashing
        expr: max by (model) (increase(inkmill_job_crashes_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.model }} keep dying or hanging with jobs in hand."

      - alert: InkmillJobsFailing
        expr: >
          max by (model) (rate(inkmill_jobs_ended_total{status="failed"}[15m]))
          / sum by (model) (max by (model, status) (rate(inkmill_jobs_ended_total[15m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than a tenth of the jobs of {{ $labels.model }} fail."

      - alert: InkmillServerErrors
        expr: >
          sum(rate(inkmill_http_requests_total{status=~"5.."}[5m]))
          / sum(rate(inkmill_http_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than one request in twenty gets a server error.

      - alert: InkmillRedisNearlyFull
        expr: max(inkmill_redis_memory_bytes) / max(inkmill_redis_max_memory_bytes > 0) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Redis has used four fifths of its maxmemory. When it is full, new jobs are refused.

      - alert: InkmillRedisReplicaMissing
        expr: max(inkmill_redis_replica_missing) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis has no replica left, so accepted jobs would be lost with it.

      - alert: InkmillWebhooksLost
        expr: max by (model) (increase(inkmill_webhook_attempts_total{result="gave_up"}[1h])) > 10
        labels: {severity: info}
        annotations:
          summary: "Webhooks of {{ $labels.model }} were given up on."
