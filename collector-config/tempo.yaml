# Tempo 3 as one process (-target=all), storing on local disk.

server:
  http_listen_port: 3200

distributor:
  # The default, 2048, would cut gen_ai.* content (up to 16 KiB) in the middle of its JSON.
  max_attribute_bytes: 32768
  receivers:
    otlp:
      protocols:
        grpc:
          endpoint: 0.0.0.0:4317
        http:
          endpoint: 0.0.0.0:4318

live_store:
  fail_on_high_lag: false # a query_end_cutoff of 0 requires it
  wal:
    # Search misses a span that arrives later than this, as those from a tail sampler, a queue
    # or `turnspan export` do. The default is 2m. This is the 14 days that Tempo keeps spans.
    ingestion_time_range_slack: 336h

query_frontend:
  # Makes a turn searchable at once, not 30 seconds later.
  query_end_cutoff: 0s
  search:
    # Lets a search list the turns of a long run. The default is 100.
    max_spans_per_span_set: 1000
    max_duration: 0s # any time range; the default refuses one over 7 days
  metrics:
    max_duration: 0s

storage:
  trace:
    backend: local
    # A span over 15 minutes old is found only once this poll has seen its block. The default is 5m.
    blocklist_poll: 15s
    wal:
      path: /var/tempo/wal
    local:
      path: /var/tempo/blocks

overrides:
  defaults:
    global:
      # Past the default of 5 MB, a very long run would lose its last turns and its run span.
      max_bytes_per_trace: 50000000

usage_report:
  reporting_enabled: false
