"""A run or a conversation as `show --json` gives it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from turnspan._base.errors import UsageError
from turnspan._model import names
from turnspan._model.actions import RecordedAction
from turnspan._model.entries import Event, SpanData
from turnspan._model.recorded import PendingCalls, RecordedTurn, cached_tokens_of
from turnspan._offline.conversation import Said
from turnspan._offline.journal.family import Node
from turnspan._offline.journal.questions import question_of
from turnspan._offline.journal.spending import NOTHING, Spending
from turnspan._offline.printing.tables import iso_time
from turnspan._offline.show.nesting import Nesting


def conversation_json(name: str, runs: Iterable[tuple[Nesting, list[list[Said]]]]) -> dict[str, Any]:
    """Return a conversation's runs, in which each turn has the messages that it was the first to send."""
    listed, spent = [], NOTHING
    for nesting, messages in runs:
        listed.append(run := run_json(nesting))
        spent += nesting.node.total
        for turn, sent in zip(run["turns"], messages, strict=True):
            turn["messages"] = [said._asdict() for said in sent]
    return {"conversation_id": name, **_total_json(spent), "runs": listed}


def run_json(nesting: Nesting, only_turn: int | None = None) -> dict[str, Any]:
    """Return a run. Each nested run is in the `nested_runs` of the action, turn or run that began it."""
    run = nesting.run
    process = run.process and dataclasses.asdict(run.process) | {"content": sorted(run.process.content)}
    return {
        "run_id": run.id,
        "trace_id": f"{run.span.trace_id:032x}",
        "parent_run_id": run.span.attributes.get(names.RUN_PARENT_ID),
        "replay_of": run.replay_of,
        "retests": nesting.journal.retests_of(run.id),
        "whole": run.whole,
        "problems": [dataclasses.asdict(problem) for problem in nesting.problems],
        "question": question_of(run),
        "imported_from": run.imported_from,
        "cut_texts": run.cut_texts,
        **_span_json(run.span),
        "cached_tokens": cached_tokens_of(run.spans()),
        **_total_json(nesting.node.total),
        "prompts": run.prompts,
        "process": process,
        "turns": [_turn_json(nesting, turn) for turn in run.turns if only_turn in (None, turn.index)],
        "calls": [_span_json(span) for span in run.loose],
        "pending": [_pending_json(nesting, each) for each in run.pending if only_turn in (None, each.turn)],
        "nested_runs": [_nested_json(nesting, node) for node in nesting.rest() if only_turn is None],
    }


def _total_json(spent: Spending) -> dict[str, Any]:
    """Return what a run spent with its nested runs."""
    is_partial = spent.tokens.is_partial or spent.cost.is_partial
    return {
        "total_tokens": spent.tokens.value,
        "total_cost_usd": spent.cost.value,
        "total_is_partial": is_partial,
    }


def _nested_json(caller: Nesting, node: Node) -> dict[str, Any]:
    try:
        return run_json(Nesting.load(caller.journal, node.run_id, caller.family))
    except UsageError as damage:
        return {"run_id": node.run_id, "whole": False, "error": str(damage)}


def _event_json(event: Event) -> dict[str, Any]:
    return {"name": event.name, "time": iso_time(event.time), "attributes": event.attributes}


def _span_json(span: SpanData) -> dict[str, Any]:
    return {
        "role": span.role,
        "name": span.name,
        "span_id": f"{span.span_id:016x}",
        "parent_id": f"{span.parent_id:016x}" if span.parent_id else None,
        "start": iso_time(span.start),
        "end": iso_time(span.end),
        "error": span.error,
        "attributes": span.attributes | span.content,
        "events": [_event_json(event) for event in span.events],
    }


def _action_json(nesting: Nesting, action: RecordedAction) -> dict[str, Any]:
    span = action.span
    attributes = span.attributes if span else {}
    is_timed = span and span.end and not attributes.get(names.INFERRED)
    return {
        "name": action.name,
        "input": action.input,
        "result": action.result,
        "seconds": (span.end - span.start) / 1e9 if span and is_timed else None,
        "error": span and span.error,
        "error_type": attributes.get(names.ERROR_TYPE),
        "span_id": span and f"{span.span_id:016x}",
        "inner_calls": [_action_json(nesting, inner) for inner in action.inner_calls],
        "nested_runs": [_nested_json(nesting, node) for node in nesting.begun_by([span])],
    }


def _turn_json(nesting: Nesting, turn: RecordedTurn) -> dict[str, Any]:
    return {
        "turn": turn.index,
        **_span_json(turn.span),
        "cached_tokens": cached_tokens_of(turn.children),
        "actions": [_action_json(nesting, action) for action in turn.actions],
        "nested_runs": [_nested_json(nesting, n) for n in nesting.begun_by([turn.span, *turn.children])],
        "state_changes": turn.state_changes,
        "evaluations": [_event_json(verdict) for verdict in nesting.run.evaluations_of(turn)],
        "calls": [_span_json(child) for child in turn.children],
    }


def _pending_json(nesting: Nesting, group: PendingCalls) -> dict[str, Any]:
    return {
        "turn": group.turn,
        "turn_ended": group.turn_ended,
        "actions": [_action_json(nesting, call) for call in group.calls],
        "calls": [_span_json(call.span) for call in group.with_inner_calls() if call.span],
    }
