# OTLP over HTTP in; traces to Phoenix, with the OpenInference attributes that it shows.
# Set PHOENIX_COLLECTOR_ENDPOINT, and PHOENIX_API_KEY if Phoenix asks for a login.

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
          - set(span.attributes["openinference.span.kind"], "CHAIN")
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
          - set(span.attributes["input.value"], Concat(span.cache["lines"], "\n"))
            where Len(span.cache["lines"]) > 0
          - set(span.attributes["output.value"], span.attributes["react.observation.text"])
            where span.attributes["react.observation.text"] != nil
          - set(span.attributes["output.value"], span.attributes["react.answer"])
            where span.attributes["react.answer"] != nil

      # A run's task and answer, as plain text for the list of traces.
      - conditions:
          - scope.name == "turnspan" and span.attributes["gen_ai.operation.name"] == "invoke_agent"
        statements:
          - set(span.attributes["input.value"],
            ParseJSON(span.attributes["gen_ai.input.messages"])[0]["parts"][0]["content"])
            where span.attributes["gen_ai.input.messages"] != nil
          - set(span.attributes["output.value"], span.attributes["react.answer"])
            where span.attributes["react.answer"] != nil
          - set(span.attributes["output.value"],
            ParseJSON(span.attributes["gen_ai.output.messages"])[0]["parts"][0]["content"])
            where span.attributes["gen_ai.output.messages"] != nil

      # What Phoenix does not take from a model call or a tool call by itself.
      - conditions:
          - scope.name == "turnspan"
        statements:
          - set(span.attributes["llm.token_count.prompt_details.cache_write"],
            span.attributes["gen_ai.usage.cache_write.input_tokens"])
            where span.attributes["gen_ai.usage.cache_write.input_tokens"] != nil
          - set(span.attributes["llm.token_count.completion_details.reasoning"],
            span.attributes["gen_ai.usage.reasoning.output_tokens"])
            where span.attributes["gen_ai.usage.reasoning.output_tokens"] != nil
          - set(span.attributes["llm.cost.total"],
            span.attributes["react.call.cost_usd"])
            where span.attributes["react.call.cost_usd"] != nil
          - set(span.attributes["input.value"],
            span.attributes["gen_ai.tool.call.arguments"])
            where span.attributes["gen_ai.tool.call.arguments"] != nil

exporters:
  otlp_http:
    endpoint: ${env:PHOENIX_COLLECTOR_ENDPOINT}
    headers:
      Authorization: Bearer ${env:PHOENIX_API_KEY:-none}

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, transform]
      exporters: [otlp_http]
