"""Bedrock's `invoke` with a prompt in a model's own body, as Llama, Titan, Mistral and Command take it."""

from collections.abc import Iterator
from dataclasses import replace

from turnspan._model.records import Reply, Request, Server, Usage, text_message
from turnspan._read.formats import aws_frames, bedrock_converse, cohere, cohere_v1, fields, wire
from turnspan._read.formats.anthropic_hosted import INVOCATION_METRICS, on_bedrock
from turnspan._read.formats.wire import Body, count, dicts, mapping, string
from turnspan._read.formats.wire_format import Paths

_SAMPLING = {
    **cohere.SAMPLING,
    **dict.fromkeys(("max_gen_len", "maxTokenCount", "max_tokens_to_sample"), "max_tokens"),
    "topP": "top_p",
    "stopSequences": "stop",
}
# Each model has its own names for its list of choices, for their text and for why they ended.
_CHOICES = ("results", "outputs", "generations", "choices")
_TEXTS = ("generation", "outputText", "text", "completion")
_REASONS = ("stop_reason", "completionReason", "finish_reason")
_FINISH_REASONS = {
    **cohere.FINISH_REASONS,
    **dict.fromkeys(("FINISH", "FINISHED", "STOP_CRITERIA_MET"), "stop"),
    "CONTENT_FILTERED": "content_filter",
}
_ACTIONS = ("invoke", "invoke-with-response-stream")


def _read_request(url: str, body: Body, server: Server) -> Request:
    settings = {**body, **mapping(body.get("textGenerationConfig"))}
    return Request(
        "bedrock_prompt",
        None,
        [wire.as_text(body.get("prompt") or body.get("inputText"))],
        lambda prompt: text_message("user", prompt),
        server,
        sampling=fields.sampling(settings, _SAMPLING, is_streamed=False),
        parameters=wire.without(body, "prompt", "inputText"),
    )


def _choices(body: Body) -> list[Body]:
    return next(filter(None, [dicts(body.get(key)) for key in _CHOICES]), [body])


def _first(choice: Body, keys: tuple[str, ...]) -> str | None:
    return next(filter(None, [string(choice.get(key)) for key in keys]), None)


def _read_reply(body: Body) -> Reply:
    choices = _choices(body)
    reasons = [_first(choice, _REASONS) for choice in choices]
    outputs = [
        fields.output(fields.texts(_first(choice, _TEXTS)), reason, _FINISH_REASONS)
        for choice, reason in zip(choices, reasons, strict=True)
    ]
    if body.get("amazon-bedrock-guardrailAction") == "INTERVENED":
        outputs = [{**output, "finish_reason": "content_filter"} for output in outputs]
    counts = [body.get("generation_token_count"), body.get("totalOutputTextTokenCount")]
    return Reply(
        outputs,
        string(body.get("id")),
        finish_reasons=list(filter(None, reasons)),
        usage=Usage(
            count(body.get("prompt_token_count", body.get("inputTextTokenCount"))),
            fields.total(*counts, *[choice.get("tokenCount") for choice in choices]),
        ),
        error=wire.error_of(body),
        wire=body,
    )


class _Accumulator:
    """Joins a stream's chunks into one of the same shape, which has all the text of the first choice."""

    def __init__(self) -> None:
        self.complete = False
        self._reply: Body = {}
        self._choice: Body = {}
        self._texts: dict[str, list[str]] = {}

    def add(self, event: Body) -> bool:
        choice = _choices(event)[0]
        for kept, given in ((self._reply, event), (self._choice, choice)):
            kept.update({key: value for key, value in given.items() if value is not None or key not in kept})
        for key in _TEXTS:
            if type(choice.get(key)) is str and not choice.get("index"):
                self._texts.setdefault(key, []).append(choice[key])
        self.complete |= INVOCATION_METRICS in event or _first(choice, _REASONS) is not None
        return INVOCATION_METRICS in event or "error" in event

    def body(self) -> Body:
        choice = {**self._choice, **{key: "".join(pieces) for key, pieces in self._texts.items()}}
        holder = next((key for key in _CHOICES if dicts(self._reply.get(key))), None)
        if holder is None:
            return {**self._reply, **choice}
        return {**self._reply, holder: [wire.without(choice, INVOCATION_METRICS, "error")]}


def _write_stream(reply: Body, request: Body, is_whole: bool) -> Iterator[bytes]:
    """A recorded reply as one chunk, and then its error if it had one."""
    if chunk := wire.without(reply, "error", "type"):
        yield aws_frames.chunk_frame(chunk)
    if reply.get("error"):
        yield aws_frames.chunk_frame({"error": reply["error"]})


_PROMPT = on_bedrock(
    replace(
        bedrock_converse.FORMAT,
        read_request=_read_request,
        read_reply=_read_reply,
        accumulator=_Accumulator,
        write_stream=_write_stream,
    ),
    "bedrock_prompt",
    lambda body: type(body.get("prompt")) is str or "textGenerationConfig" in body,
)
FORMATS = [
    # Stability's models take a prompt too, and make images.
    replace(_PROMPT, paths=Paths(*_ACTIONS, after=r"/model/(?!.*stability\.).+/")),
    # Without its settings, Titan's body is the same for text as for an embedding.
    replace(
        _PROMPT,
        paths=Paths(*_ACTIONS, after="/model/.*titan-t.+/"),
        is_request=lambda body: "inputText" in body,
    ),
    on_bedrock(
        cohere_v1.FORMAT,
        "bedrock_cohere",
        lambda body: type(body.get("message")) is str or type(body.get("tool_results")) is list,
    ),
]
