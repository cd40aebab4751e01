# OTLP over HTTP in; traces to Langfuse, with the attributes that it shows.
# Set LANGFUSE_BASE_URL, and LANGFUSE_AUTH to "PUBLIC_KEY:SECRET_KEY" in Base64.

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:4318 # in a container, set COLLECTOR_HOST=0.0.0.0

processors:
  memory_limiter:
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20

  # It only adds attributes, so the spans keep all that turnspan gave them.
  transform:
    error_mode: ignore
    trace_statements:
      # A turn is a step, not a model call. Its thought and action go in, and its observation or answer comes out.
      - conditions:
          - scope.name == "turnspan" and span.attributes["gen_ai.operation.name"] == "react"
        statements:
          - set(span.attributes["langfuse.observation.type"], "chain")
          - set(span.cache["lines"], [])
          - append(span.cache["lines"], Concat(["Thought:", span.attributes["react.thought"]], " "))
            where span.attributes["react.thought"] != nil
          - set(span.cache["action"], span.attributes["react.action.name"])
            where span.attributes["react.action.name"] != nil
          - set(span.cache["action"], Concat([span.cache["action"], span.attributes["react.action.input"]], " "))
            where span.attributes["react.action.input"] != nil
          - append(span.cache["lines"], Concat(["Action:", span.cache["action"]], " "))
            where span.cache["action"] != nil
          - append(span.cache["lines"], Concat(["All actions:", String(span.attributes["react.action.names"])], " "))
            where span.attributes["react.action.names"] != nil
          - set(span.attributes["langfuse.observation.input"], Concat(span.cache["lines"], "\n"))
            where Len(span.cache["lines"]) > 0
          - set(span.attributes["langfuse.observation.output"], span.attributes["react.observation.text"])
            where span.attributes["react.observation.text"] != nil
          - set(span.attributes["langfuse.observation.output"], span.attributes["react.answer"])
            where span.attributes["react.answer"] != nil

      # A run's task and answer, as plain text for the list of traces.
      - conditions:
          - scope.name == "turnspan" and span.attributes["gen_ai.operation.name"] == "invoke_agent"
        statements:
          - set(span.attributes["langfuse.observation.input"],
            ParseJSON(span.attributes["gen_ai.input.messages"])[0]["parts"][0]["content"])
            where span.attributes["gen_ai.input.messages"] != nil
          - set(span.attributes["langfuse.observation.output"], span.attributes["react.answer"])
            where span.attributes["react.answer"] != nil
          - set(span.attributes["langfuse.observation.output"],
            ParseJSON(span.attributes["gen_ai.output.messages"])[0]["parts"][0]["content"])
            where span.attributes["gen_ai.output.messages"] != nil

      # Langfuse adds up a call's counts, so cached tokens must be taken out of the input that includes them.
      - conditions:
          - scope.name == "turnspan" and span.attributes["gen_ai.usage.input_tokens"] != nil
        statements:
          - set(span.cache["usage"]["input"], span.attributes["gen_ai.usage.input_tokens"])
          - set(span.cache["usage"]["output"], span.attributes["gen_ai.usage.output_tokens"])
            where span.attributes["gen_ai.usage.output_tokens"] != nil
          - set(span.cache["usage"]["input_cached_tokens"], span.attributes["gen_ai.usage.cache_read.input_tokens"])
            where span.attributes["gen_ai.usage.cache_read.input_tokens"] != nil
          - set(span.cache["usage"]["input_cache_creation"], span.attributes["gen_ai.usage.cache_write.input_tokens"])
            where span.attributes["gen_ai.usage.cache_write.input_tokens"] != nil
          - set(span.cache["usage"]["input"], span.cache["usage"]["input"] - span.cache["usage"]["input_cached_tokens"])
            where span.cache["usage"]["input_cached_tokens"] != nil
          - set(span.cache["usage"]["input"], span.cache["usage"]["input"] - span.cache["usage"]["input_cache_creation"])
            where span.cache["usage"]["input_cache_creation"] != nil
          - set(span.cache["usage"]["input"], 0) where span.cache["usage"]["input"] < 0
          - set(span.attributes["langfuse.observation.usage_details"], String(span.cache["usage"]))

      # A call's own cost, which Langfuse prefers to its list of prices.
      - conditions:
          - scope.name == "turnspan" and span.attributes["react.call.cost_usd"] != nil
        statements:
          - set(span.cache["cost"]["total"], span.attributes["react.call.cost_usd"])
          - set(span.attributes["langfuse.observation.cost_details"], String(span.cache["cost"]))

exporters:
  otlp_http:
    endpoint: ${env:LANGFUSE_BASE_URL}/api/public/otel
    headers:
      Authorization: Basic ${env:LANGFUSE_AUTH}

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, transform]
      exporters: [otlp_http]
