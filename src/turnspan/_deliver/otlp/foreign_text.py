"""Applying redaction and the `content` setting to what other code wrote on our provider's spans."""

import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from opentelemetry.sdk.trace import Event, ReadableSpan, SpanProcessor
from opentelemetry.trace import Link, Status

from turnspan._base.faults import contained
from turnspan._deliver.otlp.batches import as_dict
from turnspan._deliver.spans import ending_span
from turnspan._model import names
from turnspan._model.values import WITHHELD, from_json_container, readable_json
from turnspan._settings import Settings
from turnspan._text.fit import cut, fit
from turnspan._text.messages import KINDS
from turnspan._text.redact import Redactor
from turnspan._text.sanitizer import Sanitizer
from turnspan._text.structures import last_word

_STATUS_BYTES = 512
_is_redacting = ContextVar("turnspan.is_redacting", default=False)

# Another library's text may hold any kind of content, so if any kind is off, only these keys are kept.
_KIND_OF_KEY = {names.TOOL_ARGUMENTS: "action", names.TOOL_RESULT: "observation"}
_LABEL_KEYS = frozenset(
    """code.file.path code.filepath code.function code.function.name code.namespace db.collection.name db.name
    db.namespace db.operation db.operation.name db.system db.system.name error.type exception.type
    gen_ai.agent.id gen_ai.agent.name gen_ai.conversation.id gen_ai.operation.name gen_ai.output.type
    gen_ai.provider.name gen_ai.request.model gen_ai.response.finish_reasons gen_ai.response.id
    gen_ai.response.model gen_ai.system gen_ai.tool.call.id gen_ai.tool.name gen_ai.tool.type http.flavor
    http.host http.method http.request.method http.route http.scheme llm.model_name llm.provider llm.system
    mcp.method.name mcp.protocol.version mcp.session.id messaging.destination.name messaging.operation.name
    messaging.operation.type messaging.system net.peer.name network.protocol.name network.protocol.version
    network.transport openinference.span.kind rpc.method rpc.response.status_code rpc.service rpc.system
    server.address service.peer.name session.id tool.name url.scheme user.id""".split()  # noqa: SIM905
)
# A number can be content too, as a PIN among a tool's arguments is.
_MEASURE_PREFIXES = ("gen_ai.request.", "gen_ai.usage.", "llm.token_count.")
_MEASURE_WORDS = frozenset(
    """attempt attempts bytes cost count duration index latency length lineno ms port retries seconds size
    step tokens usd""".split()  # noqa: SIM905
)
_OPERATIONS = frozenset(
    """chat create_agent embeddings execute_tool generate_content invoke_agent text_completion
    DELETE GET HEAD OPTIONS PATCH POST PUT""".split()  # noqa: SIM905
)
_NAME_IN_CODE = re.compile(r"[A-Za-z_.]{1,80}")


def _is_free_of_content(key: str, value: Any) -> bool:
    if type(value) in (int, float):
        is_named = key.startswith(_MEASURE_PREFIXES) or key.endswith("status_code")
        return is_named or last_word(key) in _MEASURE_WORDS or key in _LABEL_KEYS
    return type(value) is bool or key in _LABEL_KEYS


def _name_without_content(name: str, attributes: Mapping[str, Any]) -> str:
    """Keep a name such as `Agent.run`. Cut any other at the first word that might be content."""
    if _NAME_IN_CODE.fullmatch(name):
        return name
    labels = (str(value) for key, value in attributes.items() if key in _LABEL_KEYS)
    known, words = _OPERATIONS.union(*map(str.split, labels)), name.split()
    count = next((at for at, word in enumerate(words) if word not in known), None)
    return name if count is None else " ".join([*words[:count], WITHHELD])


def _as_json_value(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Mapping):
        return {key: _as_json_value(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return list(map(_as_json_value, value))
    if isinstance(value, int | float) and not isinstance(value, bool):  # such as an `HTTPStatus`
        return int(value) if isinstance(value, int) else float(value)
    return value


def _fitted(key: str, value: Any) -> Any:
    if type(value) is list:
        return tuple(_fitted(key, item) for item in value)
    return fit(key, value) if type(value) in (str, dict) else value


class _GatedSpan(ReadableSpan):
    """A copy of a span, with counts that can be set to tell how much was left out of it."""

    dropped_attributes = dropped_events = dropped_links = 0


class TextGate(SpanProcessor):
    """Hands each finished span to `outputs`. If the gate itself fails, the span does not leave."""

    def __init__(self, settings: Settings, outputs: Sequence[SpanProcessor]) -> None:
        self._sanitizer = Sanitizer(Redactor(settings.redact, settings.redact_patterns, settings.redactor))
        self._kinds = settings.content
        self._shows_all = settings.content >= KINDS
        self._outputs = outputs

    def on_end(self, span: ReadableSpan) -> None:
        # A redactor that calls a traced service would make a span for each span, without end.
        if _is_redacting.get() or not span.context or not span.context.trace_flags.sampled:
            return
        with contained("redacting a span"):
            token = _is_redacting.set(True)
            try:
                gated = self._gated(span)
            finally:
                _is_redacting.reset(token)
            for output in self._outputs:
                output.on_end(gated)

    def _gated(self, span: ReadableSpan) -> ReadableSpan:
        """Filter all of another library's span, and whatever other code has added to one of ours."""
        own = ending_span.get()
        if own is not None and span.context and own.data.span_id != span.context.span_id:
            own = None
        ours = {} if own is None else own.written
        attributes = as_dict(span.attributes)
        theirs = {
            key: value
            for key, value in attributes.items()
            if (written := ours.get(key)) != value and not (type(written) is list and tuple(written) == value)
        }
        events, status = list(span.events), span.status
        their_events = events[: max(len(events) - len(own.data.events), 0)] if own else events
        is_our_name = own is not None and span.name == own.data.name
        is_our_status = not status.description or (own is not None and status.description == own.data.error)
        if is_our_name and is_our_status and not (theirs or their_events or span.links):
            return span

        sanitizer = self._sanitizer.for_run()
        kept = self._attributes(theirs, sanitizer)
        attributes = {key: value for key, value in attributes.items() if key not in theirs} | kept
        events[: len(their_events)] = [
            Event(self._name(e.name, {}, sanitizer), self._attributes(e.attributes, sanitizer), e.timestamp)
            for e in their_events
        ]
        if not is_our_status:
            said = cut(sanitizer.text(str(status.description)), _STATUS_BYTES) if self._shows_all else None
            status = Status(status.status_code, said)
        gated = _GatedSpan(
            span.name if is_our_name else self._name(span.name, attributes, sanitizer),
            span.context,
            span.parent,
            span.resource,
            attributes,
            events,
            [Link(link.context, self._attributes(link.attributes, sanitizer)) for link in span.links],
            kind=span.kind,
            status=status,
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=span.instrumentation_scope,
        )
        gated.dropped_attributes = span.dropped_attributes + len(theirs) - len(kept)
        gated.dropped_events, gated.dropped_links = span.dropped_events, span.dropped_links
        return gated

    def _name(self, name: object, attributes: Mapping[str, Any], sanitizer: Sanitizer) -> str:
        clean = sanitizer.identifier(str(name))
        return clean if self._shows_all else _name_without_content(clean, attributes)

    def _attributes(self, given: Mapping[str, Any] | None, sanitizer: Sanitizer) -> dict[str, Any]:
        values = {key: _as_json_value(value) for key, value in (given or {}).items()}
        if not self._shows_all:
            values = {
                key: value
                for key, value in values.items()
                if _is_free_of_content(key, value) or _KIND_OF_KEY.get(key) in self._kinds
            }
        # JSON is read decoded, since its escapes would hide a secret.
        spelled = {key: found for key, value in values.items() if (found := from_json_container(value))}
        # Together, since a key such as `password` tells what its value is.
        clean = sanitizer.value(values | spelled) if values else {}
        return {
            key: _fitted(key, readable_json(value) if key in spelled and type(value) is not str else value)
            for key, value in clean.items()
        }
