# A playground on one machine. The keys are no secret, so every port is published on loopback only.
name: nearside

x-nearside: &nearside
  build: { context: ../.., dockerfile: deploy/Containerfile }
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 40s

services:
  # Stands in for S3: a second Nearside, which serves a directory.
  store:
    <<: *nearside
    environment:
      NEARSIDE_SERVER__LISTEN: 0.0.0.0:9800
      NEARSIDE_CACHE__MEMORY: 64MiB
      # The image's only writable directory: a volume mounted there takes over its owner.
      NEARSIDE_UPSTREAMS__DEFAULT__URL: file:///var/cache/nearside
      NEARSIDE_AUTH__KEYS__PROXY__ACCESS_KEY_ID: store-key
      NEARSIDE_AUTH__KEYS__PROXY__SECRET_ACCESS_KEY: store-secret
      NEARSIDE_AUTH__KEYS__PROXY__ACCESS: admin
    volumes: ["store:/var/cache/nearside"]

  nearside:
    <<: *nearside
    depends_on: [store]
    environment:
      NEARSIDE_SERVER__LISTEN: 0.0.0.0:9800
      NEARSIDE_SERVER__ADMIN_LISTEN: 0.0.0.0:9801
      NEARSIDE_CACHE__MEMORY: 512MiB
      NEARSIDE_CACHE__DISK: 5GiB
      NEARSIDE_CACHE__DISK_PATH: /var/cache/nearside/blocks
      NEARSIDE_UPSTREAMS__DEFAULT__URL: s3://
      NEARSIDE_UPSTREAMS__DEFAULT__ENDPOINT: http://store:9800
      NEARSIDE_UPSTREAMS__DEFAULT__REGION: us-east-1
      NEARSIDE_UPSTREAMS__DEFAULT__ACCESS_KEY_ID: store-key
      NEARSIDE_UPSTREAMS__DEFAULT__SECRET_ACCESS_KEY: store-secret
      NEARSIDE_AUTH__KEYS__PLAY__ACCESS_KEY_ID: play-key
      NEARSIDE_AUTH__KEYS__PLAY__SECRET_ACCESS_KEY: play-secret
      NEARSIDE_AUTH__KEYS__PLAY__ACCESS: admin
      NEARSIDE_AUTH__ADMIN_TOKEN: play-token
    ports: ["127.0.0.1:9800:9800", "127.0.0.1:9801:9801"]
    volumes: ["cache:/var/cache/nearside"]

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../grafana/alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    image: docker.io/grafana/grafana:11.6.0
    depends_on: [prometheus]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/nearside.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/nearside.yml:ro
      - ../../grafana/dashboard.json:/etc/grafana/dashboards/nearside.json:ro

volumes:
  store:
  cache:
