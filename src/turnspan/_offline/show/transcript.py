"""A run as lines for a terminal."""

from collections.abc import Iterable, Iterator
from typing import Any

from turnspan._base.errors import UsageError
from turnspan._model import names
from turnspan._model.actions import RecordedAction, is_run_by_provider
from turnspan._model.entries import LATE, Attributes, SpanData
from turnspan._model.recorded import (
    RecordedRun,
    RecordedTurn,
    cached_tokens_of,
    cut_count_of,
    flags_of,
    model_of,
    sampling_of,
    scores_of,
    tags_of,
)
from turnspan._model.values import readable_json
from turnspan._offline.conversation import Conversation, Said
from turnspan._offline.journal.family import Node
from turnspan._offline.journal.questions import question_of
from turnspan._offline.journal.spending import NOTHING, Spending
from turnspan._offline.printing.tables import SHORT_HASH, local_time, terminal_columns
from turnspan._offline.profile.charges import charges_of
from turnspan._offline.profile.words import CAUSES
from turnspan._offline.show.nesting import Nesting, cost_text
from turnspan._text.terminal import counted, dollars, duration, harmless, one_line

_LABEL_COLUMNS = 15
_NARROWEST = 50
_MOST_CHANGES = 8
_LEAST_FILL = 0.1  # an emptier context window is not worth a mention
_SIDES = ("before", "after")
_OUTCOME_NOTES = {
    "paused": "the loop stopped here to wait for a person",
    "thought": "the reply had no action and no answer, and the loop went on",
}
_NESTED_INDENT = "  │ "
# A nested run, or a conversation's next, leaves these out where they are unchanged.
_SETTING = {
    "question",
    "trace",
    "inferred",
    "conversation",
    "user",
    "tags",
    "model",
    "prompt",
    "recorded by",
    "packages",
}

Field = tuple[str, Any]  # a label and its text; None is not printed
Item = Field | str | Node  # a string is a heading, and a node is a nested run


def transcript(nesting: Nesting, *, full: bool, only_turn: int | None = None) -> Iterator[str]:
    """Yield the lines that `show` prints. With `full`, no text is cut, and every call is shown too."""
    return _lines(nesting, _run_items(nesting, _later_messages(nesting.run), full, only_turn), full, {})


def conversation_transcript(runs: Iterable[tuple[Nesting, list[list[Said]]]], *, full: bool) -> Iterator[str]:
    """Yield the lines of a conversation's runs, each given with its turns' messages, then their total."""
    setting: dict[str, Any] = {}
    spent, count, turns = NOTHING, 0, 0
    for nesting, messages in runs:
        # The first turn's messages hold the question.
        setting |= {"question": question_of(nesting.run) if any(messages[:1]) else None, "returned": None}
        yield from _lines(nesting, _run_items(nesting, messages, full), full, setting)
        yield ""
        spent, count, turns = spent + nesting.node.total, count + 1, turns + len(nesting.run.turns)
    yield _heading("total", counted(count, "run"), counted(turns, "turn"), *_spent(spent))


def _lines(
    nesting: Nesting, items: Iterable[Item], full: bool, setting: dict[str, Any], indent: str = ""
) -> Iterator[str]:
    room = max(terminal_columns() - len(indent), _NARROWEST) - _LABEL_COLUMNS - 1
    for item in items:
        if isinstance(item, str):
            yield (indent + item).rstrip()
        elif isinstance(item, Node):
            yield from _nested_lines(nesting, item, full, setting, indent + _NESTED_INDENT)
        elif (value := item[1]) is not None and setting.get(label := item[0]) != value:
            if label in _SETTING:
                setting[label] = value
            elif label in ("answer", "returned"):
                setting["returned"] = value  # so that a run which passes an answer on does not repeat it
            text = (value or "(empty)") if isinstance(value, str) else readable_json(value)
            # Indented, so that no text can pass for a label.
            margin = "\n" + indent + " " * _LABEL_COLUMNS
            shown = harmless(text).replace("\n", margin) if full else one_line(text, room)
            yield f"{indent}  {one_line(label, _LABEL_COLUMNS - 3):<{_LABEL_COLUMNS - 2}}{shown}"


def _nested_lines(
    caller: Nesting, node: Node, full: bool, setting: dict[str, Any], indent: str
) -> Iterator[str]:
    try:
        nested = Nesting.load(caller.journal, node.run_id, caller.family)
    except UsageError as damage:
        yield indent + harmless(str(damage))
    else:
        items = _run_items(nested, _later_messages(nested.run), full)
        yield from _lines(nested, items, full, own := setting | {"returned": None}, indent)
        setting["returned"] = own["returned"]
    yield indent.removesuffix(_NESTED_INDENT) + "  └"


def _later_messages(run: RecordedRun) -> list[list[Said]]:
    """Return each turn's messages, less the question, its history and the prompts that the loop rebuilt."""
    return [
        [
            said
            for said in sent
            if said.kind == "prefill" or (turn.index > 1 and said.kind in ("new", "edited"))
        ]
        for turn, sent in zip(run.turns, Conversation().read(run), strict=True)
    ]


def _run_items(
    nesting: Nesting, messages: list[list[Said]], full: bool, only_turn: int | None = None
) -> Iterator[Item]:
    run, attributes = nesting.run, nesting.run.span.attributes
    cached = cached_tokens_of(run.spans())
    usage = _usage(attributes, cached, names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS, names.RUN_COST)
    agent = attributes.get(names.AGENT_NAME)
    yield _heading(
        f"run {run.id}", agent, run.outcome, counted(len(run.turns), "turn"), _took(run.span), *usage
    )
    for problem in nesting.problems:
        yield "damaged", f"turn {problem.turn}: {problem.message}" if problem.turn else problem.message
    yield from _family_fields(nesting)
    yield from _run_fields(run, [turn for turn in run.turns if only_turn in (None, turn.index)], full)
    misses = _miss_fields(run)
    for turn, said in zip(run.turns, messages, strict=True):
        if only_turn is None:
            yield from _outside_turns(nesting.begun_by([run.span], before=turn.span.start))
        if only_turn in (None, turn.index):
            yield from ("", _turn_heading(turn), *misses.get(turn.index, ()), *map(_message_field, said))
            yield from _turn_fields(nesting, turn, full)
    if run.loose and only_turn is None:
        yield from ("", "outside any turn")
        for span in run.loose:
            yield from _call_fields(span)
            yield from nesting.begun_by([span])
    for group in run.pending:
        if only_turn in (None, group.turn):
            yield from ("", group.place)
            for call in group.calls:
                yield from _pending_fields(call, "action" if group.turn else "tool call")
                yield from nesting.begun_by_call(call)
    if only_turn is None:
        yield from _outside_turns(nesting.rest())
        yield "returned", run.span.content.get(names.ANSWER)


def _outside_turns(nested: list[Node]) -> list[Item]:
    return ["", counted(len(nested), "nested run"), *nested] if nested else []


def _family_fields(nesting: Nesting) -> Iterator[Field]:
    caller_id = nesting.run.span.attributes.get(names.RUN_PARENT_ID)
    if caller_id and nesting.node.parent is None:
        caller = nesting.journal.summary(str(caller_id))
        yield "called by", f"{caller_id}  {caller.agent if caller else '(not in this journal)'}"
    if original := nesting.run.replay_of:
        yield "retest of", original + ("" if nesting.journal.summary(original) else "  (not in this journal)")
    if retests := nesting.journal.retests_of(nesting.run.id):
        yield "retested as", ", ".join(new[:8] for new in retests)
    if count := sum(node.span.role == "run" for depth, node in nesting.node.walk() if depth):
        yield "total", f"{', '.join(_spent(nesting.node.total))}, with {counted(count, 'nested run')}"


def _spent(spending: Spending) -> Iterator[str]:
    if (tokens := spending.tokens.value) is not None:
        yield "at least " * spending.tokens.is_partial + counted(int(tokens), "token")
    yield cost_text(spending.cost)


def _turn_heading(turn: RecordedTurn) -> str:
    attributes, cached = turn.span.attributes, cached_tokens_of(turn.children)
    usage = _usage(attributes, cached, names.TURN_INPUT_TOKENS, names.TURN_OUTPUT_TOKENS, names.TURN_COST)
    outcome, fill = attributes.get(names.TURN_OUTCOME), attributes.get(names.CONTEXT_FILL)
    window = isinstance(fill, float) and fill >= _LEAST_FILL and f"window {fill:.0%} full"
    return _heading(f"turn {turn.index}", outcome, _took(turn.span), *usage, window)


def _miss_fields(run: RecordedRun) -> dict[int | None, list[Field]]:
    """Return the lines that explain the run's cache misses, by turn."""
    fields: dict[int | None, list[Field]] = {}
    for call in charges_of(run):
        if miss := call.charge.miss:
            cost = "" if miss.wasted_usd is None else f", {dollars(miss.wasted_usd)} more"
            said = f"{miss.tokens} tokens{cost}: {CAUSES[miss.cause]}"
            fields.setdefault(call.turn, []).extend([("cache miss", said), ("· detail", call.detail)])
    return fields


def _message_field(said: Said) -> Field:
    if said.kind == "rebuilt":
        return "prompt adds", said.text
    if len(said.label) <= _LABEL_COLUMNS - 3:
        return said.label, said.text
    return "message" if said.kind == "new" else said.kind, f"{said.role}: {said.text}"


def _pending_fields(call: RecordedAction, label: str) -> Iterator[Field]:
    yield label, _call_text(call.name, call.input)
    if call.span is not None and call.span.attributes.get(names.CALL_OUTCOME) == LATE:
        yield "finished", f"{local_time(call.span.end)}, when its caller had stopped waiting"
    yield "result", "none: it began, and may have had its effect" if call.only_began else call.result
    if call.span is not None:
        yield from _error(call.span)
        yield from _permission_fields(call.span.attributes)
    for inner in call.inner_calls:
        yield from _pending_fields(inner, "inner call")


def _heading(*parts: Any) -> str:
    return "  ".join(one_line(str(part), 80) for part in parts if part)


def _took(span: SpanData) -> str | None:
    return duration((span.end - span.start) / 1e9) if span.end else None


def _usage(attributes: Attributes, cached: int | None, sent: str, received: str, cost: str) -> Iterator[str]:
    if sent in attributes or received in attributes:
        of_which = f" ({cached} cached)" if cached else ""
        yield f"{attributes.get(sent, '?')} in{of_which}, {attributes.get(received, '?')} out"
    if isinstance(amount := attributes.get(cost), (int, float)):
        yield dollars(amount)


def _listed(values: Any) -> str | None:
    return ", ".join(map(str, values)) or None


def _run_fields(run: RecordedRun, turns: list[RecordedTurn], full: bool) -> Iterator[Field]:
    attributes = run.span.attributes
    if not run.whole:
        yield "incomplete", "part of this run was lost, pruned or damaged; see `turnspan verify`"
    if run.imported_from is not None:
        yield "imported", f"from {run.imported_from}; a backend's copy, not verified evidence"
    if run.cut_texts:
        yield "cut", f"{counted(run.cut_texts, 'text')} lost in whole or part before the import"
    yield "question", question_of(run)
    if run.finished and attributes.get(names.RUN_OUTCOME) == "paused":
        yield "paused", "it stopped to wait for a person"
    yield "started", local_time(run.span.start)
    yield "trace", f"{run.span.trace_id:032x}"
    yield "inferred", "read from the conversation" if attributes.get(names.INFERRED) else None
    yield "conversation", attributes.get(names.CONVERSATION_ID)
    yield "user", attributes.get(names.USER_ID)
    yield "tags", _listed(f"{key}={value}" for key, value in tags_of(attributes).items())
    chats = [chat for turn in run.turns for chat in turn.chats]
    yield "model", _listed(dict.fromkeys(filter(None, map(model_of, chats))))
    prompts = run.prompts
    for digest, source in {_prompt_of(turn): None for turn in turns}:
        if source == "first_message":  # the hash stands for the user's message, which is no prompt to show
            yield "prompt hash", f"{digest[:SHORT_HASH]}  of the first message; there is no system prompt"
        elif digest:
            yield "prompt", f"{digest[:SHORT_HASH]}  {prompts.get(digest, '')}".rstrip()
    yield "flags", _listed(flags_of(attributes))
    yield "scores", _listed(f"{name}={readable_json(value)}" for name, value in scores_of(attributes).items())
    yield from _error(run.span)
    if process := run.process:
        yield "recorded by", f"turnspan {process.turnspan} on Python {process.python}"
        if not process.content:
            yield "content", "none was recorded"
        if full:
            yield "packages", f"{len(process.dependencies)} installed; --json gives their versions"


def _prompt_of(turn: RecordedTurn) -> tuple[str, Any]:
    return str(turn.span.attributes.get(names.PROMPT_HASH, "")), turn.span.attributes.get(names.PROMPT_SOURCE)


def _error(span: SpanData, prefix: str = "") -> Iterator[Field]:
    if span.error is not None:
        kind = str(span.attributes.get(names.ERROR_TYPE, ""))
        parts = (prefix, "" if span.error.startswith(kind) else kind, span.error)
        yield "error", ": ".join(filter(None, parts))


def _turn_fields(nesting: Nesting, turn: RecordedTurn, full: bool) -> Iterator[Item]:
    attributes, content = turn.span.attributes, turn.span.content
    yield "thought", content.get(names.THOUGHT)
    yield from _action_fields(nesting, turn)
    yield from nesting.begun_by([turn.span, *turn.children])
    yield "answer", content.get(names.ANSWER)
    if attributes.get(names.TURN_OUTCOME) == "incomplete":
        for chat in turn.own_chats[-1:]:
            yield "stopped by", _listed(chat.attributes.get(names.FINISH_REASONS, ()))
    yield "note", _OUTCOME_NOTES.get(str(attributes.get(names.TURN_OUTCOME)))
    if attributes.get(names.UNCERTAIN):
        yield "uncertain", "nothing that the loop did confirmed how this reply was read"
    if cut := sum(cut_count_of(span.attributes) for span in (turn.span, *turn.children)):
        yield "cut", f"{counted(cut, 'text')} of this turn and its calls"
    own = {action.span.span_id: action.span.error for action in turn.actions if action.span}
    if turn.span.error not in own.values():
        yield from _error(turn.span)
    for child in turn.children:
        if child.error != turn.span.error and child.span_id not in own and not full:
            yield from _error(child, child.name)
    yield from _permission_fields(attributes)
    yield from _state_fields(turn, full)
    for flag, reason in turn.flags.items():
        yield "flag", f"{flag}: {reason}" if reason else flag
    for verdict in nesting.run.evaluations_of(turn):
        shown = (names.EVALUATION_NAME, names.EVALUATION_LABEL, names.EVALUATION_EXPLANATION)
        parts = ": ".join(str(verdict.attributes[name]) for name in shown if name in verdict.attributes)
        yield "judge", f"(model-labelled) {parts}"
    for child in turn.children if full else ():
        yield from _call_fields(child)


def _action_fields(nesting: Nesting, turn: RecordedTurn) -> Iterator[Item]:
    """Yield each action with its inner calls and its result, then the tool calls that are no action."""
    is_alone, content = len(turn.actions) == 1, turn.span.content
    first_result = [
        ("observation", content.get(names.OBSERVATION)),
        ("shown", content.get(names.OBSERVATION_SHOWN)),
    ]
    by_provider = [call for call in turn.other_calls if is_run_by_provider(call.span)]
    for call in by_provider:
        yield "provider ran", _call_text(call.name, call.input)
        yield "· result", call.result
    for action in turn.actions:
        yield "action", _call_text(action.name, action.asked_input if is_alone else action.input)
        if action.span is None and not is_alone:
            yield "· result", "none was seen"
        yield from _inner_call_fields(action)
        yield from nesting.begun_by_call(action)
        yield from first_result if action is turn.actions[0] else [("observation", action.result)]
        if action.span is not None:
            yield "· took", _call_time(action.span)
            yield from (("· error", text) for _, text in _error(action.span))
    for call in turn.other_calls:
        if call not in by_provider:
            yield "tool call", _call_text(call.name, call.input)
            yield from _inner_call_fields(call)
            yield from nesting.begun_by_call(call)
    if not turn.actions:
        yield from first_result


def _call_time(span: SpanData) -> str | None:
    """A tool that is not wrapped ran at some time between the reply and the next request."""
    return f"at most {_took(span)}" if span.attributes.get(names.INFERRED) else _took(span)


def _inner_call_fields(call: RecordedAction) -> Iterator[Field]:
    return (("· inner call", _call_text(inner.name, inner.input)) for inner in call.inner_calls)


def _call_text(name: str, arguments: str | None) -> str:
    return f"{name} {arguments}" if arguments else name


def _permission_fields(attributes: Attributes) -> Iterator[Field]:
    if verdict := attributes.get(names.PERMISSIONS_VERDICT):
        lists = {
            "needs": names.PERMISSIONS_REQUIRED,
            "has": names.PERMISSIONS_GRANTED,
            "lacks": names.PERMISSIONS_MISSING,
        }
        told = [f"{verb} {_listed(attributes[name])}" for verb, name in lists.items() if attributes.get(name)]
        if told:
            yield "permissions", f"{verdict}: {'; '.join(told)}"
    if decision := attributes.get(names.APPROVAL_DECISION):
        by = attributes.get(names.APPROVAL_BY)
        yield "approval", f"{decision} by {by}" if by else decision
    if rule := attributes.get(names.GUARD_RULE):
        reason = attributes.get(names.GUARD_REASON)
        yield "blocked", f"{rule}: {reason}" if reason else rule


def _state_fields(turn: RecordedTurn, full: bool) -> Iterator[Field]:
    changes = turn.state_changes
    if full or changes is None:
        yield "state before", turn.span.content.get(names.STATE_BEFORE)
        yield "state after", turn.span.content.get(names.STATE_AFTER)
    changes = changes or []
    for change in changes if full else changes[:_MOST_CHANGES]:
        old, new = (readable_json(change[side]) if side in change else "(absent)" for side in _SIDES)
        yield "state", f"{change['path']}: {old} → {new}".removeprefix(": ")
    if not full and len(changes) > _MOST_CHANGES:
        yield "state", f"and {len(changes) - _MOST_CHANGES} more changes"


def _call_fields(span: SpanData) -> Iterator[Field]:
    attributes, content = span.attributes, span.content
    if span.role == "tool":
        version = attributes.get(names.TOOL_VERSION)
        inferred = (
            "run by the provider"
            if is_run_by_provider(span)
            else attributes.get(names.INFERRED) and "inferred"
        )
        yield "tool", _heading(attributes.get(names.TOOL_NAME), version and f"version {version}", inferred)
        yield "· arguments", content.get(names.TOOL_ARGUMENTS)
        yield "· result", content.get(names.TOOL_RESULT)
    else:
        sampling = (f"{name}={readable_json(value)}" for name, value in sampling_of(span).items())
        yield "model call", _heading(model_of(span), _took(span), *sampling)
        yield "· tools", content.get(names.TOOL_DEFINITIONS)
        instructions = {"role": "system", "parts": content.get(names.SYSTEM_INSTRUCTIONS, ())}
        messages = (
            instructions,
            *content.get(names.INPUT_MESSAGES, ()),
            *content.get(names.OUTPUT_MESSAGES, ()),
        )
        for message in messages:
            for part in message["parts"]:
                yield f"· {message['role']}", part.get("content") if part["type"] == "text" else part
    yield from _error(span)
