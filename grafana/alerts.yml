groups:
  - name: nearside
    rules:
      - alert: NearsideDown
        # Any target that was a Nearside within the last day, whatever its job is called.
        expr: up == 0 and on (job, instance) max_over_time(nearside_build_info[1d])
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: NearsideFailingRequests
        # 501 is the answer to what is not S3.
        expr: |
          sum by (job, instance) (rate(nearside_requests_total{status=~"5..", status!="501"}[5m]))
            / sum by (job, instance) (rate(nearside_requests_total[5m])) > 0.01
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of requests."

      - alert: NearsideUpstreamFailing
        expr: |
          sum by (job, instance, upstream) (rate(nearside_upstream_requests_total{status=~"5..|error", status!="501"}[5m]))
            / sum by (job, instance, upstream) (rate(nearside_upstream_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Upstream {{ $labels.upstream }} fails {{ $value | humanizePercentage }} of the requests of {{ $labels.instance }}."

      - alert: NearsideSharedCacheFailing
        # Reads still succeed, from the store. A shared cache in front of another store differs every time.
        expr: |
          sum by (job, instance) (rate(nearside_shared_cache_requests_total{outcome=~"failed|slow|skipped|differs"}[5m]))
            / sum by (job, instance) (rate(nearside_shared_cache_requests_total[5m])) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The shared cache is of no use for {{ $value | humanizePercentage }} of the fetches of {{ $labels.instance }}."

      - alert: NearsideServingStale
        expr: sum by (job, instance) (rate(nearside_requests_total{cache="stale"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} serves objects that it cannot confirm."

      - alert: NearsideDiskFaults
        expr: sum by (job, instance, kind) (increase(nearside_disk_errors_total[30m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The disk tier of {{ $labels.instance }} had faults of kind {{ $labels.kind }}."

      - alert: NearsideOutOfDescriptors
        expr: process_open_fds / process_max_fds > 0.8 and on (job, instance) nearside_build_info
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its file descriptors."

      - alert: NearsideCacheTooSmall
        expr: |
          nearside_estimated_hit_ratio{size="2x"} - ignoring (size) nearside_estimated_hit_ratio{size="1x"} > 0.2
            and on (job, instance) rate(nearside_upstream_bytes_total[1h]) > 1e6
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "Twice the cache would turn another {{ $value | humanizePercentage }} of the bytes of {{ $labels.instance }} into hits."
