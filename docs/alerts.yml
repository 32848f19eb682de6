# Example Prometheus rules. Each holds whether you scrape Flower, the nodes or both.
# They assume one app. With several, add the label that tells them apart to each `by`.
groups:
  - name: celery_wheel
    rules:
      - alert: WheelNoScheduler
        expr: max(celery_wheel_nodes) == 0 or absent(celery_wheel_store_up)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No node is alive or can be scraped, so nothing may be firing."}
      - alert: WheelDatabaseDown
        expr: max(celery_wheel_store_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The scheduler's database does not answer."}
      - alert: WheelPartitionsUnowned
        expr: max(celery_wheel_unowned_partitions) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} partitions have no live owner."}
      - alert: WheelBacklog
        expr: max(celery_wheel_backlog_age_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Something has been due and unsent for {{ $value | humanizeDuration }}."}
      - alert: WheelNodeNotReady
        expr: min by (node) (celery_wheel_node_ready) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Node {{ $labels.node }} cannot take its share."}
      - alert: WheelLate
        expr: histogram_quantile(0.99, sum by (le) (rate(celery_wheel_lateness_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One firing in a hundred is {{ $value | humanizeDuration }} late."}
      - alert: WheelMissed
        expr: sum(increase(celery_wheel_missed_total[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Occurrences were missed."}
      - alert: WheelSchedulesFlagged
        expr: max(celery_wheel_schedules{state="flagged"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} schedules are flagged with an error."}
      - alert: WheelRunsFailing
        expr: max by (state) (delta(celery_wheel_runs{state=~"failed|lost"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "More runs are {{ $labels.state }} than 15 minutes ago."}
      - alert: WheelRunsPiledUp
        # Counting stops there, so the rule above falls silent.
        expr: max by (state) (celery_wheel_runs{state=~"failed|lost"}) >= 10000
        labels: {severity: warning}
        annotations: {summary: "At least 10,000 runs are {{ $labels.state }}."}
      - alert: WheelPoolWithoutWorker
        expr: max by (pool) (celery_wheel_pool_workers) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Pool {{ $labels.pool }} has no worker."}
