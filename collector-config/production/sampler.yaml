# The second tier: tail sampling. A trace is dropped only when it is known to be over and healthy.
# A run that is still going when its time is up is kept, and so is every span it sends later.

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

processors:
  # Shares of the container's memory limit. Past them, senders are told to retry.
  memory_limiter:
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20

  # A filter drops what matches. These two send scores round the sampler, which would drop a late one
  # along with the healthy trace that it belongs to.
  filter/without_scores:
    error_mode: ignore
    trace_conditions:
      - span.attributes["gen_ai.operation.name"] == "score"

  filter/only_scores:
    error_mode: ignore
    trace_conditions:
      - span.attributes["gen_ai.operation.name"] != "score"

  tail_sampling:
    decision_wait: 5m
    decision_wait_after_root_received: 30s
    num_traces: 50000
    # Without this, a full sampler throws away its oldest trace undecided.
    block_on_overflow: true
    decision_cache:
      sampled_cache_size: 1000000
      non_sampled_cache_size: 1000000
    policies:
      - name: failed
        type: status_code
        status_code:
          status_codes: [ERROR]

      - name: no-final-answer
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span:
            - >-
              span.attributes["react.run.outcome"] != nil
              and span.attributes["react.run.outcome"] != "final"
              and span.attributes["react.run.outcome"] != "paused"

      - name: flagged
        type: boolean_attribute
        boolean_attribute:
          key: react.flagged
          value: true

      # numeric_attribute reads only integers, and a cost is a fraction of a dollar.
      - name: costly
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span:
            - span.attributes["react.run.cost_usd"] != nil and span.attributes["react.run.cost_usd"] >= 0.5

      # A run's span is sent last, so a trace without an outermost one may yet go wrong.
      - name: run-still-open
        type: not
        not:
          not_sub_policy:
            name: outermost-run-ended
            type: ottl_condition
            ottl_condition:
              error_mode: ignore
              span:
                - span.attributes["react.run.outcome"] != nil and span.attributes["react.run.parent_id"] == nil

      # A request or job that is still open may start another run.
      - name: trace-still-open
        type: not
        not:
          not_sub_policy:
            name: root-ended
            type: ottl_condition
            ottl_condition:
              error_mode: ignore
              span:
                - IsRootSpan()

      - name: share-of-the-rest
        type: probabilistic
        probabilistic:
          sampling_percentage: 10

exporters:
  otlp_grpc/tempo: &trace_backend
    endpoint: tempo:4317
    tls:
      insecure: true
    timeout: 30s
    retry_on_failure:
      max_elapsed_time: 0s # never give up
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 1073741824 # 1 GiB
      batch:
        sizer: bytes
        flush_timeout: 1s
        min_size: 1048576
        max_size: 3145728 # under the 4 MiB that a gRPC server takes by default

  otlp_grpc/jaeger:
    <<: *trace_backend
    endpoint: jaeger:4317

service:
  extensions: [file_storage]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, filter/without_scores, tail_sampling]
      exporters: [otlp_grpc/tempo, otlp_grpc/jaeger]
    traces/scores:
      receivers: [otlp]
      processors: [memory_limiter, filter/only_scores]
      exporters: [otlp_grpc/tempo, otlp_grpc/jaeger]
