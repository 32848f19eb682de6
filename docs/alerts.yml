# Example Prometheus rules. Each holds whether you scrape Flower, the nodes or both.
# They assume one app. With several, add the label that tells them apart to each `by`.
# alerts.md lists the kinds of concern, and `celery wheel status` names the queue, pool or schedule.
groups:
  - name: celery_wheel
    rules:
      - alert: WheelNotScraped
        expr: absent(celery_wheel_store_up)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No node can be scraped, so nothing may be firing."}
      - alert: WheelDatabaseDown
        expr: max(celery_wheel_store_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The scheduler's database does not answer."}
      - alert: WheelWorkHeldUp
        # No node or worker, a queue that nobody consumes, a jammed pool, runs that do not start or are overdue.
        expr: max by (kind) (celery_wheel_concerns{severity="critical"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Work is held up: {{ $labels.kind }}. Run `celery wheel status`."}
      - alert: WheelNeedsAttention
        # Failed, lost or missed runs in the last day, flagged schedules, and alerts that cannot be posted.
        expr: max by (kind) (celery_wheel_concerns{severity="warning"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Needs attention: {{ $labels.kind }}. Run `celery wheel status`."}
      - alert: WheelLate
        expr: histogram_quantile(0.99, sum by (le) (rate(celery_wheel_lateness_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One firing in a hundred is {{ $value | humanizeDuration }} late."}
