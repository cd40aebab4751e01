"""Writing a run that has ended: its outcome, its totals, its span and its metrics."""

from typing import Any

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained
from turnspan._model import names
from turnspan._model.values import WITHHELD
from turnspan._read.grammar import has_labels
from turnspan._record.status import mark_failed, mark_raised, mark_refused
from turnspan._record.turn_span import shown_answer
from turnspan._record.usage import write_totals
from turnspan._record.writer import RunWriter
from turnspan._turns.outputs import Ending
from turnspan._turns.run_state import RunState
from turnspan._turns.turn import Turn


def write_run(
    writer: RunWriter,
    state: RunState,
    ending: Ending,
    now: int,
    result: Any,
    error: BaseException | None,
    unmeasured: list[str],
) -> None:
    """End a run's span. `result` is what the agent returned, and `unmeasured` the rules not enforced."""
    with contained("ending a run"):
        if writer.capture.is_watched:
            _write_summary(writer, state, ending, unmeasured)
            if ending.outcome == "final" and "answer" in writer.capture.kinds:
                _write_answer(writer, ending.last_turn, result)
        _write_status(writer, ending, now, error)
    data = writer.recorder.end(writer.span, ending.at)
    writer.recorder.publish("end", [data, *writer.unattached_spans])
    if (metrics := writer.metrics) is not None:
        labels = (writer.agent_label, (names.RUN_OUTCOME, ending.outcome), *writer.tag_labels)
        metrics.count(names.METRIC_RUNS, labels)
        error_type = data.attributes.get(names.ERROR_TYPE)
        timed = labels if error_type is None else (*labels, (names.ERROR_TYPE, str(error_type)))
        metrics.record(names.METRIC_RUN_DURATION, timed, (data.end - data.start) / 1e9, writer.span)
        metrics.record(names.METRIC_RUN_TURNS, labels[:1], state.turn_count, writer.span)


def _write_summary(writer: RunWriter, state: RunState, ending: Ending, unmeasured: list[str]) -> None:
    attributes, totals = writer.span.data.attributes, state.totals
    attributes[names.RUN_TURNS] = state.turn_count
    attributes[names.RUN_OUTCOME] = ending.outcome
    attributes[names.RUN_END_REASON] = ending.reason
    write_totals(attributes, totals, names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS, names.RUN_COST)
    attributes[names.RUN_CALLS_WITHOUT_USAGE] = totals.calls_without_usage
    attributes[names.RUN_CALLS_WITHOUT_PRICE] = totals.calls_without_price
    if (prompt := state.prompts.first) is not None:
        attributes[names.PROMPT_HASH] = writer.hashed_prompt(prompt).hash
        attributes[names.PROMPT_SOURCE] = prompt.source
    if writer.recorder.chain_head is not None:
        attributes[names.CHAIN_HASH] = writer.recorder.chain_head
    for flag in sorted(writer.flags):
        attributes[names.FLAG_PREFIX + flag] = attributes[names.FLAGGED] = True
    if unmeasured:
        attributes[names.GUARD_UNMEASURED] = tuple(unmeasured)
    attributes.update(writer.scores)


def _write_answer(writer: RunWriter, last: Turn | None, result: Any) -> None:
    """Record the last turn's answer, unless it is prose that the agent did not return, like a critic's."""
    answer = None
    if last is not None and (said := last.facts.answer) is not None:
        is_another = (
            type(result) is str and last.is_prose and said.strip() not in result and result not in said
        )
        if not (is_another and (last.facts.index > 1 or last.side_requests)):
            answer = shown_answer(writer, last, said)
    if answer is None and type(result) is str:
        answer = result if "thought" in writer.capture.kinds or not has_labels(result) else WITHHELD
    if answer is not None:
        writer.span.data.content[names.ANSWER] = writer.sanitizer.text(answer)


def _write_status(writer: RunWriter, ending: Ending, now: int, error: BaseException | None) -> None:
    data, last = writer.span.data, ending.last_turn
    refusal = error if isinstance(error, Blocked) else last and last.refusal
    if ending.outcome == "blocked" and isinstance(refusal, Blocked):
        mark_refused(writer, data, refusal)
    elif ending.outcome == "error" and error is not None:
        mark_raised(data, error, now, writer.sanitizer, with_text=writer.capture.shows_all_text)
    elif ending.outcome == "error" and last is not None and last.failure is not None:
        mark_failed(data, *last.failure, writer.sanitizer)
