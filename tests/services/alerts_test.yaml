# For `promtool test rules`. One sample a minute; `_` is a minute with no sample.
# A series with a single sample is a script that ran once.

rule_files:
  - ../../collector-config/alerts.yaml

tests:
  - name: spend adds up scripts, and counts only the last hour of a server
    interval: 1m
    input_series:
      - series: react_cost_usd_total{job="shop", instance="a", gen_ai_agent_name="scripts"}
        values: _x100 6
      - series: react_cost_usd_total{job="shop", instance="b", gen_ai_agent_name="scripts"}
        values: _x110 5
      - series: react_cost_usd_total{job="shop", instance="c", gen_ai_agent_name="steady"}
        values: 500+0.1x200
      - series: react_cost_usd_total{job="shop", instance="d", gen_ai_agent_name="busy"}
        values: 500x60 500+0.25x60
      # Frozen for most of two hours, as a serverless handler is.
      - series: react_cost_usd_total{job="shop", instance="e", gen_ai_agent_name="frozen"}
        values: 500 _x115 501
    alert_rule_test:
      - eval_time: 120m
        alertname: AgentSpendHigh
        exp_alerts:
          - exp_labels: {job: shop, gen_ai_agent_name: scripts, severity: warning}
            exp_annotations: {summary: scripts spent $11.00 in the last hour.}
          - exp_labels: {job: shop, gen_ai_agent_name: busy, severity: warning}
            exp_annotations: {summary: busy spent $14.75 in the last hour.}
      - eval_time: 190m
        alertname: AgentSpendHigh
        exp_alerts: []

  - name: spend carries across a restart
    interval: 1m
    input_series:
      - series: react_cost_usd_total{job="shop", instance="before", gen_ai_agent_name="support"}
        values: 100x70 106
      - series: react_cost_usd_total{job="shop", instance="after", gen_ai_agent_name="support"}
        values: _x75 3 4 4.5
    alert_rule_test:
      - eval_time: 76m
        alertname: AgentSpendHigh
        exp_alerts: []
      - eval_time: 80m
        alertname: AgentSpendHigh
        exp_alerts:
          - exp_labels: {job: shop, gen_ai_agent_name: support, severity: warning}
            exp_annotations: {summary: support spent $10.50 in the last hour.}

  - name: cache waste needs both a share and a dollar, in the last hour
    interval: 1m
    input_series:
      # Neither script, and neither cause, wastes a dollar alone.
      - series: react_cost_usd_total{job="shop", instance="a", gen_ai_agent_name="scripts"}
        values: _x100 2
      - series: react_cache_wasted_usd_total{job="shop", instance="a", gen_ai_agent_name="scripts", react_cache_miss_cause="system"}
        values: _x100 0.5
      - series: react_cost_usd_total{job="shop", instance="b", gen_ai_agent_name="scripts"}
        values: _x110 2
      - series: react_cache_wasted_usd_total{job="shop", instance="b", gen_ai_agent_name="scripts", react_cache_miss_cause="tools"}
        values: _x110 0.5
      # Its waste is a small part of all that it ever spent.
      - series: react_cost_usd_total{job="shop", instance="c", gen_ai_agent_name="broken"}
        values: 500+0.125x120
      - series: react_cache_wasted_usd_total{job="shop", instance="c", gen_ai_agent_name="broken", react_cache_miss_cause="system"}
        values: _x60 0.0625+0.0625x60
      - series: react_cost_usd_total{job="shop", instance="d", gen_ai_agent_name="tiny"}
        values: _x100 1
      - series: react_cache_wasted_usd_total{job="shop", instance="d", gen_ai_agent_name="tiny", react_cache_miss_cause="system"}
        values: _x100 0.9
      - series: react_cost_usd_total{job="shop", instance="e", gen_ai_agent_name="healthy"}
        values: 0+1x120
      - series: react_cache_wasted_usd_total{job="shop", instance="e", gen_ai_agent_name="healthy", react_cache_miss_cause="expired"}
        values: 0+0.05x120
      - series: react_cost_usd_total{job="shop", instance="f", gen_ai_agent_name="flawless"}
        values: 0+1x120
      - series: react_cost_usd_total{job="shop", instance="g", gen_ai_agent_name="mended"}
        values: 0+0.125x120
      - series: react_cache_wasted_usd_total{job="shop", instance="g", gen_ai_agent_name="mended", react_cache_miss_cause="history"}
        values: 5x120
    alert_rule_test:
      - eval_time: 120m
        alertname: AgentCacheWasteHigh
        exp_alerts:
          - exp_labels: {job: shop, gen_ai_agent_name: scripts, severity: warning}
            exp_annotations:
              summary: 25% of scripts's spend in the last hour went on cache misses. The cost dashboard gives the causes.
          - exp_labels: {job: shop, gen_ai_agent_name: broken, severity: warning}
            exp_annotations:
              summary: 50% of broken's spend in the last hour went on cache misses. The cost dashboard gives the causes.
      - eval_time: 190m
        alertname: AgentCacheWasteHigh
        exp_alerts: []

  - name: loops count, other flags and old loops do not
    interval: 1m
    input_series:
      - series: react_flags_total{job="shop", instance="a", gen_ai_agent_name="stuck", react_flag_name="repeated_action"}
        values: _x25 2
      - series: react_flags_total{job="shop", instance="a", gen_ai_agent_name="stuck", react_flag_name="too_many_turns"}
        values: _x25 1
      - series: react_flags_total{job="shop", instance="b", gen_ai_agent_name="fine", react_flag_name="repeated_action"}
        values: 40x25 42x5
      - series: react_flags_total{job="shop", instance="b", gen_ai_agent_name="fine", react_flag_name="empty_thought"}
        values: 0+1x30
    alert_rule_test:
      - eval_time: 30m
        alertname: AgentLooping
        exp_alerts:
          - exp_labels: {job: shop, gen_ai_agent_name: stuck, severity: warning}
            exp_annotations: {summary: stuck was flagged for looping 3 times in 15 minutes.}

  - name: a failing tool needs both a share and a number
    interval: 1m
    input_series:
      - series: react_tool_errors_total{job="shop", instance="a", gen_ai_agent_name="support", gen_ai_tool_name="refund"}
        values: _x25 5
      - series: react_permission_verdicts_total{job="shop", instance="a", gen_ai_agent_name="support", gen_ai_tool_name="refund", react_permissions_verdict="ok"}
        values: _x25 5
      - series: react_permission_verdicts_total{job="shop", instance="a", gen_ai_agent_name="support", gen_ai_tool_name="refund"}
        values: _x25 15
      - series: react_tool_errors_total{job="shop", instance="a", gen_ai_agent_name="support", gen_ai_tool_name="rare"}
        values: _x25 4
      - series: react_permission_verdicts_total{job="shop", instance="a", gen_ai_agent_name="support", gen_ai_tool_name="rare"}
        values: _x25 4
      - series: react_tool_errors_total{job="shop", instance="b", gen_ai_agent_name="support", gen_ai_tool_name="busy"}
        values: 0+1x30
      - series: react_permission_verdicts_total{job="shop", instance="b", gen_ai_agent_name="support", gen_ai_tool_name="busy"}
        values: 0+6x30
    alert_rule_test:
      - eval_time: 30m
        alertname: AgentToolFailing
        exp_alerts:
          - exp_labels: {job: shop, gen_ai_agent_name: support, gen_ai_tool_name: refund, severity: warning}
            exp_annotations: {summary: 25% of support's calls to refund failed in 15 minutes.}

  - name: one missing permission is enough
    interval: 1m
    input_series:
      - series: react_permission_verdicts_total{job="shop", instance="a", gen_ai_agent_name="support", gen_ai_tool_name="refund", react_permissions_verdict="missing"}
        values: _x25 1
      - series: react_permission_verdicts_total{job="shop", instance="b", gen_ai_agent_name="support", gen_ai_tool_name="cancel", react_permissions_verdict="missing"}
        values: 7x60
      - series: react_permission_verdicts_total{job="shop", instance="b", gen_ai_agent_name="support", gen_ai_tool_name="lookup", react_permissions_verdict="excess"}
        values: 0+1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: AgentMissingPermission
        exp_alerts:
          - exp_labels: {job: shop, gen_ai_agent_name: support, gen_ai_tool_name: refund, severity: critical}
            exp_annotations: {summary: support called refund without a permission that it requires.}
      - eval_time: 45m
        alertname: AgentMissingPermission
        exp_alerts: []
