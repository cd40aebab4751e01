"""OTLP over gRPC."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped, unused-ignore]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2_grpc import MetricsServiceStub
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from turnspan._base.version import VERSION
from turnspan._deliver.otlp.targets import Connection
from turnspan._deliver.otlp.transport import Response, first_cause, read_answer

_UNANSWERED = ("UNAVAILABLE", "DEADLINE_EXCEEDED")
_RETRYABLE = (*_UNANSWERED, "CANCELLED", "ABORTED", "OUT_OF_RANGE", "DATA_LOSS")
# gRPC has no code of its own for this, so only the wording of each server tells it from a quota.
_TOO_LARGE = re.compile(r"larger than|too (large|big)|exceeds (the )?max.*size", re.IGNORECASE)
_COMPRESSIONS = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_STUBS: dict[str, Any] = {"traces": TraceServiceStub, "metrics": MetricsServiceStub}


class GrpcTransport:
    """A `Transport` on one gRPC channel, which is opened when it is first needed."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._channel: Any = None
        codes = os.environ.get("OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES", "")
        self._retryable = codes.upper().replace(",", " ").split() or _RETRYABLE

    def send(self, request: Any, timeout: float) -> Response:
        try:
            self._channel = self._channel or self._open_channel()
            stub = _STUBS[self._connection.signal](self._channel)
            headers = tuple(self._connection.headers.items())
            return read_answer(stub.Export(request, metadata=headers, timeout=timeout))
        except grpc.RpcError as error:
            code, pause = error.code().name, _retry_after(error)
            detail = f"gRPC {code}: {error.details()}"
            if code in _UNANSWERED:
                self.close()  # this channel would wait up to two minutes before it connected again
            if code in ("RESOURCE_EXHAUSTED", "OUT_OF_RANGE") and pause is None and _TOO_LARGE.search(detail):
                return Response("too_large", detail, code)
            # OTLP retries an exhausted resource only if the server says when.
            is_retryable = code in self._retryable or (code == "RESOURCE_EXHAUSTED" and pause is not None)
            return Response(
                "unanswered" if code in _UNANSWERED else "status", detail, code, is_retryable, pause
            )
        except (OSError, TypeError, ValueError) as error:  # a missing file, or a header that gRPC refuses
            return Response("unanswered", first_cause(error))

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def _open_channel(self) -> Any:
        connection = self._connection
        target = urlsplit(connection.endpoint).netloc or connection.endpoint
        # With the shared pool, a new channel would inherit the wait of another one to the same address.
        options = [("grpc.primary_user_agent", f"turnspan/{VERSION}"), ("grpc.use_local_subchannel_pool", 1)]
        compression = _COMPRESSIONS.get(connection.compression)
        if not connection.uses_tls:
            return grpc.insecure_channel(target, options, compression)
        files = (connection.certificate, connection.client_key, connection.client_certificate)
        credentials = connection.credentials or grpc.ssl_channel_credentials(
            *(Path(path).read_bytes() if path else None for path in files)
        )
        return grpc.secure_channel(target, credentials, options, compression)


def _retry_after(error: Any) -> float | None:
    """The seconds in the error's `RetryInfo`, which is among its status's details or in its own trailer."""
    trailers = dict(error.trailing_metadata() or ())
    with contextlib.suppress(DecodeError):
        details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        found = (detail.value for detail in details if detail.Is(RetryInfo.DESCRIPTOR))
        if (encoded := next(found, trailers.get("google.rpc.retryinfo-bin"))) is not None:
            return float(RetryInfo.FromString(encoded).retry_delay.ToNanoseconds() / 1e9)
    return None
