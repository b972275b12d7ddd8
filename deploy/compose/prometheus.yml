global:
  scrape_interval: 5s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: nearside
    static_configs:
      - targets: ["nearside:9801"]
