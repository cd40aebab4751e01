"""Reads calls written as JSON, and tells them from answers that happen to be JSON."""

from collections.abc import Collection
from typing import Any

from turnspan._base.lazy_patterns import lazy
from turnspan._read.grammar.call_reader import CallReader, Found, LabelledText, UnlabelledText
from turnspan._read.grammar.literals import read_value
from turnspan._read.grammar.readers.code_calls import read_code
from turnspan._read.grammar.readers.text_calls import read_call
from turnspan._read.grammar.reading import ANSWER_KEYS, ParsedAction, Reading, as_text, finishes, from_actions
from turnspan._read.grammar.sections import Fence

_NAME_KEYS = ("tool", "tool_name", "action", "action_name", "function", "function_name", "name", "command")
_INPUT_KEYS = (
    *("action_input", "tool_input", "arguments", "args", "tool_args", "action_args"),
    *("parameters", "params", "input"),
)
_THOUGHT_KEYS = ("thought", "thoughts", "reasoning", "thinking")
_NESTING_KEYS = (
    "tool_calls",
    "actions",
    "tool_call",
    "function_call",
    "function",
    "action",
    "command",
    "tool",
    "use_tool",
)
_CALL_TYPES = ("tool", "action", "tool_call", "tool_use", "function_call")
_THOUGHT_TYPES = ("plan", "think", "thought")
_FINAL_TYPES = ("final", "final_answer", "answer", "finish")
_KNOWN_KEYS = frozenset((*_NAME_KEYS, *_INPUT_KEYS, *_THOUGHT_KEYS, *_NESTING_KEYS, "type", "id"))
_SPELLINGS = {
    **{
        owner + word: "arguments"
        for owner in ("function", "tool", "action")
        for word in ("input", "args", "arguments", "parameters", "params", "parms")
    },
    **{key.replace("_", ""): key for key in (*_KNOWN_KEYS, "final_answer", "answer")},
}
_NO_ACTION = ("none", "null", "n/a", "")
_JSON_LANGUAGES = ("", "text", "json", "json5", "jsonc", "tool_call", "tool", "action")
# Each failed attempt may read to the end of the text.
_MAX_FAILURES = 4
_MAX_OBJECTS = 128
_MAX_NESTING = 3
_SHORT_REMARK = 120
_FENCE_LENGTH = len("\n```json\n\n```\n")

_OBJECT_START = lazy(r"""(?:\[\s{0,40}+)?\{\s*+(?:["']|\w{1,40}+\s?:)""")
_TOOL_NAME = lazy(r"[^\W\d][\w.\-/ :]{0,127}")
_BROKEN_CALL = lazy(
    r"""\[?\s*+\{\s*+["']?(?:tool|tool_name|tool_calls?|action|thought)["']?\s*+:"""
    r"""|(?s:.{0,400}?)["'](?:action_input|tool_input|type["']\s*+:\s*+["'](?:tool|action|final)\w*+"""
    r"""|name["']\s*+:\s*+["'][\w.-]++["']\s*+,?\s*+["'](?:args|arguments))["']"""
)


def read_decoded(value: Any, offered: Collection[str], *, announced: bool) -> Reading | None:
    """What a decoded value asks for. `announced` means that a label or tag said it is a call."""
    if isinstance(value, list):
        actions = _calls(value, offered, announced, 0)
        return from_actions(actions, offered) if actions else None
    if not isinstance(value, dict):
        return None
    kind, said = typed_step(value) or ("", None)
    if kind in _THOUGHT_TYPES and isinstance(said, str):
        return Reading("unparsed", said, answer=as_text(value), tentative=True)
    if kind == "output":
        return Reading("final", answer=as_text(said))
    value = _with_plain_keys(value)
    thought_key = _first_key(value, _THOUGHT_KEYS)
    announced = announced or thought_key in ("thought", "thoughts") or value.get("type") in _CALL_TYPES
    announced = announced or (thought_key == "thinking" and isinstance(value.get("action"), list))
    if actions := _calls(value, offered, announced, 0):
        reading = from_actions(actions, offered)
    elif answer_key := _answer_key(value, announced):
        reading = Reading("final", answer=as_text(value[answer_key]))
    elif announced and (value.get("type") in _CALL_TYPES or any(map(value.get, _NESTING_KEYS))):
        reading = Reading("unparsed")
    elif thought_key == "thought" and isinstance(value.get("code"), str):
        reading = read_code(value["code"])
    elif thought_key == "thought" and len(value) == 1:
        reading = Reading("unparsed", answer=as_text(value), tentative=True)
    else:
        return None
    if thought_key:
        reading.thought = _thought_text(value[thought_key]).strip() or None
        reading.expects_thought = True
    return reading


def typed_step(value: dict[str, Any]) -> tuple[str, Any] | None:
    """The kind and text of `{"type": "plan", "plan": x}` or `{"step": "output", "content": x}`."""
    kind = value.get("type") or value.get("step")
    said = [item for key, item in value.items() if key not in ("type", "step") and item not in (None, "")]
    return (kind.lower(), said[0]) if isinstance(kind, str) and len(said) == 1 else None


def _with_plain_keys(value: dict[str, Any]) -> dict[str, Any]:
    """Reads `Action Input`, `actionInput` and `next_tool_name` as the keys that they stand for."""
    if value.keys() <= _KNOWN_KEYS:
        return value
    return {
        _SPELLINGS.get(key.lower().replace(" ", "").replace("_", "").removeprefix("next"), key): item
        for key, item in value.items()
    }


def _thought_text(thought: Any) -> str:
    parts = thought
    if isinstance(thought, dict):
        parts = [thought[key] for key in ("text", "reasoning") if key in thought]  # as AutoGPT has them
    if isinstance(parts, list) and parts and all(isinstance(part, str) for part in parts):
        return "\n".join(parts)
    return as_text(thought)


def _find_calls(text: str, fences: list[Fence], offered: Collection[str]) -> Found | None:
    """The calls in a text with no action label, and where they start."""
    found: Reading | None = None
    found_at = found_end = position = failures = 0
    code = [fence for fence in fences if not _holds_json(fence)]
    for _ in range(_MAX_OBJECTS):
        opening = _OBJECT_START().search(text, position)
        if opening is None or failures == _MAX_FAILURES:
            break
        start = opening.start()
        if fence := next((fence for fence in code if fence.start < start < fence.end), None):
            position = fence.end
            continue
        decoded = read_value(text, start)
        if decoded is None:
            if found is None and _BROKEN_CALL().match(text, start):
                return Reading("unparsed"), start
            failures += 1
            position = opening.end()
            continue
        value, position = decoded
        reading = read_decoded(value, offered, announced=False)
        if reading is None:
            if found is None and (action := _flat_call(value, text, start, position)):
                return Reading("action", actions=[action], answer=text.strip(), tentative=True), start
            continue
        if found is None:
            if not reading.actions and _is_quoted_data(value, text, start, position):
                continue
            found, found_at = reading, start
        elif found.actions and reading.actions and start - found_end < _SHORT_REMARK:
            found.actions += reading.actions
        else:
            break
        found_end = position
    if found is None:
        return None
    if found.actions and len(text) - found_end > _SHORT_REMARK and found.actions[0].name not in offered:
        # A long explanation follows, so this may be an example of a call.
        found.tentative, found.answer = True, text.strip()
    return found, found_at


def _flat_call(value: Any, text: str, start: int, end: int) -> ParsedAction | None:
    """A whole reply such as `{"tool": "search", "query": "x"}`, which could be a structured answer too."""
    is_whole = len(text) - (end - start) <= _FENCE_LENGTH
    if (
        is_whole
        and isinstance(value, dict)
        and _first_key(value, _NAME_KEYS) in ("tool", "tool_name", "action")
    ):
        return _call(value, (), announced=True)
    return None


def _holds_json(fence: Fence) -> bool:
    return fence.language in _JSON_LANGUAGES and fence.body.lstrip().startswith(("{", "["))


def _is_quoted_data(value: Any, text: str, start: int, end: int) -> bool:
    """Whether an object such as `{"answer": x}` is only quoted inside a longer answer."""
    if not isinstance(value, dict) or len(text) - (end - start) <= _FENCE_LENGTH:
        return False
    kind, _ = typed_step(value) or ("", None)
    return kind in (*_THOUGHT_TYPES, "output") or (len(value) == 1 and "answer" in value)


def _first_key(value: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    for key in keys:
        if key in value:
            return key
    return None


def _answer_key(value: dict[str, Any], announced: bool) -> str | None:
    if value.get("type") in _FINAL_TYPES:
        keys: tuple[str, ...] = (*ANSWER_KEYS, "input")
    elif announced:
        keys = ("final_answer", "answer", "response", "final")
    else:
        keys = ("final_answer", "answer") if len(value.keys() - _KNOWN_KEYS) == 1 else ()
        if "name" in value:
            return None
    return next((key for key in keys if value.get(key) is not None), None)


def _calls(value: Any, offered: Collection[str], announced: bool, depth: int) -> list[ParsedAction]:
    if depth > _MAX_NESTING:
        return []
    if isinstance(value, list):
        actions = []
        for item in value[:_MAX_OBJECTS]:
            if not (calls := _calls(item, offered, announced, depth + 1)):
                return []
            actions += calls
        return actions
    if not isinstance(value, dict):
        return []
    if action := _call(value, offered, announced):
        return [action]
    for key in _NESTING_KEYS:
        if key in value and (actions := _calls(value[key], offered, announced or "_call" in key, depth + 1)):
            return actions
    if announced and depth and len(value) == 1:
        name, argument = next(iter(value.items()))
        if name not in _KNOWN_KEYS and name.isidentifier() and isinstance(argument, dict):
            return [ParsedAction(name, argument)]  # the tool's name is the key
    return []


def _call(value: dict[str, Any], offered: Collection[str], announced: bool) -> ParsedAction | None:
    name_key = next((key for key in _NAME_KEYS if isinstance(value.get(key), str)), None)
    if name_key is None:
        return None
    name = value[name_key].strip()
    if name.lower() in _NO_ACTION:
        return None
    if not _TOOL_NAME().fullmatch(name):
        return read_call(name, offered) if announced and name.endswith(("]", ")")) else None
    input_key = _first_key(value, _INPUT_KEYS)
    others = {key: item for key, item in value.items() if key not in _KNOWN_KEYS}
    if not announced and not _has_call_shape(value, name_key, input_key, bool(others), offered):
        return None
    if input_key is None or (others and value[input_key] in (None, "", {}) and finishes(name, offered)):
        return ParsedAction(name, others or None)
    argument = value[input_key]
    if isinstance(argument, str) and argument.startswith("{"):
        decoded = read_value(argument)
        if decoded and decoded[1] == len(argument):
            argument = decoded[0]
    return ParsedAction(name, argument)


def _has_call_shape(
    value: dict[str, Any], name_key: str, input_key: str | None, has_others: bool, offered: Collection[str]
) -> bool:
    name = value[name_key]
    if name_key == "name":
        if input_key is None:
            return name in offered and not has_others
        # With a description it is a tool's definition; with other keys, some record.
        return not has_others or (name in offered and "description" not in value)
    if name in offered or finishes(name, offered):
        return True
    if input_key is None:
        return name_key in ("tool", "tool_name") and not has_others
    return name_key != "command" or isinstance(value[input_key], dict)


def _read_labelled(call: LabelledText) -> Reading | None:
    decoded = read_value(call.unfenced.lstrip("`")) if call.unfenced.startswith(("{", "[", "`{")) else None
    return decoded and read_decoded(decoded[0], call.offered, announced=True)


def _read_unlabelled(given: UnlabelledText) -> Found | None:
    return _find_calls(given.text, given.fences, given.offered) if "{" in given.text else None


READER = CallReader(labelled=_read_labelled, unlabelled=_read_unlabelled)
