"""`RunWriter`: one run's open spans, where they go, and what text they may hold."""

import json
import pickle
import zlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from opentelemetry.context import Context

from turnspan._base.faults import warn_once
from turnspan._checks.permissions import Grant
from turnspan._deliver.destinations import Route
from turnspan._deliver.metrics import Labels
from turnspan._deliver.spans import OpenSpan, RunTracer, new_id
from turnspan._model import names
from turnspan._model.charges import Miss
from turnspan._model.entries import Attributes, SpanData
from turnspan._model.hashing import outline, sha256
from turnspan._model.tags import MOST_TAGS, Tags
from turnspan._model.values import Snapshot, readable_json, size_of
from turnspan._profile.busy_time import BusyTime
from turnspan._profile.misses import MissFinder
from turnspan._profile.pieces import RequestReader
from turnspan._profile.sources import Ledger
from turnspan._record.records import ToolEnded
from turnspan._settings import Settings
from turnspan._text.fit import CONTENT_BYTES, Budget, cut
from turnspan._text.messages import TURN_KINDS
from turnspan._text.redact import Redactor
from turnspan._text.sanitizer import NAME_BYTES, Sanitizer
from turnspan._turns.actions import Action
from turnspan._turns.prompts import Prompt, ToolDefinitions
from turnspan._turns.states import RunKind
from turnspan._turns.turn import Turn

_MOST_SCORES = 32
_REMEMBERED_PROMPTS = 32
_LONGEST_REMEMBERED = 262_144
ALL_TEXT = TURN_KINDS | {"messages"}


class RunIdentity(NamedTuple):
    """The agent, user, conversation and tags that a run's spans carry."""

    kind: RunKind
    agent_name: str
    user_id: str | None
    conversation_id: str | None
    is_conversation_known: bool = False  # False if there is no id, or we made it up
    tags: Tags = ()
    program: str | None = None  # the script's name, for a run that a framework has declared


class CapturePolicy(NamedTuple):
    """What may be recorded of one run."""

    is_watched: bool  # something will read its spans: a sink, or a provider that sampled it
    kinds: frozenset[str]  # the kinds of content to record
    shows_all_text: bool  # so text that may quote anything, such as an error's, can be shown
    has_journal: bool
    keeps_evidence: bool  # the journal gets what a replay needs


@dataclass(slots=True)
class TurnSpans:
    """A turn's own span, and those under it."""

    span: OpenSpan
    finished: list[SpanData] | None = field(default_factory=list)  # None once the turn has been written
    grants: tuple[Grant, ...] | None = None  # for an inferred run: the grants at the turn's request
    undecided: list[ToolEnded] = field(default_factory=list)  # tools whose exception may be no failure
    inferred: dict[Action, OpenSpan] = field(default_factory=dict)  # unwrapped tools' spans, once started
    context_before: int | None = None  # the input tokens of the turn before; 0 if there was none
    miss: Miss | None = None


class HashedPrompt(NamedTuple):
    """A prompt's hash, and its sanitized text if that may be recorded."""

    text: str | None
    hash: str


class HashedTools(NamedTuple):
    """Sanitized tool definitions, and the hash of them."""

    definitions: list[Any]
    hash: str
    fitted: dict[int, str]  # for `SpanData.fitted_tools`


class Profiler(NamedTuple):
    """What splits a run's tokens among their sources."""

    requests: RequestReader
    ledger: Ledger


class PromptHashes:
    """Sanitizes and hashes prompts and tool lists, once for all the runs that share them."""

    def __init__(self) -> None:
        self._prompts: dict[tuple[Prompt, bool], HashedPrompt] = {}
        self._tools: WeakKeyDictionary[ToolDefinitions, HashedTools] = WeakKeyDictionary()

    def of_prompt(self, prompt: Prompt, sanitizer: Sanitizer, *, is_withheld: bool) -> HashedPrompt:
        """Sanitize and hash a prompt. Of one that is withheld, only the outline is hashed."""
        hashed = self._prompts.get((prompt, is_withheld))
        if hashed is None:
            text = sanitizer.text(prompt.raw)
            text = outline(text) if is_withheld else text
            if (
                prompt.stored_as is not None
            ):  # an id is no content, and its outline would not tell versions apart
                text = sanitizer.identifier(prompt.stored_as) + (f"\n{text}" if prompt.raw else "")
            hashed = HashedPrompt(None if is_withheld else text, sha256(text))
            if prompt.is_reused and len(prompt.raw) <= _LONGEST_REMEMBERED:
                if len(self._prompts) >= _REMEMBERED_PROMPTS:
                    self._prompts.clear()
                self._prompts[prompt, is_withheld] = hashed
        return hashed

    def of_tools(self, tools: ToolDefinitions, sanitizer: Sanitizer, *, is_withheld: bool) -> HashedTools:
        """Sanitize and hash a list of tools. If it is withheld, only its names and outline are hashed."""
        hashed = self._tools.get(tools)
        if hashed is None:
            definitions = sanitizer.schema(tools.definitions)
            text = json.dumps(definitions, sort_keys=True, ensure_ascii=False)
            if is_withheld:
                text = json.dumps([[tool.get("name") for tool in definitions], outline(text)])
            hashed = self._tools[tools] = HashedTools(definitions, sha256(text), {})
        return hashed


def sanitizer_for(settings: Settings) -> Sanitizer:
    """Make the sanitizer that these settings ask for."""
    wanted = (settings.redact, settings.redact_patterns, settings.redactor)
    return Sanitizer(Redactor(*wanted) if any(wanted) else None)


def score_name(name: str, settings: Settings) -> str:
    """A score's name as it may be recorded."""
    return sanitizer_for(settings).name(name)


def _tag_attributes(tags: Tags, sanitizer: Sanitizer) -> dict[str, str]:
    if len(tags) > MOST_TAGS:
        warn_once("many tags", f"a run has more than {MOST_TAGS} tags, so the innermost are left out.")
    # As a dict, so that a key such as `api_key` marks its value as a secret.
    clean = (
        item for key, value in tags[:MOST_TAGS] for item in _as_dict(sanitizer.value({key: value})).items()
    )
    return {names.TAG_PREFIX + key: cut(str(value), NAME_BYTES) for key, value in clean}


def _as_dict(clean: object) -> dict[str, object]:
    return clean if isinstance(clean, dict) else {}  # a redactor that fails withholds the whole


class RunWriter:
    """Starts a run's span, and holds what the writing of all its spans shares."""

    def __init__(
        self,
        settings: Settings,
        sanitizer: Sanitizer,
        hashes: PromptHashes,
        route: Route,
        identity: RunIdentity,
        parent: "RunWriter | None",
        outer: Context,
        start: int,
        *,
        is_replay: bool,
    ) -> None:
        self.settings, self.sanitizer, self.identity = settings, sanitizer, identity
        self.run_id = f"{new_id(128):032x}"
        self.is_nested = parent is not None
        self.metrics = route.metrics
        self.flags: set[str] = set()
        self.scores: Attributes = {}
        self.unattached_spans: list[SpanData] = []  # chat and tool spans that belong to no turn's entry
        self.stored_prompt: str | None = None  # the hash of the prompt that the journal got last
        self.misses = MissFinder()
        self.context_tokens = 0  # the input of the loop's latest call
        self.model_time, self.tool_time = BusyTime(), BusyTime()
        self.packed_task = b""  # compressed, since it is held until the run ends
        self._profiler: Profiler | bytes | None = None
        self.tool_labels: dict[str, tuple[str, str]] = {}  # for each name: as it is stored, and in metrics
        self._hashes = hashes
        self._last_prompt: tuple[Prompt, HashedPrompt] | None = None
        self._first_prompt_hash: str | None = None
        self._turns: WeakKeyDictionary[Turn, TurnSpans] = WeakKeyDictionary()
        self._latest_turn: TurnSpans | None = None

        has_span = identity.kind is not RunKind.TOOL_ONLY
        name = sanitizer.name(identity.agent_name)
        self.agent_label = (names.AGENT_NAME, name if has_span else None)
        common: Attributes = {names.AGENT_NAME: name, names.RUN_ID: self.run_id} if has_span else {}
        tags = _tag_attributes(identity.tags, sanitizer)
        common |= tags
        wanted = [names.TAG_PREFIX + key for key in settings.metric_tags]
        self.tag_labels: Labels = tuple((key, tags[key]) for key in wanted if key in tags)
        self.user_id = None if identity.user_id is None else sanitizer.identifier(identity.user_id)
        if identity.conversation_id:
            common[names.CONVERSATION_ID] = sanitizer.identifier(identity.conversation_id)
        # A nested run shares its caller's trace, and so the limit on that trace's size.
        budget = parent.tracer.budget if parent else Budget(int(settings.content_budget), route.ceiling)
        sinks = route.sinks if has_span or route.has_journal else ()
        self._has_sinks = has_span and bool(sinks)
        self._journals_writes = route.has_journal and not is_replay
        self.tracer: RunTracer = RunTracer(route.tracer, sinks, budget, self.run_id, common)
        if has_span:
            self.span = self._start_run_span(name, parent, outer, start)
        is_watched = not has_span or bool(sinks) or self.span.span.is_recording()
        kinds = settings.content if is_watched else frozenset()
        if is_replay:  # a replay compares all the text, whatever may be stored
            kinds |= ALL_TEXT
        has_journal, shows_all = has_span and route.has_journal, kinds >= ALL_TEXT
        self.capture = CapturePolicy(is_watched, kinds, shows_all, has_journal, has_journal and shows_all)

    def _start_run_span(self, name: str, parent: "RunWriter | None", outer: Context, start: int) -> OpenSpan:
        identity = self.identity
        attributes: Attributes = {
            names.OPERATION: "invoke_agent",
            names.INFERRED: identity.kind is not RunKind.WRAPPED,
        }
        if self.user_id is not None:
            attributes[names.USER_ID] = self.user_id
        if identity.program is not None:
            attributes[names.RUN_PROGRAM] = self.sanitizer.name(identity.program)
        if parent is not None:
            attributes[names.RUN_PARENT_ID] = parent.run_id
        span = self.tracer.start("run", f"invoke_agent {name}", outer, attributes, start)
        self.tracer.announce(span, [] if parent is None else parent._open_turn_so_far())
        return span

    def _open_turn_so_far(self) -> list[SpanData]:
        spans = self._latest_turn
        return [spans.span.data, *finished] if spans and (finished := spans.finished) else []

    def journals(self, *, tool_writes: bool) -> bool:
        """Whether the journal gets a wrapped tool's call. Outside any run, it gets those that write."""
        return self.capture.has_journal or (self._journals_writes and tool_writes)

    def as_text(self, value: Any) -> str:
        """A JSON value as sanitized text. Secrets are easier to find while it still has its keys."""
        return self.sanitizer.rendered(value)

    def safe_pieces(self, pieces: list[Any]) -> Any:
        """A generator's items, sanitized together, since a secret may be split between them."""
        return self.sanitizer.pieces(pieces)

    def result_text(self, value: Any, *, is_pieces: bool) -> str:
        """A tool's result as text. Any value but a string is sanitized first, if it will be recorded."""
        if type(value) is str:
            return value
        if not self.capture.is_watched:
            return readable_json(value)
        return self.as_text(self.safe_pieces(value) if is_pieces else value)

    def state_text(self, state: Any) -> str:
        """An agent's state as sanitized JSON."""
        return json.dumps(self.sanitizer.value(Snapshot(state).value), ensure_ascii=False)

    def name_user(self, user_id: str) -> None:
        """Take the user that a request names, unless the run has one."""
        if self.user_id is None:
            self.user_id = self.span.data.attributes[names.USER_ID] = self.sanitizer.identifier(user_id)

    def join_conversation(self, conversation_id: str) -> None:
        """Give this conversation id to the spans that are still open, unless the run already has one."""
        if not self.identity.is_conversation_known:
            self.identity = self.identity._replace(
                conversation_id=conversation_id, is_conversation_known=True
            )
            self.tracer.common[names.CONVERSATION_ID] = self.sanitizer.identifier(conversation_id)

    def spans_of(self, turn: Turn) -> TurnSpans:
        """A turn's spans. Whoever asks first starts its own span."""
        spans = self._turns.get(turn)
        if spans is None:
            attributes: Attributes = {names.OPERATION: "react", names.TURN_INDEX: turn.facts.index}
            span = self.tracer.start("turn", "turn", self.span, attributes, turn.start)
            # Of two threads that start it at once, one wins. The other's span never ends, so is never sent.
            spans = self._latest_turn = self._turns.setdefault(turn, TurnSpans(span))
        return spans

    def turn_span(self, turn: Turn | None) -> OpenSpan:
        """The span of a turn, or with None the span of the run."""
        return self.span if turn is None else self.spans_of(turn).span

    def started_span(self, turn: Turn | None) -> OpenSpan:
        """Like `turn_span`, but it starts nothing: until a turn has its span, this gives the run's."""
        spans = None if turn is None else self._turns.get(turn)
        return self.span if spans is None else spans.span

    def keep(self, data: SpanData, turn: Turn | None) -> None:
        """Hold a finished chat or tool span for the entry that it belongs in."""
        if not self._has_sinks:
            return
        finished = None if turn is None else self.spans_of(turn).finished
        if finished is not None:
            finished.append(data)
        elif self.capture.has_journal:
            self.unattached_spans.append(data)

    def move_into(self, turn: Turn, data: SpanData) -> None:
        """Put a finished tool span, which was thought to belong to no turn, in this turn's entry."""
        self.unattached_spans[:] = [span for span in self.unattached_spans if span is not data]
        self.keep(data, turn)

    def hashed_prompt(self, prompt: Prompt) -> HashedPrompt:
        """A prompt's sanitized text and its hash."""
        if prompt.hash is not None:
            return HashedPrompt(None, prompt.hash)
        last = self._last_prompt
        if last is None or last[0] is not prompt:
            last = self._last_prompt = prompt, self._hash(prompt)
        return last[1]

    def _hash(self, prompt: Prompt) -> HashedPrompt:
        content, hash_of = self.settings.content, partial(self._hashes.of_prompt, prompt, self.sanitizer)
        if content >= ALL_TEXT or prompt.source == "template":  # a template has nothing filled in
            return hash_of(is_withheld=False)
        if "messages" in content and prompt.is_reused:
            # A later system text may quote the kinds of content that are left out.
            hashed = hash_of(is_withheld=False)
            self._first_prompt_hash = self._first_prompt_hash or hashed.hash
            if hashed.hash == self._first_prompt_hash:
                return hashed
        return hash_of(is_withheld=True)

    def needs_text_of(self, prompt: Prompt) -> bool:
        """Whether the journal has yet to be given this prompt's text."""
        return self.capture.has_journal and self.hashed_prompt(prompt).hash != self.stored_prompt

    def keep_task(self, text: str) -> None:
        """Keep as much of the run's sanitized task as its span will carry."""
        self.packed_task = zlib.compress(cut(text, CONTENT_BYTES).encode(), level=1)

    def task(self) -> str:
        """What `keep_task` kept, or ""."""
        return zlib.decompress(self.packed_task).decode() if self.packed_task else ""

    def profiler(self) -> Profiler:
        """The run's profiler, made or unpacked if need be. Only the writing of a record may ask for it."""
        held = self._profiler or Profiler(RequestReader(), Ledger())
        self._profiler = profiler = pickle.loads(zlib.decompress(held)) if isinstance(held, bytes) else held
        return profiler

    def held_bytes(self, turn: Turn | None) -> int:
        """Roughly the memory of the task, and of the finished spans that wait for `turn` to end."""
        spans = None if turn is None else self._turns.get(turn)
        return len(self.packed_task) + sum(size_of(data.content) for data in (spans and spans.finished) or ())

    def shrink(self) -> None:
        """Drop the texts that only save work, and pack the profiler. Queue it as a record."""
        self._last_prompt = None
        self.sanitizer.forget_texts()
        if isinstance(self._profiler, Profiler):
            self._profiler = zlib.compress(pickle.dumps(self._profiler), level=1)

    def hashed_tools(self, tools: ToolDefinitions) -> HashedTools:
        """Sanitized tool definitions and their hash."""
        return self._hashes.of_tools(
            tools, self.sanitizer, is_withheld="messages" not in self.settings.content
        )

    def add_score(self, name: str, value: bool | float) -> None:
        """Keep a score for the run's span, unless the run has too many already."""
        key = names.SCORE_PREFIX + self.sanitizer.name(name)
        if len(self.scores) < _MOST_SCORES or key in self.scores:
            self.scores[key] = value
