"""Writing a closed turn: its flags, its span and its metrics."""

from collections.abc import Sequence
from typing import cast

from turnspan._base.faults import contained
from turnspan._checks import permissions
from turnspan._checks.permissions import Grant
from turnspan._model import evidence, names
from turnspan._model.actions import MOST_ACTION_NAMES
from turnspan._model.entries import Attributes, Event, SpanData
from turnspan._model.facts import EMPTY_OBSERVATIONS, signals
from turnspan._model.hashing import sha256
from turnspan._model.values import WITHHELD
from turnspan._read import grammar
from turnspan._record.records import TurnClosed
from turnspan._record.status import STATUS_BYTES, mark_failed, mark_refused, write_approval
from turnspan._record.tool_span import (
    end_wrapped_tool,
    input_text,
    write_inferred_tool,
    write_provider_call,
    write_unused_wrappers,
)
from turnspan._record.writer import RunWriter
from turnspan._text.fit import byte_length, cut
from turnspan._text.messages import TURN_KINDS
from turnspan._turns.actions import Action, says_the_same
from turnspan._turns.turn import Totals, Turn

_MOST_FLAGS = 32


def write_turn(writer: RunWriter, closed: TurnClosed) -> None:
    """End a turn's span, and hand it to the sinks with the spans under it."""
    turn, grants = closed
    spans, end = writer.spans_of(turn), turn.end or turn.start
    data = spans.span.data
    with contained("ending a turn"):
        while spans.undecided:
            end_wrapped_tool(writer, spans.undecided.pop(0))
        for call in cast("list[Action]", turn.facts.provider_calls):
            write_provider_call(writer, turn, call)
        for action in turn.actions:
            if action.is_inferred:
                write_inferred_tool(writer, turn, action)
        _write_flags(writer, turn, data, end)
        if writer.capture.is_watched:
            _write_setup(writer, turn, data)
            _write_exchange(writer, turn, data)
            _write_permissions(writer, turn, data, grants if spans.grants is None else spans.grants)
            _write_state_and_status(writer, turn, data)
    children, spans.finished = spans.finished or [], None
    writer.tracer.end(spans.span, end, chained=writer.capture.is_watched)
    writer.tracer.publish("turn", [data, *children])
    if (metrics := writer.metrics) is not None:
        seconds = (data.end - data.start) / 1e9
        metrics.record(names.METRIC_TURN_DURATION, (writer.agent_label,), seconds, spans.span)
        metrics.count(names.METRIC_TURNS, (writer.agent_label, (names.TURN_OUTCOME, turn.facts.outcome)))


def write_totals(
    attributes: Attributes, totals: Totals, input_key: str, output_key: str, cost_key: str
) -> None:
    """Add the sums that are known."""
    for key, total in ((input_key, totals.input), (output_key, totals.output), (cost_key, totals.cost)):
        if total is not None:
            attributes[key] = total


def shown_answer(writer: RunWriter, turn: Turn, answer: str) -> str:
    """A turn's answer, or the mark for withheld text if it holds a thought and thoughts are left out."""
    holds_thought = turn.answer_is_whole_reply and grammar.has_labels(turn.reply_text)
    return WITHHELD if holds_thought and "thought" not in writer.capture.kinds else answer


def _write_flags(writer: RunWriter, turn: Turn, data: SpanData, end: int) -> None:
    fired = dict(turn.flags)
    for name, rule in writer.settings.flagging_rules.items():
        with contained(f"the rule {name}"):
            if finding := rule(turn.facts):
                reason = finding if isinstance(finding, str) else f"the rule {name} fired"
                fired[name] = reason if writer.capture.shows_all_text else WITHHELD
    for name, reason in list(fired.items())[:_MOST_FLAGS]:
        data.attributes[names.FLAG_PREFIX + name] = data.attributes[names.FLAGGED] = True
        writer.flags.add(name)
        if writer.capture.is_watched:
            said = cut(writer.sanitizer.text(reason), STATUS_BYTES)
            data.events.append(Event(names.FLAG_EVENT, end, {names.FLAG_NAME: name, names.FLAG_REASON: said}))
        if writer.metrics is not None:
            writer.metrics.count(names.METRIC_FLAGS, (writer.agent_label, (names.FLAG_NAME, name)))


def _write_setup(writer: RunWriter, turn: Turn, data: SpanData) -> None:
    """The outcome and the totals, and the model, prompt and tools that the turn ran with."""
    attributes, capture = data.attributes, writer.capture
    if turn.facts.outcome is not None:
        attributes[names.TURN_OUTCOME] = turn.facts.outcome
    if writer.user_id is not None:
        attributes[names.USER_ID] = writer.user_id
    if turn.is_uncertain:
        attributes[names.UNCERTAIN] = True
    write_totals(attributes, turn.totals, names.TURN_INPUT_TOKENS, names.TURN_OUTPUT_TOKENS, names.TURN_COST)
    if turn.model is not None:
        attributes[names.TURN_MODEL] = writer.sanitizer.name(turn.model)
    if (prompt := turn.prompt) is not None:
        hashed = writer.hashed_prompt(prompt)
        attributes[names.PROMPT_HASH], attributes[names.PROMPT_SOURCE] = hashed.hash, prompt.source
        if hashed.hash != writer.stored_prompt and "messages" in capture.kinds and capture.has_journal:
            writer.stored_prompt = hashed.hash
            if hashed.text is not None:
                evidence.PROMPT.write(data, hashed.text)
    if turn.tools is not None:
        attributes[names.TOOLS_HASH] = writer.hashed_tools(turn.tools).hash


def _write_exchange(writer: RunWriter, turn: Turn, data: SpanData) -> None:
    """What the model said, and what came back."""
    facts, kinds = turn.facts, writer.capture.kinds
    if facts.thought and "thought" in kinds:
        data.content[names.THOUGHT] = writer.sanitizer.text(facts.thought)
    if facts.answer is not None and "answer" in kinds:
        data.content[names.ANSWER] = writer.sanitizer.text(shown_answer(writer, turn, facts.answer))
    if turn.actions:
        _write_actions(writer, turn, data)
        write_unused_wrappers(writer, turn, data)
    elif turn.complaint is not None:
        # A parser's error quotes the reply.
        is_shown = kinds >= TURN_KINDS if turn.replied else "observation" in kinds
        _write_observation(writer, data, turn.complaint, is_shown=is_shown)


def _write_actions(writer: RunWriter, turn: Turn, data: SpanData) -> None:
    first, sanitizer, kinds = turn.actions[0], writer.sanitizer, writer.capture.kinds
    data.attributes[names.ACTION_NAME] = name = sanitizer.name(first.name)
    if first.known:
        data.name = f"turn {name}"
    if len(turn.actions) > 1:
        listed = turn.actions[:MOST_ACTION_NAMES]
        data.attributes[names.ACTION_NAMES] = tuple(sanitizer.name(action.name) for action in listed)
    if first.input is not None and "action" in kinds:
        data.content[names.ACTION_INPUT] = input_text(writer, first)
    # A tool that raised returned nothing, so the loop's report of it is all there is.
    observation = first.shown if first.observation is None else first.observation
    if observation is None:
        return
    _write_observation(writer, data, observation, is_shown="observation" in kinds)
    if first.shown is not None and "observation" in kinds:
        value = first.result if first.ran else observation
        if not says_the_same(first.shown, observation, value):
            data.content[names.OBSERVATION_SHOWN] = sanitizer.text(first.shown)


def _write_observation(writer: RunWriter, data: SpanData, observation: str, *, is_shown: bool) -> None:
    text = writer.sanitizer.text(observation)
    # A hash would confirm a guess at a withheld text. That a tool returned nothing is no secret.
    if is_shown or text.strip() in EMPTY_OBSERVATIONS:
        data.attributes[names.OBSERVATION_SHA256] = sha256(text)
    data.attributes[names.OBSERVATION_BYTES] = byte_length(text)
    if is_shown:
        data.content[names.OBSERVATION] = text


def _write_permissions(writer: RunWriter, turn: Turn, data: SpanData, grants: Sequence[Grant]) -> None:
    held = turn.permissions
    # A callable is asked only for an action, since it may be costly or stateful.
    if grants and held == permissions.UNKNOWN and (turn.actions or not any(map(callable, grants))):
        held = permissions.Permissions(None, permissions.granted(grants))
    held.write(data.attributes, writer.sanitizer.name)
    if turn.actions or held.required is not None:
        data.attributes[names.PERMISSIONS_VERDICT] = held.verdict
    if turn.approval is not None:
        write_approval(data, turn.approval, writer.sanitizer)


def _write_state_and_status(writer: RunWriter, turn: Turn, data: SpanData) -> None:
    """The agent's state, the signals for an audit, and the span's status."""
    if turn.state_before is not None:
        data.content[names.STATE_BEFORE] = turn.state_before
    if turn.state_after is not None:
        data.content[names.STATE_AFTER] = turn.state_after
    if writer.capture.has_journal and (found := signals(turn.facts)):
        evidence.SIGNALS.write(data, writer.sanitizer.value(found))
    if turn.refusal is not None:
        mark_refused(writer, data, turn.refusal)
    elif turn.failure is not None and turn.facts.outcome == "error":
        mark_failed(data, *turn.failure, writer.sanitizer)
