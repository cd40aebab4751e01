"""Ending a turn: its flags, its span and its metrics."""

from turnspan._checks import permissions
from turnspan._faults import contained, report
from turnspan._loop.actions import Step
from turnspan._loop.failures import STATUS_BYTES, mark_failed, write_refusal
from turnspan._loop.observations import says_the_same
from turnspan._loop.tool_spans import end_inferred, input_text
from turnspan._loop.turn import Turn
from turnspan._model import names
from turnspan._model.entries import Event, SpanData
from turnspan._model.facts import signals
from turnspan._model.hashing import sha256
from turnspan._text.fit import byte_length, cut
from turnspan._text.messages import TURN_KINDS
from turnspan._text.sanitizer import WITHHELD

_MOST_ACTION_NAMES = 64
_MOST_FLAGS = 32


def close_turn(turn: Turn, now: int, *, is_last: bool) -> None:
    if turn.closed:
        return
    run, facts, data = turn.run, turn.facts, turn.span.data
    turn.closed = True
    end = turn.sealed_at or now
    try:
        turn.conclude(is_last=is_last)
        if turn.refusal is not None:
            facts.outcome = "blocked"
        elif turn.interrupted is not None:
            facts.outcome = turn.interrupted
        for step in turn.steps:
            if not run.settings.content >= TURN_KINDS:
                _withhold_quotations(step, run.settings.content)
            if step.execution is None and (step.observation is not None or step.early or step.answered):
                turn.children.append(end_inferred(turn, step, end))
        if not turn.explicit and (turn.concluded or (is_last and run.inferred)):
            # Waiting for the user's next question, or for a timeout, is no part of the turn.
            end = max([turn.replied_at, *(child.end for child in turn.children)])
        _flag(turn, data, end)
        if run.is_watched:
            _write(turn, data)
    except Exception as error:
        report("ending a turn", error)
    run.recorder.end(turn.span, end, chained=run.is_watched)
    run.recorder.publish("turn", [data, *turn.children])
    run.last_turn_end = data.end
    if (metrics := run.metrics) is not None:
        seconds = (data.end - data.start) / 1e9
        metrics.record(names.METRIC_TURN_DURATION, (run.agent_label,), seconds, turn.span)
        metrics.count(names.METRIC_TURNS, (run.agent_label, (names.TURN_OUTCOME, facts.outcome)))
    for step in turn.steps:
        step.execution = None  # the only cycle, so the turn's text is freed at once


def _withhold_quotations(step: Step, allowed: frozenset[str]) -> None:
    step.name = step.label(allowed)
    # These name the keys of the value.
    step.bad_arguments = step.bad_arguments and "the arguments do not fit"
    step.bad_result = step.bad_result and "the result does not fit"


def _flag(turn: Turn, data: SpanData, end: int) -> None:
    run = turn.run
    fired = run.checker.check(turn.facts)
    for name, rule in run.settings.rules.items():
        with contained(f"the rule {name}"):
            if finding := rule(turn.facts):
                reason = finding if isinstance(finding, str) else f"the rule {name} fired"
                fired[name] = reason if run.shows_all_text else WITHHELD
    for name, reason in list(fired.items())[:_MOST_FLAGS]:
        data.attributes[names.FLAG_PREFIX + name] = data.attributes[names.FLAGGED] = True
        run.flags.add(name)
        if run.is_watched:
            said = cut(run.sanitizer.text(reason), STATUS_BYTES)
            data.events.append(Event(names.FLAG_EVENT, end, {names.FLAG_NAME: name, names.FLAG_REASON: said}))
        if run.metrics is not None:
            run.metrics.count(names.METRIC_FLAGS, (run.agent_label, (names.FLAG_NAME, name)))


def _write(turn: Turn, data: SpanData) -> None:
    run, facts = turn.run, turn.facts
    attributes, content, sanitizer, kinds = data.attributes, data.content, run.sanitizer, run.kinds
    if facts.outcome is not None:
        attributes[names.TURN_OUTCOME] = facts.outcome
    turn.sum.write(attributes, names.TURN_INPUT_TOKENS, names.TURN_OUTPUT_TOKENS, names.TURN_COST)
    if turn.model is not None:
        attributes[names.REQUEST_MODEL] = turn.model
    if (prompt := turn.prompt or run.prompt) is not None:
        attributes[names.PROMPT_HASH], attributes[names.PROMPT_SOURCE] = prompt.hash, prompt.source
        if prompt.hash != run.stored_prompt and "messages" in kinds and run.has_journal:
            run.stored_prompt = prompt.hash
            if prompt.source != "first_message" or run.shows_all_text:
                data.evidence["prompt"] = prompt.text
    if turn.offer is not None:
        attributes[names.TOOLS_HASH] = turn.offer.hash
    if facts.thought and "thought" in kinds:
        content[names.THOUGHT] = sanitizer.text(facts.thought)
    if facts.answer is not None and "answer" in kinds:
        content[names.ANSWER] = sanitizer.text(facts.answer) if turn.may_show_answer else WITHHELD
    if turn.steps:
        _write_actions(turn, data)
    elif turn.complaint is not None:
        _write_observation(turn, data, turn.complaint)
        if turn.replied and not kinds >= TURN_KINDS:
            content.pop(names.OBSERVATION, None)  # a parser's error quotes the reply
    _write_permissions(turn, data)
    attributes.update(turn.approval)
    if turn.state_before is not None:
        content[names.STATE_BEFORE] = turn.state_before
    if turn.state_after is not None:
        content[names.STATE_AFTER] = turn.state_after
    if run.has_journal and (found := signals(facts)):
        data.evidence["signals"] = sanitizer.value(found)
    if turn.refusal is not None:
        write_refusal(run, data, turn.refusal)
        mark_failed(data, type(turn.refusal).__name__, str(attributes[names.GUARD_REASON]), sanitizer)
    elif turn.failure is not None and facts.outcome == "error":
        mark_failed(data, *turn.failure, sanitizer)


def _write_actions(turn: Turn, data: SpanData) -> None:
    run, first = turn.run, turn.steps[0]
    data.attributes[names.ACTION_NAME] = name = run.sanitizer.name(first.name)
    if first.known:
        data.name = f"turn {name}"
    if len(turn.steps) > 1:
        listed = turn.steps[:_MOST_ACTION_NAMES]
        data.attributes[names.ACTION_NAMES] = tuple(run.sanitizer.name(step.name) for step in listed)
    if first.input is not None and "action" in run.kinds:
        data.content[names.ACTION_INPUT] = input_text(run, first)
    # A tool that raised returned nothing, so the loop's report of it is all there is.
    observation = first.shown if first.observation is None else first.observation
    if observation is None:
        return
    _write_observation(turn, data, observation)
    if first.shown is not None and "observation" in run.kinds:
        value = observation if first.execution is None else first.execution.value
        if not says_the_same(first.shown, observation, value):
            data.content[names.OBSERVATION_SHOWN] = run.sanitizer.text(first.shown)


def _write_observation(turn: Turn, data: SpanData, observation: str) -> None:
    text = turn.run.sanitizer.text(observation)
    data.attributes[names.OBSERVATION_SHA256] = sha256(text)
    data.attributes[names.OBSERVATION_BYTES] = byte_length(text)
    if "observation" in turn.run.kinds:
        data.content[names.OBSERVATION] = text


def _write_permissions(turn: Turn, data: SpanData) -> None:
    run, held = turn.run, turn.permissions
    # A callable is asked only for an action, since it may be costly or stateful.
    if run.grants and held == permissions.UNKNOWN and (turn.steps or not any(map(callable, run.grants))):
        held = permissions.Permissions(None, permissions.granted(run.grants))
    held.write(data.attributes, run.sanitizer.name)
    if turn.steps or held.required is not None:
        data.attributes[names.PERMISSIONS_VERDICT] = held.verdict
