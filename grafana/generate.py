"""Writes the four dashboards into grafana/dashboards, or into the folder given. Run `make dashboards`."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import Dashboard
from panels import bars, breakdown, distribution, menu, number, page, percentiles, ranking, spans, text_box
from promql import AGENT, MODEL, PROMPT, SERVICE, STEP, TOOL, or_zero, percentile, total

from turnspan._checks.rules import live_rules

RUNS = "react_runs_total"
TURNS = "react_turns_total"
COST = "react_cost_usd_total"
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
FAILED = 'error_type!=""'
DOLLARS = "currencyUSD"

VERDICTS = ["missing", "excess", "ok", "unknown"]

CHOSEN_SPANS = "resource.service.name =~ `${service:regex}` && span.gen_ai.agent.name =~ `${agent:regex}`"


def overview() -> Dashboard:
    def counts(title: str, metric: str, labels: dict[str, str], column: str, where: str = ""):
        query = total(metric, by=", ".join(labels), where=where)
        return breakdown(title, labels, {column: (f"{query} > 0", "short")}, width=8)

    calls = f"{CALL_DURATION}_count"
    panels = [
        number("Runs", or_zero(total(RUNS))),
        number("Runs with no answer", or_zero(total(RUNS, where='react_run_outcome!="final"'))),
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


def latency() -> Dashboard:
    def slowest(title: str, histogram: str, label: str, column: str):
        values = {f"p{percent}": (percentile(percent, histogram, by=label), "s") for percent in (50, 95, 99)}
        return breakdown(title, {label: column}, values, width=8)

    waiting = {"model": total(f"{CALL_DURATION}_sum", STEP), "tools": total(f"{TOOL_DURATION}_sum", STEP)}
    panels = [
        percentiles("Run duration", RUN_DURATION),
        percentiles("Turn duration", TURN_DURATION),
        percentiles("Model call duration", CALL_DURATION),
        percentiles("Tool call duration", TOOL_DURATION),
        percentiles("Time to first chunk", FIRST_CHUNK),
        bars("Model time against tool time", waiting, "s").description(
            "A model call made inside a tool counts under both."
        ),
        slowest("Runs by agent", RUN_DURATION, AGENT, "Agent"),
        slowest("Calls by model", CALL_DURATION, MODEL, "Model"),
        slowest("Calls by tool", TOOL_DURATION, TOOL, "Tool"),
    ]
    return page("latency", "Agent latency", [], panels)


def cost() -> Dashboard:
    def spend(title: str, label: str, column: str):
        tokens_in = total(TOKENS, by=label, where=INPUT)
        values = {
            "Cost": (f"{total(COST, by=label)} > 0", DOLLARS),
            "Input tokens": (f"{tokens_in} > 0", "short"),
            "Output tokens": (f"{total(TOKENS, by=label, where=OUTPUT)} > 0", "short"),
            "Cache share": (f"{total(CACHED_TOKENS, by=label)} / ({tokens_in} > 0)", "percentunit"),
        }
        return breakdown(title, {label: column}, values)

    costliest = (
        f"{{ span.react.run.cost_usd > 0.0 && {CHOSEN_SPANS} }}\n"
        "| max_over_time(span.react.run.cost_usd) by (span.react.run.id) | topk(10)"
    )
    tokens_in = total(TOKENS, where=INPUT)
    panels = [
        number("Cost", total(COST), DOLLARS, note="Unpriced calls are not in it."),
        number("Mean cost of a run", f"{total(COST)} / ({total(RUNS)} > 0)", DOLLARS),
        number("Input tokens", tokens_in),
        number("Output tokens", total(TOKENS, where=OUTPUT)),
        number(
            "Cache share",
            f"{or_zero(total(CACHED_TOKENS))} / ({tokens_in} > 0)",
            "percentunit",
            note="Input tokens that the provider read from its cache.",
        ),
        number(
            "Unpriced calls",
            or_zero(total(UNPRICED_CALLS)),
            note="Calls whose cost is unknown. The `prices` setting gives a model a price.",
        ),
        bars("Cost over time", {f"{{{{{AGENT}}}}}": total(COST, STEP, by=AGENT)}, DOLLARS),
        bars("Tokens over time", {"{{gen_ai_token_type}}": total(TOKENS, STEP, by="gen_ai_token_type")}),
        spend("By agent", AGENT, "Agent"),
        spend("By model", MODEL, "Model"),
        spend("By prompt hash", PROMPT, "Prompt hash").span(24),
        ranking(
            "Costliest runs",
            costliest,
            DOLLARS,
            link="/d/turnspan-turns?var-run=${__series.name}&${__url_time_range}",
            note="The ten costliest runs in Tempo, by run id. A bar opens that run's turns.",
        ),
        breakdown(
            "Unpriced calls by model",
            {MODEL: "Model"},
            {"Calls": (f"{total(UNPRICED_CALLS, by=MODEL)} > 0", "short")},
        ),
    ]
    return page("cost", "Agent cost and tokens", [], panels)


def typed(variable: str, pattern: str, *attributes: str) -> str:
    """True if the box is empty, or an attribute matches `pattern` with the box's text for `{}`.

    The first test is needed because even `.*` fails on a span that lacks the attribute.
    """
    text = f"${{{variable}:regex}}"
    matches = [f"span.{attribute} =~ `{pattern.format(text)}`" for attribute in attributes]
    return f"(`{text}` = `` || {' || '.join(matches)})"


def all_of(*conditions: str) -> str:
    return "{ " + "\n  && ".join(conditions) + " }"


def turns() -> Dashboard:
    variables = [
        text_box("conversation", "Conversation", "A conversation id."),
        text_box("run", "Run", "A run id, or the start of one."),
        text_box("tool", "Tool", "A tool's name."),
        text_box("text", "Text", "Words in the thought, action, observation or answer, in any case."),
        menu(
            "flag", "Flag", ["all", "flagged", *sorted(live_rules())], "A flag of your own can be typed in."
        ),
        menu("verdict", "Permissions", ["all", *VERDICTS], "The permission verdict."),
        text_box("prompt", "Prompt hash", "A prompt hash, or the start of one."),
    ]
    shared = [
        CHOSEN_SPANS,
        typed("conversation", "{}", "gen_ai.conversation.id"),
        typed("run", "{}.*", "react.run.id"),
        "(`$verdict` = `all` || span.react.permissions.verdict = `$verdict`)",
    ]
    texts = ["react.thought", "react.action.input", "react.observation.text", "react.answer"]
    turn_search = all_of(
        'span.gen_ai.operation.name = "react"',
        *shared,
        typed("tool", "{}", "react.action.name"),
        typed("text", "(?is).*{}.*", *texts),
        typed("prompt", "{}.*", "react.prompt.hash"),
        "(`$flag` = `all` || (`$flag` = `flagged` && span.react.flagged = true)"
        ' || span."react.flag.$flag" = true)',
    )
    turn_columns = {
        "react.run.id": "Run",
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
            note="Every call, parallel ones too. Text, Flag and Prompt hash do not apply here.",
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
