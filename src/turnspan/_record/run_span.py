"""Writing a run that has ended: its outcome, its totals, its span and its metrics."""

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained
from turnspan._model import names
from turnspan._model.records import text_message
from turnspan._model.values import WITHHELD
from turnspan._read.grammar import has_labels
from turnspan._record.records import RunEnded
from turnspan._record.status import mark_failed, mark_raised, mark_refused
from turnspan._record.turn_span import shown_answer, write_totals
from turnspan._record.writer import RunWriter
from turnspan._turns.inputs import Refusal
from turnspan._turns.turn import Turn


def write_run(writer: RunWriter, run: RunEnded) -> None:
    """End a run's span, hand it to the sinks, and count the run in the metrics."""
    ending = run.ending
    with contained("ending a run"):
        if task := writer.task():
            writer.span.data.content[names.INPUT_MESSAGES] = [text_message("user", task)]
        if writer.capture.is_watched:
            _write_summary(writer, run)
            if ending.outcome == "final" and "answer" in writer.capture.kinds:
                _write_answer(writer, ending.last_turn, run.result)
        _write_status(writer, run)
    data = writer.tracer.end(writer.span, ending.at)
    writer.tracer.publish("end", [data, *writer.unattached_spans])
    if (metrics := writer.metrics) is not None:
        labels = (writer.agent_label, (names.RUN_OUTCOME, ending.outcome), *writer.tag_labels)
        metrics.count(names.METRIC_RUNS, labels)
        error_type = data.attributes.get(names.ERROR_TYPE)
        timed = labels if error_type is None else (*labels, (names.ERROR_TYPE, str(error_type)))
        metrics.record(names.METRIC_RUN_DURATION, timed, (data.end - data.start) / 1e9, writer.span)
        metrics.record(names.METRIC_RUN_TURNS, labels[:1], run.turn_count, writer.span)


def _write_summary(writer: RunWriter, run: RunEnded) -> None:
    attributes, totals, ending = writer.span.data.attributes, run.totals, run.ending
    attributes[names.RUN_TURNS] = run.turn_count
    attributes[names.RUN_OUTCOME] = ending.outcome
    attributes[names.RUN_END_REASON] = ending.reason
    write_totals(attributes, totals, names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS, names.RUN_COST)
    if run.total_cost is not None:
        attributes[names.RUN_TOTAL_COST] = run.total_cost
    attributes[names.RUN_CALLS_WITHOUT_USAGE] = totals.calls_without_usage
    attributes[names.RUN_CALLS_WITHOUT_PRICE] = totals.calls_without_price
    attributes[names.RUN_MODEL_SECONDS] = round(writer.model_time.seconds, 6)
    attributes[names.RUN_TOOL_SECONDS] = round(writer.tool_time.seconds, 6)
    if (prompt := run.first_prompt) is not None:
        attributes[names.PROMPT_HASH] = writer.hashed_prompt(prompt).hash
        attributes[names.PROMPT_SOURCE] = prompt.source
    if writer.tracer.chain_head is not None:
        attributes[names.CHAIN_HASH] = writer.tracer.chain_head
    for flag in sorted(writer.flags):
        attributes[names.FLAG_PREFIX + flag] = attributes[names.FLAGGED] = True
    if unenforced := set[str]().union(*run.unenforced):
        attributes[names.GUARD_UNMEASURED] = tuple(sorted(unenforced))
    attributes.update(writer.scores)


def _write_answer(writer: RunWriter, last: Turn | None, result: str | None) -> None:
    """Record the last turn's answer, unless it is prose that the agent did not return, like a critic's."""
    answer = None
    if last is not None and (said := last.facts.answer) is not None:
        is_another = (
            result is not None and last.is_prose and said.strip() not in result and result not in said
        )
        if not (is_another and (last.facts.index > 1 or last.side_requests)):
            answer = shown_answer(writer, last, said)
    if answer is None and result is not None:
        answer = result if "thought" in writer.capture.kinds or not has_labels(result) else WITHHELD
    if answer is None:
        return
    content = writer.span.data.content
    content[names.ANSWER] = text = writer.sanitizer.text(answer)
    if "messages" in writer.capture.kinds:
        content[names.OUTPUT_MESSAGES] = [text_message("assistant", text) | {"finish_reason": "stop"}]


def _write_status(writer: RunWriter, run: RunEnded) -> None:
    ending, error = run.ending, run.error
    data, last = writer.span.data, ending.last_turn
    refusal = Refusal.of(error) if isinstance(error, Blocked) else None if last is None else last.refusal
    if ending.outcome == "blocked" and refusal is not None:
        mark_refused(writer, data, refusal)
    elif ending.outcome == "error" and error is not None:
        mark_raised(data, error, run.at, writer.sanitizer, with_text=writer.capture.shows_all_text)
    elif ending.outcome == "error" and last is not None and last.failure is not None:
        mark_failed(data, *last.failure, writer.sanitizer)
