# A Collector in front of Tempo, Jaeger and Prometheus, with Grafana on top. See docs/send-to-a-backend.md.
# Nothing here asks for a password, so every port stays on loopback.
name: turnspan

services:
  # Docker gives a new volume to root, and the Collector runs as user 10001.
  queue-owner:
    image: busybox:1.37.0
    command: [chown, "-R", "10001:10001", /queues]
    volumes:
      - collector-queue:/queues/collector

  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/otelcol/collector.yaml]
    restart: unless-stopped
    mem_limit: 1g
    volumes:
      - ./collector.yaml:/etc/otelcol/collector.yaml:ro
      - collector-queue:/var/lib/otelcol
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    depends_on:
      queue-owner:
        condition: service_completed_successfully

  tempo:
    image: grafana/tempo:3.0.3
    command: [-target=all, -config.file=/etc/tempo.yaml]
    restart: unless-stopped
    volumes:
      - ./tempo.yaml:/etc/tempo.yaml:ro
      - tempo-data:/var/tempo
    ports:
      - 127.0.0.1:3200:3200

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config=/etc/jaeger.yaml]
    restart: unless-stopped
    volumes:
      - ./jaeger.yaml:/etc/jaeger.yaml:ro
    ports:
      - 127.0.0.1:16686:16686

  prometheus:
    image: prom/prometheus:v3.16.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      - --enable-feature=exemplar-storage
      # Without it, a program that sends deltas loses every metric, and is not told.
      - --enable-feature=otlp-deltatocumulative
    restart: unless-stopped
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus-data:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:13.1.3
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      # Lets a viewer use Explore, which is where a row opens its trace. No edit can be saved.
      GF_USERS_VIEWERS_CAN_EDIT: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
    volumes:
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana-data:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000

volumes:
  collector-queue:
  tempo-data:
  prometheus-data:
  grafana-data:
