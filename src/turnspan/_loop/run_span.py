"""Ending a run: its outcome, its totals, its span and its metrics."""

from typing import TYPE_CHECKING, Any

from turnspan._errors import Blocked
from turnspan._faults import contained
from turnspan._grammar import has_labels
from turnspan._loop.failures import mark_failed, mark_raised, write_refusal
from turnspan._model import names
from turnspan._text.sanitizer import WITHHELD

if TYPE_CHECKING:
    from turnspan._loop.run import Run


def close_run(
    run: "Run", now: int, reason: str, result: Any, outcome: str | None, error: BaseException | None
) -> None:
    last = run.last_turn
    if outcome == "cancelled" and isinstance(error, GeneratorExit) and last is not None and last.concluded:
        outcome = None  # the caller had its answer, and read no further
    outcome = outcome or _outcome(run, reason, error)
    if run.inferred and outcome == "final":
        reason = "returned"  # the wait was only to be sure that this was its answer
    with contained("ending a run"):
        if run.is_watched:
            _write(run, now, reason, result, outcome, error)
    data = run.recorder.end(run.span, run.last_turn_end or now if run.inferred else now)
    run.recorder.publish("end", [data, *run.strays])
    if (metrics := run.metrics) is not None:
        labels = (run.agent_label, (names.RUN_OUTCOME, outcome))
        metrics.count(names.METRIC_RUNS, labels)
        metrics.record(names.METRIC_RUN_DURATION, labels, (data.end - data.start) / 1e9, run.span)
        metrics.record(names.METRIC_RUN_TURNS, labels[:1], run.turns, run.span)


def _outcome(run: "Run", reason: str, control_flow: BaseException | None) -> str:
    last = run.last_turn
    returned = reason == "returned" and not run.inferred and control_flow is None
    if last is None or last.facts.outcome is None:
        return "final" if returned else "unfinished"
    if last.facts.outcome in ("error", "cancelled"):
        return last.facts.outcome
    if last.facts.outcome == "blocked" and (not last.steps or not returned):
        return "blocked"
    return "final" if last.concluded else "unfinished"


def _write(run: "Run", now: int, reason: str, result: Any, outcome: str, error: BaseException | None) -> None:
    data, totals, last = run.span.data, run.totals, run.last_turn
    attributes = data.attributes
    attributes[names.RUN_TURNS] = run.turns
    attributes[names.RUN_OUTCOME] = outcome
    attributes[names.RUN_END_REASON] = reason
    totals.write(attributes, names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS, names.RUN_COST)
    attributes[names.RUN_CALLS_WITHOUT_USAGE] = totals.calls_without_usage
    attributes[names.RUN_CALLS_WITHOUT_PRICE] = totals.calls_without_price
    if (prompt := run.first_prompt) is not None:
        attributes[names.PROMPT_HASH], attributes[names.PROMPT_SOURCE] = prompt.hash, prompt.source
    if run.recorder.chain_head is not None:
        attributes[names.CHAIN_HASH] = run.recorder.chain_head
    for flag in sorted(run.flags):
        attributes[names.FLAG_PREFIX + flag] = attributes[names.FLAGGED] = True
    is_unchecked = run.inferred and outcome == "final" and last is not None and not last.is_checked
    if is_unchecked and any(guard.check_answer and owner is run for guard, owner in run.guards):
        run.unmeasured.add("check_answer")
    if run.unmeasured:
        attributes[names.GUARD_UNMEASURED] = tuple(sorted(run.unmeasured))
    attributes.update(run.scores)
    if outcome == "final" and "answer" in run.kinds:
        answer = _answer(run, result)
        if answer is not None:
            data.content[names.ANSWER] = run.sanitizer.text(answer)
    refusal = error if isinstance(error, Blocked) else last and last.refusal
    if outcome == "blocked" and isinstance(refusal, Blocked):
        write_refusal(run, data, refusal)
        mark_failed(data, type(refusal).__name__, str(attributes[names.GUARD_REASON]), run.sanitizer)
    elif outcome == "error" and error is not None:
        mark_raised(data, error, now, run.sanitizer, with_text=run.shows_all_text)
    elif outcome == "error" and last is not None and last.failure is not None:
        mark_failed(data, *last.failure, run.sanitizer)


def _answer(run: "Run", result: Any) -> str | None:
    """The last turn's, unless that was mere prose that the agent did not return, as a critic's is."""
    last = run.last_turn
    if last is not None and (said := last.facts.answer) is not None:
        is_another = (
            type(result) is str and last.is_prose and said.strip() not in result and result not in said
        )
        if not (is_another and run.turns > 1):
            return said if last.may_show_answer else WITHHELD
    if type(result) is not str:
        return None
    return result if "thought" in run.kinds or not has_labels(result) else WITHHELD
