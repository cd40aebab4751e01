"""Sending the spans that were kept on disk, and removing each that the backend takes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from turnspan._deliver.otlp.client import OtlpClient, cause
from turnspan._deliver.otlp.undelivered import only_spans, span_ids_in, write_whole
from turnspan._offline.export.journal_sender import SendResult
from turnspan._offline.journal.tree_lock import locked

_BAD_REQUEST = (400, "INVALID_ARGUMENT")


class UndeliveredSender:
    """Sends files of undelivered spans. It leaves out the ids in `arrived`, and adds those that it sends."""

    def __init__(
        self, backend: OtlpClient, result: SendResult, arrived: set[int], warn: Callable[[str], None]
    ) -> None:
        self._backend, self._result, self._arrived, self._warn = backend, result, arrived, warn

    def send(self, path: Path) -> list[int]:
        """Send one file, remove the spans that are done with from it, and return their ids."""
        with locked(path.parent):  # against another export, and an erasure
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
