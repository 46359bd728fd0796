# Prometheus with the alert rules, and Grafana with the dashboard, both on loopback. See docs/monitoring.md.
#   docker compose -f compose.yaml -f deploy/compose.monitoring.yaml up
x-monitor: &monitor
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  target:
    environment:
      DRAFTWIRE_METRICS_LISTEN: 0.0.0.0:9100

  draft:
    environment:
      DRAFTWIRE_METRICS_LISTEN: 0.0.0.0:9100

  prometheus:
    <<: *monitor
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./deploy/monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    secrets:
      # Prometheus presents one key. Where DRAFTWIRE_API_KEY holds several, PROMETHEUS_API_KEY says which.
      - source: api_key${DRAFTWIRE_API_KEY:+_from_environment${PROMETHEUS_API_KEY:+_own}}
        target: api_key

  grafana:
    <<: *monitor
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/draftwire.json
    volumes:
      - ./deploy/monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/draftwire.yaml:ro
      - ./deploy/monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/draftwire.yaml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboards/draftwire.json:ro

volumes:
  prometheus:

secrets:
  api_key:
    file: ./deploy/no-token
  api_key_from_environment:
    environment: DRAFTWIRE_API_KEY
  api_key_from_environment_own:
    environment: PROMETHEUS_API_KEY
