# The first tier. All spans of a trace go to the same sampler; metrics are never sampled.
# It keeps no state about traces, so any number of copies can run side by side.

extensions:
  file_storage:
    directory: /var/lib/otelcol
    # Gives the disk back once a backlog has drained.
    compaction:
      directory: /var/lib/otelcol
      on_rebound: true
      cleanup_on_start: true

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
        max_recv_msg_size_mib: 32
      http:
        endpoint: 0.0.0.0:4318

processors:
  # Shares of the container's memory limit. Past them, senders are told to retry.
  memory_limiter:
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20

exporters:
  load_balancing:
    routing_key: traceID
    resolver:
      # On Kubernetes, use `dns: {hostname: SERVICE}` with a headless service.
      static:
        hostnames: [sampler-1:4317, sampler-2:4317]
    protocol:
      otlp:
        tls:
          insecure: true
        timeout: 10s
        # Failures must come back to the queue on disk below, not wait in memory here.
        retry_on_failure:
          enabled: false
        sending_queue:
          enabled: false
    timeout: 30s
    # A retry repeats the whole request, so the samplers that took their share get it again.
    retry_on_failure:
      enabled: true
      initial_interval: 1s
      multiplier: 1.5
      max_interval: 30s
      max_elapsed_time: 0s # never give up
    sending_queue:
      enabled: true
      storage: file_storage
      sizer: bytes
      queue_size: 1073741824 # 1 GiB
      num_consumers: 1 # so that a run's span does not overtake its turns

  otlp_http/prometheus:
    endpoint: http://prometheus:9090/api/v1/otlp
    retry_on_failure:
      max_elapsed_time: 0s
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 268435456 # 256 MiB
      num_consumers: 1 # keeps samples in order

service:
  extensions: [file_storage]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [load_balancing]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/prometheus]
