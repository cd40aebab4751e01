# Turns the Collector into a load balancer in front of two tail samplers. See docs/size-a-backend.md.
#   docker compose -f compose.yaml -f compose.production.yaml up -d

x-sampler: &sampler
  image: otel/opentelemetry-collector-contrib:0.165.0
  command: [--config=/etc/otelcol/collector.yaml]
  restart: unless-stopped
  mem_limit: 4g
  # On the way down, a sampler decides every trace that it holds.
  stop_grace_period: 1m
  depends_on:
    queue-owner:
      condition: service_completed_successfully

services:
  queue-owner:
    volumes:
      - sampler-1-queue:/queues/sampler-1
      - sampler-2-queue:/queues/sampler-2

  collector:
    volumes:
      - ./production/balancer.yaml:/etc/otelcol/collector.yaml:ro

  sampler-1:
    <<: *sampler
    volumes:
      - ./production/sampler.yaml:/etc/otelcol/collector.yaml:ro
      - sampler-1-queue:/var/lib/otelcol

  sampler-2:
    <<: *sampler
    volumes:
      - ./production/sampler.yaml:/etc/otelcol/collector.yaml:ro
      - sampler-2-queue:/var/lib/otelcol

volumes:
  sampler-1-queue:
  sampler-2-queue:
