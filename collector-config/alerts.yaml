# The thresholds are starting points: set them to what is unusual for your agents.
#
# increase() misses the first sample of a series, which is all that a short script sends. So each
# rule takes a counter's newest value less its value before the window, or the whole of it if the
# series is new. docs/metrics.md explains.

groups:
  - name: turnspan
    rules:
      - alert: AgentSpendHigh
        expr: |
          sum by (job, gen_ai_agent_name) (
            last_over_time(react_cost_usd_total[1h])
              - last_over_time(react_cost_usd_total[1d] offset 1h) >= 0
            or last_over_time(react_cost_usd_total[1h])
          ) > 10
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.gen_ai_agent_name }} spent ${{ printf "%.2f" $value }} in the last hour.'

      # Misses of the prompt cache were over a fifth of the spend, and cost at least a dollar.
      - alert: AgentCacheWasteHigh
        expr: |
          (
            sum by (job, gen_ai_agent_name) (
              last_over_time(react_cache_wasted_usd_total[1h])
                - last_over_time(react_cache_wasted_usd_total[1d] offset 1h) >= 0
              or last_over_time(react_cache_wasted_usd_total[1h])
            ) >= 1
          )
          /
          sum by (job, gen_ai_agent_name) (
            last_over_time(react_cost_usd_total[1h])
              - last_over_time(react_cost_usd_total[1d] offset 1h) >= 0
            or last_over_time(react_cost_usd_total[1h])
          ) > 0.2
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ humanizePercentage $value }} of {{ $labels.gen_ai_agent_name }}'s spend in the last hour
            went on cache misses. The cost dashboard gives the causes.

      - alert: AgentLooping
        expr: |
          sum by (job, gen_ai_agent_name) (
            last_over_time(react_flags_total{react_flag_name=~"repeated_action|too_many_turns"}[15m])
              - last_over_time(react_flags_total[1d] offset 15m) >= 0
            or last_over_time(react_flags_total{react_flag_name=~"repeated_action|too_many_turns"}[15m])
          ) >= 3
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.gen_ai_agent_name }} was flagged for looping {{ $value }} times in 15 minutes.'

      # Over a fifth of a tool's calls failed, and at least five did.
      - alert: AgentToolFailing
        expr: |
          (
            sum by (job, gen_ai_agent_name, gen_ai_tool_name) (
              last_over_time(react_tool_errors_total[15m])
                - last_over_time(react_tool_errors_total[1d] offset 15m) >= 0
              or last_over_time(react_tool_errors_total[15m])
            ) >= 5
          )
          /
          sum by (job, gen_ai_agent_name, gen_ai_tool_name) (
            last_over_time(react_permission_verdicts_total[15m])
              - last_over_time(react_permission_verdicts_total[1d] offset 15m) >= 0
            or last_over_time(react_permission_verdicts_total[15m])
          ) > 0.2
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ humanizePercentage $value }} of {{ $labels.gen_ai_agent_name }}'s calls to
            {{ $labels.gen_ai_tool_name }} failed in 15 minutes.

      - alert: AgentMissingPermission
        expr: |
          sum by (job, gen_ai_agent_name, gen_ai_tool_name) (
            last_over_time(react_permission_verdicts_total{react_permissions_verdict="missing"}[15m])
              - last_over_time(react_permission_verdicts_total[1d] offset 15m) >= 0
            or last_over_time(react_permission_verdicts_total{react_permissions_verdict="missing"}[15m])
          ) > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.gen_ai_agent_name }} called {{ $labels.gen_ai_tool_name }} without a permission
            that it requires.
