# Prometheus alert rules for Bulkhead. The thresholds are a starting point.
groups:
  - name: bulkhead
    rules:
      - alert: BulkheadDown
        expr: up{job="bulkhead"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: BulkheadInstanceFailed
        expr: bulkhead_instances{state="failed"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A server in {{ $labels.workspace }} cannot start; see `bulkhead ps`"
      - alert: BulkheadRestarts
        expr: increase(bulkhead_restarts_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "Servers in {{ $labels.workspace }} keep restarting"
      - alert: BulkheadOutOfMemory
        expr: increase(bulkhead_oom_kills_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A server in {{ $labels.workspace }} was killed at a memory limit"
      - alert: BulkheadWorkspaceNearMemoryLimit
        expr: bulkhead_workspace_memory_bytes / bulkhead_workspace_memory_limit_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.workspace }} uses over 90% of its memory"
      - alert: BulkheadNearlyFull
        expr: bulkhead_slots_used / bulkhead_slots > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 90% of MAX_CONTAINERS is in use"
      - alert: BulkheadCallErrors
        expr: rate(bulkhead_call_errors_total[10m]) / rate(bulkhead_calls_total[10m]) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the calls in {{ $labels.workspace }} fail"
      - alert: BulkheadSlowLaunches
        expr: histogram_quantile(0.9, rate(bulkhead_launch_duration_seconds_bucket[30m])) > 30
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "One launch in ten takes over 30 s"
      - alert: BulkheadPullsFail
        expr: increase(bulkhead_pull_failures_total[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Image pulls are failing"
      - alert: BulkheadEgressDenied
        expr: increase(bulkhead_egress_denials_total[10m]) > 50
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.workspace }} keeps dialling what it may not; see `bulkhead audit`"
      - alert: BulkheadRedisAway
        expr: bulkhead_redis_up == 0 or bulkhead_events_queued > 1000
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Events are not passing between Bulkhead and AgentArea"
      - alert: BulkheadFleetDatabaseAway
        expr: bulkhead_fleet_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} takes no change, and stops serving after BULKHEAD_FLEET_GRACE"
      - alert: BulkheadVolumesAway
        expr: bulkhead_fleet_workspaces_waiting > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Servers wait for a lost host's volumes; see `bulkhead fleet ls`"
      - alert: BulkheadDatabaseAway
        expr: increase(bulkhead_reconciliation_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "AgentArea's table of instances cannot be read"
