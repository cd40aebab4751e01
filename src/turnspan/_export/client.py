"""Sending OTLP requests, with retries.

The SDK's exporters are not used. They draw on `random` at each export, which changes the numbers of a
program that seeds it, they log every retry, and they tell their caller nothing of the backend's answer.
"""

import random
import threading
import time
from typing import Any

from turnspan._export import otlp
from turnspan._export.transport import Transport
from turnspan._faults import logger

_ATTEMPTS = 6
_jitter = random.SystemRandom()


def open_transport(connection: otlp.Connection, *, follows_redirects: bool = True) -> Transport:
    """Make the transport for the connection's protocol. Only that protocol's library is imported."""
    if connection.protocol == "grpc":
        from turnspan._export.grpc_transport import GrpcTransport

        return GrpcTransport(connection)
    from turnspan._export.http_transport import HttpTransport

    return HttpTransport(connection, follows_redirects=follows_redirects)


class OtlpClient:
    """Sends one signal to where the standard variables say. One thread at a time may send."""

    def __init__(self, signal: str) -> None:
        self._connection = otlp.connection(signal)
        self._transport = open_transport(self._connection)
        self._stopped = threading.Event()

    def send(self, request: Any) -> bool:
        """Send an `Export...ServiceRequest`, and retry until the timeout. True if the backend took it."""
        deadline = time.monotonic() + self._connection.timeout
        for attempt in range(1, _ATTEMPTS + 1):
            response = self._transport.send(request, max(deadline - time.monotonic(), 0.001))
            if response.has_success_status:
                return True
            # Not the detail, which may quote a header. `turnspan doctor` shows it with secrets hidden.
            logger.debug(
                "turnspan: sending %s failed: %s", self._connection.signal, response.status or response.kind
            )
            pause = response.retry_after
            if pause is None:
                pause = 2 ** (attempt - 1) * _jitter.uniform(0.8, 1.2)
            has_time = attempt < _ATTEMPTS and time.monotonic() + pause < deadline
            if not (response.is_retryable and has_time) or self._stopped.wait(pause):
                break
        return False

    def stop_retrying(self) -> None:
        """Make `send` give up in place of waiting to retry. Any thread may call this."""
        self._stopped.set()

    def close(self) -> None:
        self._transport.close()
