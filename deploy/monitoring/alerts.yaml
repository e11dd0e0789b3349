# Prometheus rules. They expect the job name and labels that scrape.yaml gives.
groups:
  - name: ebb
    rules:
      - alert: EbbMemberDown
        expr: max by (namespace) (ebb_members_down) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} member(s) in {{ $labels.namespace }} do not answer"
          runbook: docs/alerts.md#ebbmemberdown

      - alert: EbbScrapeFailing
        expr: up{job="ebb"} == 0 or absent(up{job="ebb"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus cannot read the metrics of Ebb {{ $labels.pod }}"
          runbook: docs/alerts.md#ebbscrapefailing

      - alert: EbbNoControlQuorum
        expr: min by (namespace) (ebb_agreed_lag_seconds) > 30
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The control plane in {{ $labels.namespace }} has no quorum"
          runbook: docs/alerts.md#ebbnocontrolquorum

      - alert: EbbSettledTimeLagging
        expr: max by (namespace) (ebb_settled_lag_seconds) > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Reaping in {{ $labels.namespace }} has stalled for {{ $value | humanizeDuration }}"
          runbook: docs/alerts.md#ebbsettledtimelagging

      - alert: EbbExpiryOverdue
        expr: max by (namespace) (ebb_expiry_overdue_seconds) > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Erasing expired data in {{ $labels.namespace }} is {{ $value | humanizeDuration }} late"
          runbook: docs/alerts.md#ebbexpiryoverdue

      - alert: EbbErasureOverdue
        expr: ebb_oldest_garbage_seconds > ebb_erase_within_seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The files of {{ $labels.pod }} hold data that has been dead for {{ $value | humanizeDuration }}"
          runbook: docs/alerts.md#ebberasureoverdue

      - alert: EbbJobsBlocked
        expr: max by (namespace) (ebb_jobs_blocked) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} job(s) in {{ $labels.namespace }} are blocked"
          runbook: docs/alerts.md#ebbjobsblocked

      - alert: EbbBackupOverdue
        expr: max by (namespace) (ebb_backup_age_seconds > 2 * (ebb_backup_every_seconds > 0))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The latest whole backup is {{ $value | humanizeDuration }} old"
          runbook: docs/alerts.md#ebbbackupoverdue

      - alert: EbbPeerLagging
        expr: max by (namespace) (ebb_peer_lag_seconds) > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A peer of {{ $labels.namespace }} is {{ $value | humanizeDuration }} behind"
          runbook: docs/alerts.md#ebbpeerlagging

      - alert: EbbFeedLagging
        expr: max by (namespace) (ebb_feed_lag_seconds) > 900
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The reader of a feed of {{ $labels.namespace }} is {{ $value | humanizeDuration }} behind"
          runbook: docs/alerts.md#ebbfeedlagging

      - alert: EbbDiskFilling
        expr: >-
          ebb_disk_free_bytes < 2 * ebb_disk_reserve_bytes
          or predict_linear(ebb_disk_free_bytes[6h], 86400) < ebb_disk_reserve_bytes
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.pod }} is near its reserve, or will reach it within a day"
          runbook: docs/alerts.md#ebbdiskfilling

      - alert: EbbDiskFull
        expr: ebb_disk_free_bytes < ebb_disk_reserve_bytes
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} refuses new values for lack of disk space"
          runbook: docs/alerts.md#ebbdiskfull

      - alert: EbbClockOffset
        expr: abs(ebb_clock_offset_seconds) > 0.25
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The clock of {{ $labels.pod }} is {{ $value | humanizeDuration }} from the other members'"
          runbook: docs/alerts.md#ebbclockoffset
