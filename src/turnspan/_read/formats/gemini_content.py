"""Gemini's messages and tools. Google's servers take each key in camelCase or in snake_case."""

from itertools import groupby
from typing import Any

from turnspan._model.records import Message, Part
from turnspan._read.formats import fields, gemini_calls, wire
from turnspan._read.formats.wire import Body, dicts, mapping, string

_DEEPEST_SCHEMA = 32
_TYPES = ("TYPE_UNSPECIFIED", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL")
_MODALITIES = ("image", "audio", "video")


def camel(value: Any) -> Body:
    """An object's own keys in camelCase, without the empty fields of the SDK's types."""
    return {
        _camel_key(key) if "_" in key else key: item
        for key, item in mapping(value).items()
        if item is not None and type(key) is str
    }


def _camel_key(key: str) -> str:
    first, *others = key.split("_")
    return first + "".join(map(str.capitalize, others))


def enum_name(value: Any, names: tuple[str, ...]) -> str | None:
    """An enum's name. Google's older clients have it sent as a number, which `names` gives from 0."""
    if type(value) is not int:
        return string(value)
    return None if value <= 0 else names[value] if value < len(names) else "OTHER"


def listed(value: Any) -> list[Any]:
    """A repeated field, for which the servers also take a single object."""
    return [value] if type(value) is dict else wire.sequence(value)


def joined_texts(parts: list[Body]) -> list[Body]:
    """Join adjacent pieces of streamed text. A `thoughtSignature` marks the end of a text."""
    runs: list[list[Body]] = []
    for part in parts:
        last = runs[-1][-1] if runs else {}
        if (
            type(part.get("text")) is type(last.get("text")) is str
            and bool(part.get("thought")) == bool(last.get("thought"))
            and "thoughtSignature" not in last
        ):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [run[0] if len(run) == 1 else {**run[-1], "text": "".join(p["text"] for p in run)} for run in runs]


def _joined_calls(parts: list[Body]) -> list[Body]:
    """Join the pieces of each streamed function call into one part."""
    joined: list[Body] = []
    streamed: list[tuple[Body, list[Body]]] = []
    is_open = False
    for part in parts:
        call = camel(part.get("functionCall"))
        if "functionCall" not in part or not (is_open or call.get("willContinue") or "partialArgs" in call):
            joined.append(part)
            continue
        if not is_open:
            streamed.append(({}, []))
            joined.append({"functionCall": streamed[-1][0]})
        whole, pieces = streamed[-1]
        whole.update({key: call[key] for key in ("id", "name", "args") if call.get(key)})
        pieces += map(camel, dicts(call.get("partialArgs")))
        is_open = bool(call.get("willContinue"))
    for whole, pieces in streamed:
        whole.setdefault("args", gemini_calls.arguments(pieces))
    return joined


def history(contents: Any) -> list[Any]:
    """A request's contents, with each reply as one item. The SDK sends back one item for each chunk."""
    items: list[Any] = []
    for is_reply, group in groupby(listed(contents), lambda item: mapping(item).get("role") == "model"):
        run = list(group)
        if is_reply and len(run) > 1:
            run = [{"role": "model", "parts": [part for item in run for part in listed(item.get("parts"))]}]
        items += run
    return items


def read_message(item: Any) -> Message:
    content = mapping(item)
    role = string(content.get("role")) or "user"
    if role == "model":
        return {"role": "assistant", "parts": reply_parts(content)}
    return fields.message(
        role, [part for each in dicts(listed(content.get("parts"))) for part in _parts(camel(each))]
    )


def reply_parts(content: Any) -> list[Part]:
    given = map(camel, dicts(listed(mapping(content).get("parts"))))
    unsigned = [wire.without(part, "thoughtSignature") for part in given]
    return [part for each in joined_texts(_joined_calls(unsigned)) for part in _parts(each)]


def _parts(part: Body) -> list[Part]:
    if "text" in part:
        return fields.texts(part["text"], "reasoning" if part.get("thought") else "text")
    if "functionCall" in part:
        call = camel(part["functionCall"])
        return [wire.tool_call(call.get("id"), call.get("name"), call.get("args", {}))]
    if "functionResponse" in part:
        return [_result(camel(part["functionResponse"]))]
    if "inlineData" in part:
        data = camel(part["inlineData"])
        return [wire.blob(_modality(data), data.get("data"), data.get("mimeType"))]
    if "fileData" in part:
        data = camel(part["fileData"])
        return [wire.linked(_modality(data), data.get("fileUri"))]
    if "executableCode" in part:
        code = camel(part["executableCode"])
        return [wire.server_call(code.pop("id", None), "code_execution", "code_execution", {"input": code})]
    if "codeExecutionResult" in part:
        result = camel(part["codeExecutionResult"])
        return [wire.server_result(result.pop("id", None), "code_execution", result)]
    if "toolCall" in part or "toolResponse" in part:
        used = camel(part.get("toolCall") or part.get("toolResponse"))
        name = (string(used.get("toolType")) or "tool").lower()
        if "toolCall" in part:
            return [wire.server_call(used.get("id"), name, name, {"input": used.get("args")})]
        return [wire.server_result(used.get("id"), name, {"output": used.get("response")})]
    return [wire.other(kind) for kind in wire.without(part, "thought", "thoughtSignature")][:1]


def _modality(data: Body) -> str:
    kind = (string(data.get("mimeType")) or "").partition("/")[0]
    return kind if kind in _MODALITIES else "document"


def _result(given: Body) -> Part:
    value = given.get("response")
    named = mapping(value)
    # A response must be an object, so clients wrap what the tool returned or raised in one.
    if len(named) == 1 and named.keys() <= {"result", "output", "content", "return_value", "error"}:
        [value] = named.values()
    part = fields.result(given.get("id"), given.get("name"), value)
    return {**part, "is_error": True} if len(named) == 1 and named.get("error") else part


def tools(given: Any) -> list[Body]:
    """One item for each declared function, and one for each of Google's own tools."""
    found: list[Body] = []
    for group in listed(given):
        for kind, value in camel(group).items():
            found += dicts(listed(value)) if kind == "functionDeclarations" else [{"type": kind}]
    return found


def read_tool(item: Body) -> Body:
    tool = camel(item)
    schema = tool.get("parametersJsonSchema") or _json_schema(tool.get("parameters"))
    return wire.definition(tool.get("type"), {**tool, "parameters": schema})


def _json_schema(given: Any, depth: int = 0) -> Any:
    """Gemini's own kind of schema as JSON Schema."""
    if type(given) is not dict:
        return given
    if depth > _DEEPEST_SCHEMA:
        return {}
    schema: Body = {}
    for key, value in camel(given).items():
        if key in ("properties", "defs", "$defs"):
            inner = {name: _json_schema(each, depth + 1) for name, each in mapping(value).items()}
            schema["$defs" if key == "defs" else key] = inner
        elif key in ("items", "additionalProperties"):
            schema[key] = _json_schema(value, depth + 1)
        elif key == "anyOf":
            schema[key] = [_json_schema(each, depth + 1) for each in dicts(value)]
        elif key == "ref" and type(value) is str:
            schema["$ref"] = value.replace("#/defs/", "#/$defs/")
        elif key == "type" and type(value) in (str, int):
            if (name := enum_name(value, _TYPES)) and name not in ("TYPE_UNSPECIFIED", "OTHER"):
                schema[key] = name.lower()
        elif key.startswith(("min", "max")) and type(value) is str and value.isdecimal():
            schema[key] = int(value[:18])  # Google writes 64-bit integers as strings
        elif key != "propertyOrdering":
            schema[key] = value
    if schema.pop("nullable", None):
        if type(schema.get("type")) is str and schema["type"] != "null":
            schema["type"] = [schema["type"], "null"]
        for key, null in (("enum", None), ("anyOf", {"type": "null"})):
            if type(schema.get(key)) is list:
                schema[key] = [*schema[key], null]
    return schema
