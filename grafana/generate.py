"""Writes the four dashboards into grafana/dashboards, or into the folder given. Run `make dashboards`."""

import json
import re
import sys
from functools import partial
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import Dashboard
from panels import (
    bars,
    breakdown,
    distribution,
    menu,
    number,
    page,
    percentiles,
    ranking,
    spans,
    tag_menus,
    text_box,
)
from promql import (
    AGENT,
    CHOSEN,
    MODEL,
    PROMPT,
    SERVICE,
    STEP,
    TAG,
    TAGGED,
    TOOL,
    always_labelled,
    named_tag,
    or_zero,
    percentile,
    total,
)

from turnspan._checks.rules import live_rules

RUNS = "react_runs_total"
TURNS = "react_turns_total"
COST = "react_cost_usd_total"
SOURCE_COST = "react_source_cost_usd_total"
CACHE_WASTE = "react_cache_wasted_usd_total"
TOKENS = "react_tokens_total"
CACHED_TOKENS = "react_cached_tokens_total"
UNPRICED_CALLS = "react_unpriced_calls_total"
TOOL_ERRORS = "react_tool_errors_total"
RUN_DURATION = "gen_ai_invoke_agent_duration_seconds"
TURN_DURATION = "react_turn_duration_seconds"
CALL_DURATION = "gen_ai_client_operation_duration_seconds"
FIRST_CHUNK = "gen_ai_client_operation_time_to_first_chunk_seconds"
TOOL_DURATION = "gen_ai_execute_tool_duration_seconds"

INPUT = 'gen_ai_token_type="input"'
OUTPUT = 'gen_ai_token_type="output"'
OBSERVATION = 'react_source="observation"'
FAILED = 'error_type!=""'
DOLLARS = "currencyUSD"

VERDICTS = ["missing", "excess", "ok", "unknown"]
TEMPO_READ_BYTES = 1024

CHOSEN_SPANS = "resource.service.name =~ `${service:regex}` && span.gen_ai.agent.name =~ `${agent:regex}`"

tagged = partial(total, scope=TAGGED)


def overview() -> Dashboard:
    def counts(title: str, metric: str, labels: dict[str, str], column: str, where: str = ""):
        query = total(metric, by=", ".join(labels), where=where)
        return breakdown(title, labels, {column: (f"{query} > 0", "short")}, width=8)

    calls = f"{CALL_DURATION}_count"
    panels = [
        number("Runs", or_zero(total(RUNS))),
        number(
            "Runs with no answer",
            or_zero(total(RUNS, where='react_run_outcome!~"final|paused"')),
            note="A run that waits for a person is not counted.",
        ),
        number("Mean turns in a run", f"{total('react_run_turns_sum')} / ({total(RUNS)} > 0)"),
        number("Failed tool calls", or_zero(total(TOOL_ERRORS))),
        number("Failed model calls", or_zero(total(calls, where=FAILED))),
        number(
            "Lost spans",
            or_zero(total("react_lost_spans_total", scope=SERVICE)),
            note="Spans that the service could not deliver, for all its agents.",
        ),
        bars("Runs by outcome", {"{{react_run_outcome}}": total(RUNS, STEP, by="react_run_outcome")}),
        bars("Turns by outcome", {"{{react_turn_outcome}}": total(TURNS, STEP, by="react_turn_outcome")}),
        distribution(
            "Turns in a run", "react_run_turns", "A bar counts the runs with up to that many turns."
        ),
        bars("Flags", {"{{react_flag_name}}": total("react_flags_total", STEP, by="react_flag_name")}),
        counts("Tool errors", TOOL_ERRORS, {TOOL: "Tool", "error_type": "Error"}, "Calls"),
        counts("Model errors", calls, {MODEL: "Model", "error_type": "Error"}, "Calls", FAILED),
        counts(
            "Permission verdicts",
            "react_permission_verdicts_total",
            {TOOL: "Tool", "react_permissions_verdict": "Verdict"},
            "Calls",
        ),
    ]
    return page("overview", "Agent overview", [], panels)


def run_duration_by_tag(percent: int) -> str:
    return named_tag(percentile(percent, RUN_DURATION, by=TAG, scope=TAGGED))


def latency() -> Dashboard:
    def slowest(title: str, histogram: str, label: str, column: str, scope: str = CHOSEN):
        values = {f"p{p}": (percentile(p, histogram, by=label, scope=scope), "s") for p in (50, 95, 99)}
        return breakdown(title, {label: column}, values)

    waiting = {"model": total(f"{CALL_DURATION}_sum", STEP), "tools": total(f"{TOOL_DURATION}_sum", STEP)}
    panels = [
        percentiles("Run duration", RUN_DURATION, TAGGED),
        percentiles("Turn duration", TURN_DURATION),
        percentiles("Model call duration", CALL_DURATION),
        percentiles("Tool call duration", TOOL_DURATION),
        percentiles("Time to first chunk", FIRST_CHUNK),
        bars("Model time against tool time", waiting, "s").description(
            "A model call made inside a tool counts under both."
        ),
        slowest("Runs by agent", RUN_DURATION, AGENT, "Agent", TAGGED),
        breakdown(
            "Runs by tag",
            {"tag": "Tag value"},
            {f"p{p}": (run_duration_by_tag(p), "s") for p in (50, 95, 99)},
        ),
        slowest("Calls by model", CALL_DURATION, MODEL, "Model"),
        slowest("Calls by tool", TOOL_DURATION, TOOL, "Tool"),
    ]
    return page(
        "latency",
        "Agent latency",
        tag_menus("It filters the durations of runs, not of turns or calls."),
        panels,
    )


def cost() -> Dashboard:
    def spend(title: str, label: str, column: str):
        tokens_in = tagged(TOKENS, by=label, where=INPUT)
        values = {
            "Cost": (f"{tagged(COST, by=label)} > 0", DOLLARS),
            "Input tokens": (f"{tokens_in} > 0", "short"),
            "Output tokens": (f"{tagged(TOKENS, by=label, where=OUTPUT)} > 0", "short"),
            "Cache share": (f"{tagged(CACHED_TOKENS, by=label)} / ({tokens_in} > 0)", "percentunit"),
        }
        labelled = {name: (always_labelled(query, label), unit) for name, (query, unit) in values.items()}
        return breakdown(title, {label: column}, labelled)

    def part_of_spend(title: str, metric: str, label: str, column: str, where: str = ""):
        dollars = always_labelled(f"{tagged(metric, by=label, where=where)} > 0", label)
        values = {
            "Cost": (dollars, DOLLARS),
            "Share of spend": (f"{dollars} / on () group_left () ({tagged(COST)} > 0)", "percentunit"),
        }
        return breakdown(title, {label: column}, values, width=8)

    cost_by_tag, runs_by_tag = tagged(COST, by=TAG), f"({tagged(RUNS, by=TAG)} > 0)"
    by_tag = {
        "Cost": (named_tag(f"{cost_by_tag} > 0"), DOLLARS),
        "Runs": (named_tag(runs_by_tag), "short"),
        "Mean cost of a run": (named_tag(f"{cost_by_tag} / {runs_by_tag} > 0"), DOLLARS),
        "p95 of a run": (run_duration_by_tag(95), "s"),
    }
    costliest = (
        f"{{ span.react.run.cost_usd > 0.0 && {CHOSEN_SPANS} }}\n"
        "| max_over_time(span.react.run.cost_usd) by (span.react.run.id) | topk(10)"
    )
    tokens_in = tagged(TOKENS, where=INPUT)
    panels = [
        number("Cost", tagged(COST), DOLLARS, note="Unpriced calls are not in it."),
        number("Mean cost of a run", f"{tagged(COST)} / ({tagged(RUNS)} > 0)", DOLLARS),
        number("Input tokens", tokens_in),
        number("Output tokens", tagged(TOKENS, where=OUTPUT)),
        number(
            "Cache share",
            f"{or_zero(tagged(CACHED_TOKENS))} / ({tokens_in} > 0)",
            "percentunit",
            note="Input tokens that the provider read from its cache.",
        ),
        number(
            "Unpriced calls",
            or_zero(total(UNPRICED_CALLS)),
            note="Calls whose cost is unknown. The `prices` setting gives a model a price.",
        ),
        bars("Cost over time", {f"{{{{{AGENT}}}}}": tagged(COST, STEP, by=AGENT)}, DOLLARS),
        bars("Tokens over time", {"{{gen_ai_token_type}}": tagged(TOKENS, STEP, by="gen_ai_token_type")}),
        part_of_spend("By source", SOURCE_COST, "react_source", "Source").description(
            "The rows add up to the cost. `tools` is their definitions, `observation` their results, and "
            "`assistant` earlier replies sent again. Some input is split by estimate."
        ),
        part_of_spend("By tool", SOURCE_COST, TOOL, "Tool", OBSERVATION).description(
            "A tool's results are charged for every model call that carried them. "
            "Parallel results are split by estimate."
        ),
        part_of_spend("Cache waste by cause", CACHE_WASTE, "react_cache_miss_cause", "Cause").description(
            "The part of the cost that reading from the cache would have saved. "
            "`turnspan profile` shows what changed in the request."
        ),
        spend("By agent", AGENT, "Agent"),
        spend("By model", MODEL, "Model"),
        spend("By prompt hash", PROMPT, "Prompt hash"),
        breakdown("By tag", {"tag": "Tag value"}, by_tag).description(
            "The `metric_tags` setting names the tags. Runs without the chosen one are under (none)."
        ),
        ranking(
            "Costliest runs",
            costliest,
            ("Run", "Cost"),
            DOLLARS,
            link="/d/turnspan-turns?var-run=${__value.raw}&${__url_time_range}",
            note="The ten costliest runs in Tempo. An id opens that run's turns.",
        ),
        breakdown(
            "Unpriced calls by model",
            {MODEL: "Model"},
            {"Calls": (f"{total(UNPRICED_CALLS, by=MODEL)} > 0", "short")},
        ),
    ]
    return page(
        "cost",
        "Agent cost and tokens",
        tag_menus("It filters all but the unpriced calls and the costliest runs."),
        panels,
    )


def typed(variable: str, pattern: str, *attributes: str) -> str:
    """True if the box is empty, or an attribute matches `pattern` with the box's text for `{}`.

    The first test is needed because even `.*` fails on a span that lacks the attribute.
    """
    text = f"${{{variable}:regex}}"
    matches = [f"span.{attribute} =~ `{pattern.format(text)}`" for attribute in attributes]
    return f"(`{text}` = `` || {' || '.join(matches)})"


def has_typed_tag() -> str:
    """True if no key is typed, or the span has that tag, with the value if one is typed."""
    key, value = "${tag:percentencode}", "${tag_value:regex}"
    tag = f'span."react.tag.{key}"'
    return f"(`{key}` = `` || {tag} =~ `{value}` || (`{value}` = `` && {tag} =~ `.*`))"


def all_of(*conditions: str) -> str:
    return "{ " + "\n  && ".join(conditions) + " }"


def all_of_long(first: list[str], rest: list[str]) -> str:
    """`all_of`, with enough spaces after `first` that `rest` lies beyond the query's first 1,024 bytes.

    Tempo reads a query 1,024 bytes at a time, and fails if a read ends at the start of an attribute's name
    (grafana/tempo issue 3513). Typed text moves the names, so the first read must end among spaces.
    """
    shortest = len(re.sub(r"\$\{.*?\}", "", all_of(*first)).removesuffix(" }"))
    return all_of(*first[:-1], first[-1] + " " * (TEMPO_READ_BYTES - shortest), *rest)


def turns() -> Dashboard:
    variables = [
        text_box("conversation", "Conversation", "A conversation id."),
        text_box("user", "User", "A user's id."),
        text_box("tag", "Tag", "A tag's key, such as tenant."),
        text_box("tag_value", "Tag value", "That tag's value. Empty for any."),
        text_box("run", "Run", "A run id, or the start of one."),
        text_box("tool", "Tool", "A tool's name."),
        text_box("text", "Text", "Words in the thought, action, observation or answer, in any case."),
        menu(
            "flag", "Flag", ["all", "flagged", *sorted(live_rules())], "A flag of your own can be typed in."
        ),
        menu("verdict", "Permissions", ["all", *VERDICTS], "The permission verdict."),
        text_box("prompt", "Prompt hash", "A prompt hash, or the start of one."),
    ]
    verdict, flag = "${verdict:percentencode}", "${flag:percentencode}"
    shared = [
        CHOSEN_SPANS,
        typed("conversation", "{}", "gen_ai.conversation.id"),
        typed("run", "{}.*", "react.run.id"),
        has_typed_tag(),
        f"(`{verdict}` = `all` || span.react.permissions.verdict = `{verdict}`)",
    ]
    texts = ["react.thought", "react.action.input", "react.observation.text", "react.answer"]
    turn_filters = [
        'span.gen_ai.operation.name = "react"',
        *shared,
        typed("user", "{}", "user.id"),
        typed("tool", "{}", "react.action.name"),
        typed("prompt", "{}.*", "react.prompt.hash"),
        f"(`{flag}` = `all` || (`{flag}` = `flagged` && span.react.flagged = true)"
        f' || span."react.flag.{flag}" = true)',
    ]
    turn_search = all_of_long(turn_filters, [typed("text", "(?is).*{}.*", *texts)])
    turn_columns = {
        "react.run.id": "Run",
        "user.id": "User",
        "react.turn.index": "Turn",
        "react.thought": "Thought",
        "react.action.name": "Action",
        "react.action.input": "Input",
        "react.observation.text": "Observation",
        "react.answer": "Answer",
        "react.turn.outcome": "Outcome",
        "react.permissions.verdict": "Permissions",
        "react.flagged": "Flagged",
    }
    call_search = all_of(
        'span.gen_ai.operation.name = "execute_tool"', *shared, typed("tool", "{}", "gen_ai.tool.name")
    )
    call_columns = {
        "react.run.id": "Run",
        "gen_ai.agent.name": "Agent",
        "gen_ai.tool.name": "Tool",
        "react.tool.version": "Version",
        "react.permissions.verdict": "Permissions",
        "react.approval.decision": "Approval",
        "react.approval.by": "By",
        "error.type": "Error",
    }
    panels = [
        spans("Turns", turn_search, turn_columns, height=18, note="Tool matches a turn's first action."),
        spans(
            "Tool calls",
            call_search,
            call_columns,
            height=10,
            note="Every call, parallel ones too. User, Text, Flag and Prompt hash do not apply here.",
        ),
    ]
    return page("turns", "Turn search and audit", variables, panels)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for build in (overview, latency, cost, turns):
        text = json.dumps(build(), cls=JSONEncoder, indent=2, sort_keys=True)
        (folder / f"{build.__name__}.json").write_text(text + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "dashboards")
