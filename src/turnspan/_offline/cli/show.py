"""`turnspan show`"""

import argparse
import dataclasses
from typing import Any

from turnspan._base.errors import UsageError
from turnspan._model import names
from turnspan._model.actions import RecordedAction
from turnspan._model.entries import Event, SpanData
from turnspan._model.recorded import PendingCalls, RecordedRun, RecordedTurn, cached_tokens_of
from turnspan._offline.cli import options
from turnspan._offline.journal.questions import question_of
from turnspan._offline.journal.reader import Journal
from turnspan._offline.printing.tables import iso_time, print_json
from turnspan._offline.printing.transcript import Field, transcript
from turnspan._offline.profile.charges import charges_of
from turnspan._offline.profile.words import CAUSES
from turnspan._text.terminal import counted, dollars, harmless


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help=f"{options.RUN_HELP} (default: last)")
    parser.add_argument("--turn", type=int, metavar="N", help="only this turn")
    parser.add_argument("--full", action="store_true", help="cut no text, and add every model and tool call")
    parser.add_argument(
        "--hash", metavar="SHA256", help="print the observation or prompt whose hash starts so, not a run"
    )
    options.add_journal(parser)
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.hash is not None and (arguments.run or arguments.turn is not None):
        raise UsageError("--hash finds a text in the whole journal, so it takes no run and no --turn")
    with options.open_journal(arguments) as journal:
        if arguments.hash is not None:
            _show_text(journal, arguments)
            return 0
        run = journal.run("last" if arguments.run is None else arguments.run)
    turns = [turn for turn in run.turns if arguments.turn in (None, turn.index)]
    pending = [group for group in run.pending if arguments.turn in (None, group.turn)]
    if arguments.turn is not None and not turns and not pending:
        raise UsageError(
            f"run {run.id} has no turn {arguments.turn}; it has {counted(len(run.turns), 'turn')}"
        )
    if arguments.json:
        print_json(_run_json(run, turns, pending))
    else:
        for line in transcript(run, turns, pending, _miss_fields(run), full=arguments.full):
            print(line)
    return 0


def _miss_fields(run: RecordedRun) -> dict[int | None, list[Field]]:
    """Return the lines that explain the run's cache misses, by turn."""
    fields: dict[int | None, list[Field]] = {}
    for call in charges_of(run):
        if miss := call.charge.miss:
            cost = "" if miss.wasted_usd is None else f", {dollars(miss.wasted_usd)} more"
            said = f"{miss.tokens} tokens{cost}: {CAUSES[miss.cause]}"
            fields.setdefault(call.turn, []).extend([("cache miss", said), ("· detail", call.detail)])
    return fields


def _show_text(journal: Journal, arguments: argparse.Namespace) -> None:
    digest = journal.full_hash(arguments.hash)
    text = journal.text(digest)
    if text is None:
        raise UsageError(f"the text stored as {digest} was changed; `turnspan verify` says where")
    if arguments.json:
        print_json({"sha256": digest, "text": text})
    else:
        print(harmless(text))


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


def _action_json(action: RecordedAction) -> dict[str, Any]:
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
        "inner_calls": [_action_json(inner) for inner in action.inner_calls],
    }


def _turn_json(run: RecordedRun, turn: RecordedTurn) -> dict[str, Any]:
    return {
        "turn": turn.index,
        **_span_json(turn.span),
        "cached_tokens": cached_tokens_of(turn.children),
        "actions": [_action_json(action) for action in turn.actions],
        "state_changes": turn.state_changes,
        "evaluations": [_event_json(verdict) for verdict in run.evaluations_of(turn)],
        "calls": [_span_json(child) for child in turn.children],
    }


def _pending_json(group: PendingCalls) -> dict[str, Any]:
    return {
        "turn": group.turn,
        "turn_ended": group.turn_ended,
        "actions": [_action_json(call) for call in group.calls],
        "calls": [_span_json(call.span) for call in group.with_inner_calls() if call.span],
    }


def _run_json(run: RecordedRun, turns: list[RecordedTurn], pending: list[PendingCalls]) -> dict[str, Any]:
    process = run.process and dataclasses.asdict(run.process) | {"content": sorted(run.process.content)}
    return {
        "run_id": run.id,
        "trace_id": f"{run.span.trace_id:032x}",
        "whole": run.whole,
        "question": question_of(run),
        "imported_from": run.imported_from,
        "cut_texts": run.cut_texts,
        **_span_json(run.span),
        "cached_tokens": cached_tokens_of(run.spans()),
        "prompts": run.prompts,
        "process": process,
        "turns": [_turn_json(run, turn) for turn in turns],
        "calls": [_span_json(span) for span in run.loose],
        "pending": [_pending_json(group) for group in pending],
    }
