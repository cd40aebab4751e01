"""PromQL that adds up for short scripts, restarts and servers alike. docs/metrics.md explains."""

AGENT = "gen_ai_agent_name"
MODEL = "gen_ai_request_model"
TOOL = "gen_ai_tool_name"
PROMPT = "react_prompt_hash"

RANGE = "$__range"
STEP = "$__interval"

# A job is the service's name, after its namespace if it has one.
SERVICE = 'job=~"(.*/)?$service"'
CHOSEN = f'{SERVICE}, {AGENT}=~"$agent"'

# A label's name cannot be quoted. Percent-encoding leaves a real name as it is, and no syntax in any other.
TAG = "react_tag_${metric_tag:percentencode}"
# For the metrics that `metric_tags` labels. With no tag, the label is absent, which All matches.
TAGGED = f"{CHOSEN}, {TAG}=~`${{metric_tag_value:regex}}`"


def total(metric: str, window: str = RANGE, *, by: str = "", where: str = "", scope: str = CHOSEN) -> str:
    """What a counter gained in the window. Unlike increase(), this counts a series' first sample."""
    series = f"{metric}{{{scope}, {where}}}" if where else f"{metric}{{{scope}}}"
    newest = f"last_over_time({series}[{window}])"
    before = f"last_over_time({series}[1d] offset {window})"
    operator = f"sum by ({by}) " if by else "sum"
    return f"{operator}(\n  {newest}\n    - {before} >= 0\n  or {newest}\n)"


def percentile(
    percent: int, histogram: str, window: str = RANGE, *, by: str = "", scope: str = CHOSEN
) -> str:
    buckets = total(f"{histogram}_bucket", window, by=f"{by}, le" if by else "le", scope=scope)
    # An idle process gives NaN, which the comparison leaves out.
    return f"histogram_quantile({percent / 100}, {buckets}) >= 0"


def named_tag(query: str) -> str:
    """Rename the label of a query that is grouped by TAG to `tag`, which a table can name."""
    renamed = f'sum by (tag) (label_join({query}, "tag", "", "{TAG}"))'
    return always_labelled(renamed, "tag")


def always_labelled(query: str, label: str) -> str:
    """Label the series that lacks `label` as (none). Unlabelled, a table can merge it into every row."""
    return f'label_replace({query}, "{label}", "(none)", "{label}", "")'


def or_zero(query: str) -> str:
    """A counter has no series until it first counts."""
    return f"({query} or vector(0))"
