# promtool test rules grafana/alerts.test.yml
# In each test, the instance `bad` must fire and the others must not.
rule_files: [alerts.yml]
tests:
  - name: down
    interval: 1m
    input_series:
      - { series: 'up{job="j", instance="bad"}', values: 1x5 0x30 }
      - { series: 'nearside_build_info{job="j", instance="bad"}', values: 1x5 stale }
      - { series: 'up{job="j", instance="good"}', values: 1x36 }
      - { series: 'nearside_build_info{job="j", instance="good"}', values: 1x36 }
      - { series: 'up{job="j", instance="another-program"}', values: 0x36 }
    alert_rule_test:
      - { alertname: NearsideDown, eval_time: 7m }
      - alertname: NearsideDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, job: j, instance: bad }
            exp_annotations: { summary: bad does not answer. }

  - name: failing and stale answers
    interval: 1m
    input_series:
      - { series: 'nearside_requests_total{job="j", instance="bad", status="200", cache="stale"}', values: 0+90x20 }
      - { series: 'nearside_requests_total{job="j", instance="bad", status="503"}', values: 0+10x20 }
      - { series: 'nearside_requests_total{job="j", instance="good", status="404"}', values: 0+900x20 }
      - { series: 'nearside_requests_total{job="j", instance="good", status="501"}', values: 0+100x20 }
      - { series: 'nearside_requests_total{job="j", instance="good", status="503"}', values: 0+1x20 }
      - { series: 'nearside_requests_total{job="j", instance="good", status="200", cache="stale"}', values: 7x20 }
    alert_rule_test:
      - alertname: NearsideFailingRequests
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: critical, job: j, instance: bad }
            exp_annotations: { summary: bad fails 10% of requests. }
      - alertname: NearsideServingStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: bad }
            exp_annotations: { summary: bad serves objects that it cannot confirm. }

  - name: upstream
    interval: 1m
    input_series:
      - { series: 'nearside_upstream_requests_total{job="j", instance="bad", upstream="eu", status="error"}', values: 0+10x20 }
      - { series: 'nearside_upstream_requests_total{job="j", instance="bad", upstream="eu", status="206"}', values: 0+10x20 }
      - { series: 'nearside_upstream_requests_total{job="j", instance="bad", upstream="us", status="304"}', values: 0+999x20 }
      - { series: 'nearside_upstream_requests_total{job="j", instance="bad", upstream="us", status="500"}', values: 0+1x20 }
    alert_rule_test:
      - alertname: NearsideUpstreamFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: bad, upstream: eu }
            exp_annotations: { summary: Upstream eu fails 50% of the requests of bad. }

  - name: shared cache
    interval: 1m
    input_series:
      - { series: 'nearside_shared_cache_requests_total{job="j", instance="bad", outcome="used"}', values: 0+60x20 }
      - { series: 'nearside_shared_cache_requests_total{job="j", instance="bad", outcome="failed"}', values: 0+10x20 }
      - { series: 'nearside_shared_cache_requests_total{job="j", instance="bad", outcome="skipped"}', values: 0+30x20 }
      - { series: 'nearside_shared_cache_requests_total{job="j", instance="good", outcome="used"}', values: 0+10x20 }
      - { series: 'nearside_shared_cache_requests_total{job="j", instance="good", outcome="own"}', values: 0+50x20 }
      - { series: 'nearside_shared_cache_requests_total{job="j", instance="good", outcome="declined"}', values: 0+50x20 }
      - { series: 'nearside_shared_cache_requests_total{job="j", instance="good", outcome="failed"}', values: 0+1x20 }
    alert_rule_test:
      - alertname: NearsideSharedCacheFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: bad }
            exp_annotations: { summary: The shared cache is of no use for 40% of the fetches of bad. }

  - name: disk
    interval: 1m
    input_series:
      - { series: 'nearside_disk_errors_total{job="j", instance="bad", kind="write"}', values: 0x5 3x60 }
      - { series: 'nearside_disk_errors_total{job="j", instance="good", kind="write"}', values: 0x66 }
    alert_rule_test:
      - alertname: NearsideDiskFaults
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: bad, kind: write }
            exp_annotations: { summary: The disk tier of bad had faults of kind write. }
      - { alertname: NearsideDiskFaults, eval_time: 60m }

  - name: descriptors
    interval: 1m
    input_series:
      - { series: 'nearside_build_info{job="j", instance="bad"}', values: 1x10 }
      - { series: 'process_open_fds{job="j", instance="bad"}', values: 900x10 }
      - { series: 'process_max_fds{job="j", instance="bad"}', values: 1000x10 }
      - { series: 'process_open_fds{job="j", instance="another-program"}', values: 900x10 }
      - { series: 'process_max_fds{job="j", instance="another-program"}', values: 1000x10 }
    alert_rule_test:
      - alertname: NearsideOutOfDescriptors
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, job: j, instance: bad }
            exp_annotations: { summary: bad uses 90% of its file descriptors. }

  - name: size
    interval: 1m
    input_series:
      - { series: 'nearside_estimated_hit_ratio{job="j", instance="bad", size="1x"}', values: 0.25x90 }
      - { series: 'nearside_estimated_hit_ratio{job="j", instance="bad", size="2x"}', values: 0.75x90 }
      - { series: 'nearside_upstream_bytes_total{job="j", instance="bad", upstream="u"}', values: 0+1000000000x90 }
      - { series: 'nearside_estimated_hit_ratio{job="j", instance="idle", size="1x"}', values: 0.25x90 }
      - { series: 'nearside_estimated_hit_ratio{job="j", instance="idle", size="2x"}', values: 0.75x90 }
      - { series: 'nearside_upstream_bytes_total{job="j", instance="idle", upstream="u"}', values: 5x90 }
    alert_rule_test:
      - alertname: NearsideCacheTooSmall
        eval_time: 90m
        exp_alerts:
          - exp_labels: { severity: info, job: j, instance: bad }
            exp_annotations: { summary: Twice the cache would turn another 50% of the bytes of bad into hits. }
