"""Taking agents and tools from the `invoke_agent` and `execute_tool` spans of any framework.

The framework gets each such span as a `_FrameworkSpan`, and our scope follows whichever is current. The
application's provider still gets the span. Ours gets it only if no span of ours stands for it.
"""

import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer

from turnspan._base.faults import contained
from turnspan._base.locks import RLock
from turnspan._deliver import repeated_tokens, sdk_compat
from turnspan._deliver.held_span import HeldSpan
from turnspan._deliver.otlp.variables import disabled_instrumentations
from turnspan._model import names
from turnspan._model.values import from_json_container
from turnspan._read.failures.exceptions import TOOL_ERROR
from turnspan._runs import active, scope
from turnspan._runs.run import Outcome
from turnspan._runs.scope import Activation, Scope
from turnspan._wrap.declared import AgentFacts, DeclaredAgent, DeclaredTool, Failed, FrameworkPatches, Role

Start = Callable[..., trace.Span]

# A span is known by the first word of its name, since many get their attributes only later.
_GROUPS = ("invoke_workflow", "invoke_swarm", "invoke_graph")  # the last two are Strands'
_STEPS = ("chat", "generate_content", "text_completion", "execute_event_loop_cycle", "call_llm")
_ADK_BATCH = "execute_tool (merged)"  # sums up parallel calls, and is no call itself
# A framework goes by the first word of its tracer's name, or else by the name given here.
_MODULE_NAMES = {"gcp": "google_adk", "pydantic": "pydantic_ai"}
# The first words of a framework's spans that tell of no work of an agent, such as its message bus.
_PLUMBING = {"autogen": ("autogen", "create_agent")}

# For any other span, the framework's span that it is under.
_started_under: "weakref.WeakKeyDictionary[trace.Span, _FrameworkSpan]" = weakref.WeakKeyDictionary()


def _framework_span(context: Context | None = None) -> "_FrameworkSpan | None":
    """The framework's span that is current, or that the current span is under."""
    span = trace.get_current_span(context)
    return span if isinstance(span, _FrameworkSpan) else _started_under.get(span) if _started_under else None


def _framework_of(library: str) -> str:
    package = re.split(r"[-. ]", library)[0]
    return _MODULE_NAMES.get(package, package)


def _pass_over(name: str, context: Context | None, **_: Any) -> trace.Span:
    """A span that is not exported, and whose children go to its parent."""
    return trace.NonRecordingSpan(trace.get_current_span(context).get_span_context())


def _scope_here(given: Scope) -> Scope:
    """What a framework's current span puts in force, unless something else has been since it started."""
    span = _framework_span()
    return given if span is None or span.started_in is not given else span.inside()


class _FrameworkSpan(HeldSpan):
    """A framework's span that declares nothing, such as the one round a model call or a cycle of its loop."""

    def __init__(
        self,
        patches: FrameworkPatches,
        library: str,
        name: str,
        attributes: Any,
        context: Context,
        start: Start,
    ) -> None:
        """`start` makes the span on its provider."""
        super().__init__(name, attributes)
        self.patches, self.library, self._start, self._context = patches, library, start, context
        self.above, self.started_in = _framework_span(context), scope.current.get()
        token = otel_context.attach(context)
        try:
            self.outside = scope.in_force()
        finally:
            otel_context.detach(token)
        self.waiting: list[_ToolSpan] = [] if self.above is None else self.above.waiting

    def inside(self) -> Scope:
        """The scope of the code that runs under it."""
        return self.outside

    def stand_in(self, *, start: bool = False) -> trace.Span:
        """The span to take its children. With `start`, an agent's run is started to be that span."""
        if self.above is not None:
            return self.above.stand_in(start=start)
        if start and self.outside.declared and (run := scope.resolved(self.outside, start=True).run):
            return run.writer.started_span(run.state.turn).span
        return self.real or trace.get_current_span(self._context)

    def is_repeated(self) -> bool:
        """Whether our own spans say what it says. They have no model call that we could not read."""
        run = scope.resolved(self.inside()).run
        return run is not None and (run.state.turn_count > 0 or self.name.partition(" ")[0] not in _STEPS)

    def finish(self, at: int) -> None:
        """End what it has declared."""

    def get_span_context(self) -> trace.SpanContext:
        return (self.real or self.stand_in()).get_span_context()

    def set_attributes(self, attributes: Any) -> None:
        with contained("looking for other tracers"):
            if self.real is not None and names.INPUT_TOKENS in attributes and self.is_repeated():
                repeated_tokens.leave_out_usage(self.real)
        super().set_attributes(attributes)

    def end(self, end_time: int | None = None) -> None:
        if not self.is_open:
            return
        self.is_open = False
        with contained("reading a framework's span"):
            self.finish(end_time or 0)
            if self.real is None and not self.is_repeated():
                parent = trace.set_span_in_context(self.stand_in(start=self.above is not None), self._context)
                self.export(lambda name, **given: self._start(name, parent, **given), end_time)
        self.target.end(end_time)

    def _declaring(self) -> Activation:
        """Puts in force what was so when it started, with our own span in the place of the framework's."""
        parent = _FrameworkSpan.stand_in(self)
        return Activation(self.outside, trace.set_span_in_context(parent, self._context))

    def _exception(self) -> BaseException | None:
        """What it failed with. A cancellation passes through a span without being recorded on it."""
        passing = sys.exception()
        is_cancelled = passing is not None and not isinstance(passing, Exception | GeneratorExit)
        return self.error or (passing if is_cancelled or not self.status.is_ok else None)

    def _hand_over_additions(self, ours: trace.Span) -> None:
        """Copy to our span what the program has added to this one, which will not be exported."""
        if self.real is None:
            conventions = ("gen_ai.", "gcp.vertex.", "react.", names.ERROR_TYPE, names.USER_ID)
            ours.set_attributes({k: v for k, v in self.attributes.items() if not k.startswith(conventions)})
            for event in self.held_events:
                if not event[0].startswith(conventions):
                    ours.add_event(*event)


class _AgentSpan(_FrameworkSpan):
    """The span of an agent, or of a group of them. It is declared at first use, when it has attributes."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.waiting, self._lock = [], RLock()
        self._agent: DeclaredAgent | None = None
        self._inside = self.outside

    def inside(self) -> Scope:
        with self._lock:
            if self._agent is None and self.is_open:
                with contained("reading a framework's span"), self._declaring():
                    self._agent = DeclaredAgent(self.patches, self._facts(), start=self.start_time)
                    self._inside = self._agent.scope
        return self._inside

    def _facts(self) -> AgentFacts:
        said, (operation, _, name) = self.attributes.get, self.name.partition(" ")
        is_group = operation in _GROUPS
        name = said("gen_ai.workflow.name" if is_group else names.AGENT_NAME) or name
        # A workflow that has its one agent's name is that agent, as round each of ADK's requests.
        is_one = not is_group and self.above is not None and self.above.name == f"invoke_workflow {name}"
        return AgentFacts(
            str(name or operation.removeprefix("invoke_")) if name or is_group else None,
            said(names.USER_ID),
            said(names.CONVERSATION_ID) or said("session.id"),
            Role.GROUP if is_group else Role.AGENT,
            key=self.above if is_one else self,
        )

    def stand_in(self, *, start: bool = False) -> trace.Span:
        if start:
            self.inside()
        if self._agent is None or (run := self._agent.started() if start else self._agent.run) is None:
            return super().stand_in(start=start)
        return run.writer.started_span(run.state.turn).span

    def is_repeated(self) -> bool:
        return self._agent is not None and self._agent.run is not None

    def finish(self, at: int) -> None:
        if self._agent is not None:
            if self._agent.run is not None:
                self._hand_over_additions(self._agent.run.writer.span.span)
            self._agent.end(self._outcome(), self._exception(), at)

    def _outcome(self) -> Outcome | None:
        """How it ended, where its last reply was no answer. Many agents are meant to stop after a tool."""
        if any(said and said.get("finish_reason") == "interrupt" for _, said, _ in self.held_events):
            return Outcome.PAUSED  # as Strands says it
        run = self._agent and self._agent.run
        turn = run.state.turn if run and not run.delegate else None
        return Outcome.DONE if turn and turn.actions and all(action.ran for action in turn.actions) else None


class _ToolSpan(_FrameworkSpan):
    """The span of a tool's call. It waits for its call id, until the tool does traced work or ends."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._tool: DeclaredTool | None = None
        self._lock = RLock()
        self.waiting.append(self)

    def set_attributes(self, attributes: Any) -> None:
        super().set_attributes(attributes)
        if names.TOOL_CALL_ID in attributes:
            self.inside()

    def inside(self) -> Scope:
        # Calls with no id are matched to the model's in order, so those that started earlier go first.
        is_known = names.TOOL_CALL_ID in self.attributes
        for span in [self] if is_known else list(self.waiting):
            span._declare()
            if span is self:
                break
        return self.outside if self._tool is None else self._tool.scope

    def _declare(self) -> None:
        with self._lock:
            if self in self.waiting:
                self.waiting.remove(self)
                said = self.attributes.get
                name = str(said(names.TOOL_NAME) or self.name.partition(" ")[2])
                with contained("reading a framework's span"), self._declaring():
                    arguments = from_json_container(said(names.TOOL_ARGUMENTS))
                    call_id = said(names.TOOL_CALL_ID)
                    self._tool = DeclaredTool(self.patches, name, arguments, call_id, start=self.start_time)

    def stand_in(self, *, start: bool = False) -> trace.Span:
        call = self.inside().tool if start or self._tool is not None else None
        return super().stand_in(start=start) if call is None else call.span.span

    def is_repeated(self) -> bool:
        return self._tool is not None

    def finish(self, at: int) -> None:
        self._hand_over_additions(self.stand_in(start=True))
        if self._tool is not None:
            result, error = self.attributes.get(names.TOOL_RESULT), self._exception()
            if error is None and not self.status.is_ok:
                result = Failed(result, str(self.attributes.get(names.ERROR_TYPE, TOOL_ERROR)))
            self._tool.end(result, error, at)


class _Spans:
    """Starts the spans of other libraries."""

    def __init__(self, patches: FrameworkPatches) -> None:
        self._patches = patches
        self._disabled = disabled_instrumentations()

    def _kind(self, library: str, name: str, above: _FrameworkSpan | None) -> type[_FrameworkSpan] | None:
        operation = name.partition(" ")[0]
        is_step = operation in _STEPS or name == _ADK_BATCH
        if not is_step and operation not in ("invoke_agent", "execute_tool", *_GROUPS):
            return None
        framework = _framework_of(library)
        if f"turnspan.{framework}" in self._disabled:
            return None
        if framework in self._patches.runtime.tool_frameworks:  # its own module declares them
            return _FrameworkSpan
        if is_step:
            return _FrameworkSpan if above is not None and above.library == library else None
        return _ToolSpan if operation == "execute_tool" else _AgentSpan

    def _is_plumbing(self, library: str, name: str) -> bool:
        framework = _framework_of(library)
        is_listed = name.partition(" ")[0] in _PLUMBING.get(framework, ())
        return is_listed and f"turnspan.{framework}" not in self._disabled

    def start(
        self,
        start: Start,
        library: str,
        is_applications: bool,
        name: str,
        context: Context | None,
        **given: Any,
    ) -> trace.Span:
        """Start a span with `start`, or hold it back if it is a framework's and ours may stand for it."""
        above = held = None
        with contained("reading a framework's span"):
            above = _framework_span(context)
            if (kind := self._kind(library, name, above)) is not None:
                whole = otel_context.get_current() if context is None else context
                held = kind(self._patches, library, name, given.get("attributes"), whole, start)
            elif above is not None and above.real is None and trace.get_current_span(context) is above:
                above.stand_in(start=True)
            if not is_applications and self._is_plumbing(library, name):
                start = _pass_over
        if held is not None and not is_applications:
            return held
        span = start(name, context, **given)
        with contained("looking for other tracers"):
            repeated_tokens.note_start(span, context)
            if held is not None:
                held.real = span
            elif above is not None:
                span = span if span.is_recording() else trace.NonRecordingSpan(span.get_span_context())
                _started_under[span] = above
        return held or span


class _UnexportedTracer(trace.Tracer):
    """The tracer of a library whose spans go nowhere. A framework's are read all the same."""

    def __init__(self, spans: _Spans, no_op: trace.Tracer, library: str) -> None:
        self._spans, self._no_op, self._library = spans, no_op, library

    def start_span(self, name: str, context: Context | None = None, *args: Any, **given: Any) -> trace.Span:
        given.update(zip(_OPTIONS, args, strict=False))
        return self._spans.start(self._no_op.start_span, self._library, False, name, context, **given)

    @contextmanager
    def start_as_current_span(  # type: ignore[override]
        self, name: str, context: Context | None = None, *args: Any, **given: Any
    ) -> Iterator[trace.Span]:
        given.update(zip(_OPTIONS, args, strict=False))
        ending = [given.pop(key, True) for key in ("end_on_exit", *_OPTIONS[-3:-1])]
        span = self.start_span(name, context, **given)
        # Some versions' no-op tracer gives this span, which as the current one would cut the trace.
        with nullcontext() if span is trace.INVALID_SPAN else trace.use_span(span, *ending):
            yield span


_OPTIONS = "kind attributes links start_time record_exception set_status_on_exception end_on_exit".split()  # noqa: SIM905


def install(patches: FrameworkPatches) -> None:
    """Follow the spans of every tracer of the SDK, and of those that have no provider."""
    spans, original = _Spans(patches), Tracer.start_span

    @patches.replacing(Tracer, "start_span")
    def start_span(self: Tracer, name: str, context: Context | None = None, *args: Any, **given: Any) -> Any:
        library, runtime = sdk_compat.library_of(self), active.runtime
        if library == names.SCOPE or runtime is None:
            return original(self, name, context, *args, **given)
        given.update(zip(_OPTIONS, args, strict=False))
        is_applications = not runtime.destinations.exports_for(self)
        return spans.start(original.__get__(self), library, is_applications, name, context, **given)

    sdk_compat.wrap_no_op_tracers(patches, lambda no_op, library: _UnexportedTracer(spans, no_op, library))
    patches.replace(scope, "from_span", _scope_here)
