"""Sending the spans that were kept on disk, and removing each that the backend takes."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from turnspan._base.file_locks import locked_folder
from turnspan._deliver.otlp.client import OtlpClient, cause
from turnspan._deliver.otlp.undelivered import write_whole
from turnspan._offline.export.journal_sender import SendResult

_BAD_REQUEST = (400, "INVALID_ARGUMENT")


def spans_in(request: Any) -> list[Any]:
    return [span for group in request.resource_spans for scope in group.scope_spans for span in scope.spans]


def span_ids_in(request: Any) -> list[int]:
    return [int.from_bytes(span.span_id) for span in spans_in(request)]


def only_spans(request: Any, span_ids: Collection[int]) -> Any:
    """A copy of the request with just these spans."""
    copy, wanted = ExportTraceServiceRequest(), set(span_ids)
    copy.CopyFrom(request)
    for scope in (scope for group in copy.resource_spans for scope in group.scope_spans):
        for at in reversed(range(len(scope.spans))):
            if int.from_bytes(scope.spans[at].span_id) not in wanted:
                del scope.spans[at]
    return copy


class UndeliveredSender:
    """Sends files of undelivered spans. It leaves out the ids in `arrived`, and adds those that it sends."""

    def __init__(
        self, backend: OtlpClient, result: SendResult, arrived: set[int], warn: Callable[[str], None]
    ) -> None:
        self._backend, self._result, self._arrived, self._warn = backend, result, arrived, warn

    def send(self, path: Path) -> list[int]:
        """Send one file, remove the spans that are done with from it, and return their ids."""
        with locked_folder(path.parent):
            try:
                request = ExportTraceServiceRequest.FromString(path.read_bytes())
            except FileNotFoundError:
                return []
            except (OSError, DecodeError) as error:
                self._result.has_unreadable_files = True
                self._warn(f"cannot read {path} ({getattr(error, 'strerror', None) or 'it is damaged'})")
                return []
            held = span_ids_in(request)
            self._send_part(request, [span_id for span_id in held if span_id not in self._arrived])
            left = [span_id for span_id in held if span_id not in self._arrived]
            try:
                if not left:
                    path.unlink(missing_ok=True)
                elif left != held:
                    write_whole(path, only_spans(request, left).SerializeToString())
            except OSError as error:
                self._warn(f"cannot change {path} ({error.strerror}), so its spans may be sent again")
            return [span_id for span_id in held if span_id in self._arrived]

    def _send_part(self, request: Any, span_ids: list[int]) -> None:
        result, count = self._result, len(span_ids)
        if not (count and result.delivered):
            return
        response = self._backend.send(only_spans(request, span_ids))
        if response.kind == "too_large" and count > 1:
            self._send_part(request, span_ids[: count // 2])
            self._send_part(request, span_ids[count // 2 :])
        elif response.status in _BAD_REQUEST:  # it stays, and must not hold up the other files
            result.refused, result.why = result.refused + count, cause(response)
        elif result.count(count, response):
            self._arrived.update(span_ids)
