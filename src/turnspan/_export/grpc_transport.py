"""OTLP over gRPC."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped, unused-ignore]
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2_grpc import MetricsServiceStub
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from turnspan._export.otlp import Connection
from turnspan._export.transport import Response, first_cause, read_answer
from turnspan._version import VERSION

_UNANSWERED = ("UNAVAILABLE", "DEADLINE_EXCEEDED")
_RETRYABLE = (*_UNANSWERED, "CANCELLED", "RESOURCE_EXHAUSTED", "ABORTED", "OUT_OF_RANGE", "DATA_LOSS")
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
            code = error.code().name
            if code == "UNAVAILABLE":
                self.close()  # this channel would wait up to two minutes before it connected again
            return Response(
                "unanswered" if code in _UNANSWERED else "status",
                f"gRPC {code}: {error.details()}",
                code,
                code in self._retryable,
                _retry_after(error),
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
        options = [("grpc.primary_user_agent", f"turnspan/{VERSION}")]
        compression = _COMPRESSIONS.get(connection.compression)
        if not connection.uses_tls:
            return grpc.insecure_channel(target, options, compression)
        files = (connection.certificate, connection.client_key, connection.client_certificate)
        credentials = connection.credentials or grpc.ssl_channel_credentials(
            *(Path(path).read_bytes() if path else None for path in files)
        )
        return grpc.secure_channel(target, credentials, options, compression)


def _retry_after(error: Any) -> float | None:
    encoded = dict(error.trailing_metadata() or ()).get("google.rpc.retryinfo-bin")
    return None if encoded is None else RetryInfo.FromString(encoded).retry_delay.ToNanoseconds() / 1e9
