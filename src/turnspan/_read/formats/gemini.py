"""Google's generateContent API, on the Gemini API and on Vertex AI."""

from collections.abc import Iterator
from urllib.parse import unquote

from turnspan._model.records import Reply, Request, Server, Usage, text_of
from turnspan._read.formats import fields, gemini_content, server_sent_events, wire
from turnspan._read.formats.gemini_content import camel, enum_name
from turnspan._read.formats.usage import details_of, with_google_details
from turnspan._read.formats.wire import Body, count, dicts, mapping, string
from turnspan._read.formats.wire_format import Paths, WireFormat

_SAMPLING = {
    "topP": "top_p",
    "topK": "top_k",
    "maxOutputTokens": "max_tokens",
    "candidateCount": "n",
    "stopSequences": "stop",
    "frequencyPenalty": "frequency_penalty",
    "presencePenalty": "presence_penalty",
    "thinkingLevel": "reasoning_effort",
}
_MODES = ("MODE_UNSPECIFIED", "AUTO", "ANY", "NONE")
# Higher numbers differ between the Gemini API and Vertex AI, and none of them means a normal ending.
_NUMBERED_REASONS = ("FINISH_REASON_UNSPECIFIED", "STOP", "MAX_TOKENS", "SAFETY", "RECITATION")
_FILTERED = ("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")
_POLICY_STOPS = ("ESCALATION", "PUP_LIMITED_DISABLED")
_FINISH_REASONS = {
    **{prefix + reason: "content_filter" for reason in _FILTERED for prefix in ("", "IMAGE_")},
    **dict.fromkeys(_POLICY_STOPS, "content_filter"),
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "continuation",
}


def _read_request(url: str, body: Body, server: Server) -> Request:
    given = camel(body)
    model, _, method = unquote(url.partition("?")[0]).rstrip("/").rpartition("/")[2].rpartition(":")
    system = given.get("systemInstruction")
    parameters = wire.without(given, "contents", "systemInstruction", "tools", "model")
    calling = camel(camel(given.get("toolConfig")).get("functionCallingConfig"))
    allowed = wire.sequence(calling.get("allowedFunctionNames"))
    # The state machine reads a forbidden or forced call from `tool_choice`, as most formats write it.
    mode = (enum_name(calling.get("mode"), _MODES) or "").upper()
    if mode == "NONE":
        parameters["tool_choice"] = "none"
    elif mode == "ANY":
        parameters["tool_choice"] = {"name": allowed[0]} if len(allowed) == 1 else "required"
    settings = camel(given.get("generationConfig"))
    return Request(
        "gemini",
        model or None,
        gemini_content.history(given.get("contents")),
        gemini_content.read_message,
        server,
        instructions=string(system) or text_of(gemini_content.read_message(system)) or None,
        tools=gemini_content.tools(given.get("tools")),
        convert_tool=gemini_content.read_tool,
        sampling=fields.sampling(
            {**settings, **camel(settings.get("thinkingConfig"))},
            _SAMPLING,
            is_streamed=method == "streamGenerateContent",
            wants_json=settings.get("responseMimeType") == "application/json",
        ),
        parameters=parameters,
    )


def _is_reply(body: Body) -> bool:
    given = camel(body)
    if "usageMetadata" in given and any(key.endswith("TokenCount") for key in camel(given["usageMetadata"])):
        return True
    candidates = map(camel, dicts(given.get("candidates")))
    return _block_reason(given) is not None or any(
        "parts" in mapping(each.get("content")) or "finishReason" in each for each in candidates
    )


def _block_reason(reply: Body) -> str | None:
    return enum_name(camel(reply.get("promptFeedback")).get("blockReason"), ("", "SAFETY"))


def _finish_reason(candidate: Body) -> str | None:
    reason = enum_name(candidate.get("finishReason"), _NUMBERED_REASONS)
    return None if reason == _NUMBERED_REASONS[0] else reason


def _usage(reply: Body) -> Usage:
    usage = camel(reply.get("usageMetadata"))
    prompt = fields.total(usage.get("promptTokenCount"), usage.get("toolUsePromptTokenCount"))
    output = fields.total(usage.get("candidatesTokenCount"), usage.get("thoughtsTokenCount"))
    found = Usage(
        prompt,
        0 if output is None and prompt is not None else output,  # Google leaves out a count of zero
        count(usage.get("cachedContentTokenCount")),
        reasoning=count(usage.get("thoughtsTokenCount")),
    )
    for candidate in map(camel, dicts(reply.get("candidates"))):
        sources = dicts(camel(candidate.get("groundingMetadata")).get("groundingChunks"))
        if any(source.get("maps") for source in sources):  # the table has no price for Maps grounding
            details_of(found).has_unknown_charge = True
    return with_google_details(found, reply)


def _read_reply(body: Body) -> Reply:
    reply = camel(body)
    outputs, reasons = [], []
    for candidate in map(camel, dicts(reply.get("candidates"))):
        reason = _finish_reason(candidate)
        # Google adds reasons often, and an unknown one is no sign that the reply is whole.
        endings = {reason: _FINISH_REASONS.get(reason.upper(), "error")} if reason else {}
        outputs.append(fields.output(gemini_content.reply_parts(candidate.get("content")), reason, endings))
        reasons += [reason] if reason else []
    if not outputs and (reason := _block_reason(reply)):
        outputs, reasons = [fields.output([], reason, {reason: "content_filter"})], [reason]
    error, status = wire.error_of(reply), string(mapping(reply.get("error")).get("status"))
    return Reply(
        outputs,
        string(reply.get("responseId")),
        string(reply.get("modelVersion")),
        reasons,
        _usage(reply),
        error=error and (status or error[0], error[1]),
        wire=body,
    )


class _Accumulator:
    """Joins a stream's chunks, each of which has the shape of a reply."""

    def __init__(self) -> None:
        self.complete = False
        self._reply: Body = {}
        self._candidates: dict[int, tuple[Body, list[Body]]] = {}
        self._ended: set[int] = set()

    def add(self, event: Body) -> bool:
        chunk = camel(event)
        for given in map(camel, dicts(chunk.pop("candidates", None))):
            index = count(given.get("index")) or 0
            candidate, parts = self._candidates.setdefault(index, ({}, []))
            # Vertex AI sends some fields empty in every chunk but the one that has them.
            candidate.update({key: value for key, value in given.items() if value or key not in candidate})
            parts += map(camel, dicts(gemini_content.listed(mapping(given.get("content")).get("parts"))))
            if _finish_reason(given):
                self._ended.add(index)
        usage = camel(chunk.pop("usageMetadata", None))
        self._reply.update(chunk)
        if usage:
            self._reply.setdefault("usageMetadata", {}).update(usage)
        if self._candidates:
            self.complete = len(self._ended) == len(self._candidates)
        else:
            self.complete |= _block_reason(chunk) is not None
        # The SDK calls a function as soon as it has the chunk, before it looks for the stream's end.
        return bool(chunk.get("error")) or (self.complete and "totalTokenCount" in usage)

    def body(self) -> Body:
        candidates = [
            {**candidate, "content": {"role": "model", "parts": gemini_content.joined_texts(parts)}}
            if parts
            else candidate
            for _, (candidate, parts) in sorted(self._candidates.items())
        ]
        return {**self._reply, "candidates": candidates} if candidates else dict(self._reply)


def _write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
    """A recorded reply as one chunk, and then its error if it had one."""
    if chunk := wire.without(reply, "error"):
        yield server_sent_events.frame(chunk)
    if reply.get("error"):
        yield server_sent_events.frame({"error": reply["error"]})


FORMAT = WireFormat(
    api_names=("gemini",),
    provider="gcp.gemini",
    key_variable="GEMINI_API_KEY",
    paths=Paths("generateContent", "streamGenerateContent", after="(?::|%3[Aa])"),
    is_request=lambda body: "contents" in body,
    read_request=_read_request,
    is_reply=_is_reply,
    read_reply=_read_reply,
    framing=server_sent_events.FRAMING,
    accumulator=_Accumulator,
    is_event=_is_reply,
    write_stream=_write_stream,
)
