# Outpace with Redis, Prometheus and Grafana. Run ./make-secrets first.
name: outpace

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-image: &image
  image: outpace
  pull_policy: never
  read_only: true

services:
  outpace:
    <<: [*confined, *image]
    depends_on:
      ca: { condition: service_completed_successfully }
      redis: { condition: service_healthy }
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    # The folder, not the file, so that a policy saved by renaming is seen.
    volumes: ["./policy:/etc/outpace:ro", "ca:/var/lib/outpace:ro"]
    secrets: [admin-token, read-token, secret, redis-password, app-password]
    # Longer than server.drain.
    stop_grace_period: 40s

  # A gateway with a store makes no CA of its own.
  ca:
    <<: [*confined, *image]
    build: { context: ../.., dockerfile: deploy/docker/Dockerfile }
    restart: "no"
    entrypoint: [sh, -c, "test -e ca.pem || outpace ca ."]
    working_dir: /var/lib/outpace
    volumes: ["ca:/var/lib/outpace"]
    healthcheck: { disable: true }
    network_mode: none

  redis:
    <<: *confined
    image: redis:7.4-alpine
    user: redis
    command: [redis-server, /run/secrets/redis.conf, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]
    secrets: [redis.conf, redis-password]
    healthcheck:
      test: REDISCLI_AUTH=$$(cat /run/secrets/redis-password) redis-cli ping | grep -q PONG
      interval: 2s
      retries: 15

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    secrets: [read-token]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/dashboard.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/outpace.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/outpace.yaml:ro
      - ../grafana:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    secrets: [grafana-password]

volumes:
  ca:
  grafana:
  prometheus:
  redis:

secrets:
  admin-token: { file: secrets/admin-token }
  app-password: { file: secrets/app-password }
  grafana-password: { file: secrets/grafana-password }
  read-token: { file: secrets/read-token }
  redis-password: { file: secrets/redis-password }
  redis.conf: { file: secrets/redis.conf }
  secret: { file: secrets/secret }
