"""Google's Interactions API, on the Gemini API and on Vertex AI."""

from collections.abc import Iterator
from typing import Any

from turnspan._model import names
from turnspan._model.records import Reply, Request, Server, Usage
from turnspan._read.formats import fields, gemini_steps, server_sent_events, wire
from turnspan._read.formats.gemini_content import listed
from turnspan._read.formats.usage import details_of, with_google_details
from turnspan._read.formats.wire import Body, count, dicts, mapping, string
from turnspan._read.formats.wire_format import Paths, WireFormat

_INPUTS = ("input", "previous_interaction_id", "continuation_token")
_UNDER_WAY = (None, "in_progress", "queued")
_FINISH_REASONS = {
    **dict.fromkeys(("completed", "requires_action", "idle"), "stop"),
    **dict.fromkeys(("incomplete", "budget_exceeded"), "length"),
    "requires_continuation": "continuation",
}
# Each count by modality, under its name in generateContent.
_MODALITY_COUNTS = {
    "input_tokens_by_modality": "promptTokensDetails",
    "tool_use_tokens_by_modality": "toolUsePromptTokensDetails",
    "cached_tokens_by_modality": "cacheTokensDetails",
    "output_tokens_by_modality": "candidatesTokensDetails",
}
_TOOLS_WITH_FEES = ("google_search_call", "google_maps_call", "retrieval_call")
_EVENTS = ("interaction.created", "interaction.completed", "step.start", "step.delta")


def _is_request(body: Body) -> bool:
    # Without a stream, a background request is only queued. Its reply is fetched later, by another request.
    is_queued = body.get("background") is True and body.get("stream") is not True
    is_for_a_model = fields.names_model(body) or bool(string(body.get("agent")))
    return is_for_a_model and not is_queued and any(key in body for key in _INPUTS)


def _tool_choice(given: Any) -> Any:
    """A forbidden or forced call as most formats write it, which is how the state machine reads it."""
    allowed = mapping(mapping(given).get("allowed_tools"))
    mode, tools = string(given) or string(allowed.get("mode")), wire.sequence(allowed.get("tools"))
    if mode == "any":
        return {"name": tools[0]} if len(tools) == 1 else "required"
    return mode


def _read_request(url: str, body: Body, server: Server) -> Request:
    settings = mapping(body.get("generation_config"))
    parameters = wire.without(body, "model", "input", "system_instruction", "tools")
    if choice := _tool_choice(settings.get("tool_choice")):
        parameters["tool_choice"] = choice
    formats = [each.get("mime_type") for each in dicts(listed(body.get("response_format")))]
    sampling = fields.sampling(
        settings,
        {"thinking_level": "reasoning_effort"},
        is_streamed=body.get("stream") is True,
        wants_json="application/json" in (*formats, body.get("response_mime_type")),
    )
    if previous := string(body.get("previous_interaction_id")):
        sampling[names.PREVIOUS_RESPONSE_ID] = previous
    return Request(
        "gemini_interactions",
        string(body.get("model")) or string(body.get("agent")),
        gemini_steps.history(body.get("input")),
        gemini_steps.read_message,
        server,
        instructions=string(body.get("system_instruction")) or None,
        # An MCP server's headers hold its credentials.
        tools=[wire.without(tool, "headers") for tool in dicts(body.get("tools"))],
        convert_tool=lambda tool: wire.definition(tool.get("type"), tool),
        sampling=sampling,
        parameters=parameters,
        previous_response_id=previous,
    )


def _usage(reply: Body, steps: list[Body]) -> Usage:
    counts = mapping(reply.get("usage"))
    prompt = fields.total(counts.get("total_input_tokens"), counts.get("total_tool_use_tokens"))
    output = fields.total(counts.get("total_output_tokens"), counts.get("total_thought_tokens"))
    usage = Usage(
        prompt,
        0 if output is None and prompt is not None else output,  # Google leaves out a count of zero
        count(counts.get("total_cached_tokens")),
        reasoning=count(counts.get("total_thought_tokens")),
    )
    shares = {
        name: [
            {"modality": wire.as_text(each.get("modality")).upper(), "tokenCount": each.get("tokens")}
            for each in dicts(counts.get(key))
        ]
        for key, name in _MODALITY_COUNTS.items()
    }
    # The reply does not say which models an agent used, or how its searches are billed.
    is_grounded = any(each.get("count") for each in dicts(counts.get("grounding_tool_count")))
    if is_grounded or reply.get("agent") or any(step.get("type") in _TOOLS_WITH_FEES for step in steps):
        details_of(usage).has_unknown_charge = True
    return with_google_details(usage, {"usageMetadata": {**shares, "serviceTier": reply.get("service_tier")}})


def _read_reply(body: Body) -> Reply:
    steps, status = gemini_steps.reply_steps(body), string(body.get("status"))
    reason = None if status in _UNDER_WAY else status
    endings = {reason: _FINISH_REASONS.get(reason, "error")} if reason else {}
    errors = [body.get("error")]
    if status == "failed":
        errors += [*dicts(body.get("errors")), *[step.get("error") for step in steps]]
    return Reply(
        [fields.output(gemini_steps.parts(steps), reason, endings)],
        string(body.get("id")),
        string(body.get("model")),
        [reason] if reason else [],
        _usage(body, steps),
        error=next(filter(None, [wire.error_of({"error": each}) for each in errors]), None),
        wire=body,
        is_unread=status == "requires_action" and not steps,  # its calls are in a shape that we do not know
    )


class _Accumulator:
    """Joins a stream's events into an interaction."""

    def __init__(self) -> None:
        self.complete = False
        self._reply: Body = {}
        self._steps: dict[int, tuple[Body, list[Body]]] = {}  # each step's start and deltas

    def add(self, event: Body) -> bool:
        kind, index = event.get("event_type"), count(event.get("index")) or 0
        if kind == "step.start":
            self._steps[index] = (mapping(event.get("step")), [])
        elif kind == "step.delta":
            _, deltas = self._steps.setdefault(index, ({"type": "model_output"}, []))
            deltas.append(mapping(event.get("delta")))
        for given in (event, mapping(event.get("metadata"))):
            for key in ("status", "usage", "total_usage", "continuation_token", "error"):
                if given.get(key):
                    self._reply[key.removeprefix("total_")] = given[key]
        self._reply.update({key: value for key, value in mapping(event.get("interaction")).items() if value})
        is_last = kind == "interaction.completed"
        self.complete = is_last or self._reply.get("status") not in _UNDER_WAY
        return is_last or "error" in self._reply

    def body(self) -> Body:
        steps = [gemini_steps.joined(*step) for _, step in sorted(self._steps.items())]
        return {**self._reply, "steps": steps or dicts(self._reply.get("steps"))}


def _events(reply: Body) -> Iterator[tuple[str, Body]]:
    head = wire.without(reply, "steps", "error")
    is_over = reply.get("status") not in _UNDER_WAY
    if head:
        begun = wire.without(head, "usage", "continuation_token", "errors") if is_over else head
        yield "interaction.created", {"interaction": {**begun, "status": "in_progress"}}
    steps = dicts(reply.get("steps"))
    for index, step in enumerate(steps):
        start, deltas = gemini_steps.pieces_of(step)
        yield "step.start", {"index": index, "step": start}
        for delta in deltas:
            yield "step.delta", {"index": index, "delta": delta}
        if is_over or index < len(steps) - 1:
            yield "step.stop", {"index": index}
    if reply.get("error"):
        yield "error", {"error": reply["error"]}
    elif is_over:
        yield "interaction.completed", {"interaction": head}


def _write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
    for kind, event in _events(reply):
        yield f"event: {kind}\n".encode() + server_sent_events.frame({"event_type": kind, **event})


FORMAT = WireFormat(
    api_names=("gemini_interactions",),
    provider="gcp.gemini",
    key_variable="GEMINI_API_KEY",
    paths=Paths("interactions", after=r"/v\d[^/]*/(?:projects/[^/]+/locations/[^/]+/)?"),
    is_request=_is_request,
    read_request=_read_request,
    is_reply=lambda body: (
        type(body.get("steps")) is list
        and (body.get("object") == "interaction" or "total_input_tokens" in mapping(body.get("usage")))
    ),
    read_reply=_read_reply,
    framing=server_sent_events.FRAMING,
    accumulator=_Accumulator,
    is_event=lambda event: event.get("event_type") in _EVENTS,
    write_stream=_write_stream,
)
