# Example Prometheus rules, for workers scraped as the job `settleq`. Every worker reports the same
# queue and ledger, so those gauges are taken with `max`, and not summed.
groups:
  - name: settleq
    rules:
      - alert: SettleqNoWorkerReady
        expr: absent(settleq_ready == 1)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No worker is running that can reach both Redis and the database.
          description: Run `settleq doctor`, and read the workers' logs.

      - alert: SettleqWorkerDown
        expr: up{job="settleq"} == 0 or settleq_ready == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The worker {{ $labels.instance }} is down or not ready.

      - alert: SettleqQueueBehind
        # The age is missing when a producer does not date its jobs, so the depth stands in.
        expr: max(settleq_queue_age_seconds) > 30 or max(settleq_queue_depth) > 10000
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Commands are waiting for a worker.
          description: Run `settleq status`. Add workers if the database is keeping up.

      - alert: SettleqReservationHeld
        expr: max(settleq_oldest_reservation_seconds) > 300
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A workspace has been held for over five minutes, and no timeout will free it.
          description: Run `settleq status`, and see "A parked reservation" in docs/operations.md.

      - alert: SettleqCorruptOrPoison
        expr: max by (code) (settleq_dead_letters{code=~"corrupt|poison"}) > 0
        labels: {severity: page}
        annotations:
          summary: Commands were rejected as {{ $labels.code }}.
          description: Run `settleq verify` and `settleq dlq list --code {{ $labels.code }}`.

      - alert: SettleqDeadLetters
        expr: max by (code) (settleq_dead_letters{code!~"corrupt|poison"}) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value }} dead letters with the code {{ $labels.code }} are unresolved."
          description: Run `settleq dlq list --code {{ $labels.code }}`.

      - alert: SettleqManyRejections
        expr: >-
          sum(rate(settleq_commands_total{status="rejected"}[5m]))
          / sum(rate(settleq_commands_total[5m])) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Over 5% of commands are being rejected.

      - alert: SettleqSlowBatches
        expr: histogram_quantile(0.99, sum by (le) (rate(settleq_batch_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Over 1% of transactions take more than a second. Look at the database.
