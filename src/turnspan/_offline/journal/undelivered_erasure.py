"""Removing some runs' spans from those that wait on disk. The journal need not know the runs."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from turnspan._base.errors import UsageError
from turnspan._deliver.journal.folders import Folders
from turnspan._deliver.otlp.undelivered import (
    files_with_spans,
    only_spans,
    span_ids_in,
    spans_in,
    write_whole,
)
from turnspan._model import names


class _Span(NamedTuple):
    path: Path
    trace: str
    id: int
    parent: int
    run: str | None
    outer_run: str | None
    user: str | None
    conversation: str | None


def _describe(path: Path, span: Any) -> _Span:
    values = {each.key: each.value.string_value for each in span.attributes}
    owners = map(values.get, (names.RUN_ID, names.RUN_PARENT_ID, names.USER_ID, names.CONVERSATION_ID))
    span_id, parent = int.from_bytes(span.span_id), int.from_bytes(span.parent_span_id)
    return _Span(path, span.trace_id.hex(), span_id, parent, *owners)


class UndeliveredErasure:
    """The waiting spans of some runs and their nested runs, with other libraries' spans in their traces.

    It takes `runs`, and the runs that fit both `users` and `conversations`, where those are given.
    Nothing is changed until `carry_out`. Hold the folders `locked`, or an export could write spans back.
    """

    def __init__(
        self,
        folders: Folders,
        *,
        runs: Collection[str] = (),
        traces: Collection[str] = (),
        users: Collection[str] = (),
        conversations: Collection[str] = (),
    ) -> None:
        self.problems: list[str] = []
        self._torn: list[Path] = []
        self._folders, self._files = folders, set(files_with_spans(folders))
        others = {span for path in self._files for span in self._read(path)}
        # Each step's spans are found through those of the step before.
        self._steps: list[set[_Span]] = []
        chosen, traces = set(runs), set(traces)
        step = {span for span in others if span.user in users or span.conversation in conversations}
        if users and conversations:
            step = {span for span in step if span.user in users and span.conversation in conversations}
        for conversation in () if users else conversations:
            if len({span.user for span in step if span.conversation == conversation} - {None}) > 1:
                raise UsageError(f"several users have a conversation {conversation!r}, so give --user too")
        while step := step or {span for span in others if not chosen.isdisjoint((span.run, span.outer_run))}:
            self._steps.append(step)
            chosen.update(span.run for span in step if span.run)
            traces.update(span.trace for span in step)
            others, step = others - step, set()
        theirs = {None, *(span.user for step in self._steps for span in step)}
        self._steps.append(_unowned({span for span in others if span.trace in traces}, theirs))
        self._traces = traces
        self.runs = {span.run for step in self._steps for span in step if span.run}
        self.spans = len({span.id for step in self._steps for span in step})

    def _read(self, path: Path) -> list[_Span]:
        try:
            return [_describe(path, span) for span in spans_in(_load(path))]
        except DecodeError:
            if path.suffix == ".part":
                self._torn.append(path)
            else:
                self.problems.append(f"{path} is damaged, so it may hold their spans; delete it")
        except OSError as error:
            self.problems.append(f"cannot read {path}, which may hold their spans: {error.strerror}")
        return []

    def carry_out(self) -> list[str]:
        """Remove the spans, and return a sentence for each file that may still hold some."""
        # Backwards, so that the same selection finds the rest if this is cut short.
        for step in reversed(self._steps):
            span_ids = {span.id for span in step}
            for path in sorted({span.path for span in step}.union(self._torn)):
                try:
                    _remove(path, span_ids)
                except OSError as error:
                    self.problems.append(f"cannot remove their spans from {path}: {error.strerror}")
        for path in set(files_with_spans(self._folders)) - self._files:
            if any(span.trace in self._traces for span in self._read(path)):
                self.problems.append(f"a running program has just kept spans in {path}, so erase again")
        return list(dict.fromkeys(self.problems))


def _unowned(spans: set[_Span], their_users: set[str | None]) -> set[_Span]:
    """Return those that are not another run's or user's, nor beneath such a span."""
    owned = {span for span in spans if span.run or span.user not in their_users}
    while owned:
        spans, above = spans - owned, {span.id for span in owned}
        owned = {span for span in spans if span.parent in above}
    return spans


def _load(path: Path) -> Any:
    try:
        return ExportTraceServiceRequest.FromString(path.read_bytes())
    except FileNotFoundError:  # delivered meanwhile
        return ExportTraceServiceRequest()


def _remove(path: Path, span_ids: set[int]) -> None:
    # A draft is never sent, and a living writer makes its own again.
    request = _load(path) if path.suffix == ".otlp" else ExportTraceServiceRequest()
    if left := set(span_ids_in(request)) - span_ids:
        write_whole(path, only_spans(request, left).SerializeToString())
    else:
        path.unlink(missing_ok=True)
