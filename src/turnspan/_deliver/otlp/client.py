"""Sending OTLP requests, with retries.

The SDK's exporters are not used. They draw on `random` at each export, which changes the numbers of a
program that seeds it, they log every retry, and they tell their caller nothing of the backend's answer.

A request that is too large is halved until it fits. A single span that is too large is lost, as are those
that a partial success rejects.
"""

import math
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from turnspan._base.faults import logger, warn_once
from turnspan._base.locks import Condition
from turnspan._deliver.otlp import targets
from turnspan._deliver.otlp.batches import BATCH_BYTES, encode, span_bytes, split
from turnspan._deliver.otlp.masking import hide_secrets
from turnspan._deliver.otlp.transport import Response, Transport
from turnspan._text.terminal import one_line

# In seconds.
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 4.0  # so that delivery starts again soon after an outage
QUIET_OUTAGE = 30.0  # a shorter one is not worth a warning
_LONGEST_RETRY_AFTER = 3600.0
_SIZE_MEMORY = 600.0  # then larger requests are tried again, as the limit may have been raised

_jitter = random.SystemRandom()


def cause(response: Response) -> str:
    """Why something did not arrive, on one line that is fit for a log."""
    said = one_line(hide_secrets(response.detail), 300)
    if response.kind == "rejected":
        return f"rejected by the backend: {said or 'no reason given'}"
    return said


def open_transport(connection: targets.Connection, *, follows_redirects: bool = True) -> Transport:
    """Make the transport for the connection's protocol. Only that protocol's library is imported."""
    if connection.protocol == "grpc":
        from turnspan._deliver.otlp.grpc_transport import GrpcTransport

        return GrpcTransport(connection)
    from turnspan._deliver.otlp.http_transport import HttpTransport

    return HttpTransport(connection, follows_redirects=follows_redirects)


class OtlpClient:
    """Sends one signal to where the standard variables say. One thread at a time may send.

    It retries until `stop_retrying` is called or, with `gives_up`, for as long as the export timeout.
    """

    def __init__(self, signal: str, *, gives_up: bool = False) -> None:
        self._connection = targets.connection(signal)
        self._transport = open_transport(self._connection)
        self._patience = self._connection.timeout if gives_up else math.inf
        self._changed = Condition()
        self._is_stopped = self._is_hurried = False
        self._fitting_bytes, self._fitting_until = BATCH_BYTES, 0.0
        self.outage: Response | None = None  # the latest failure, while a request is being retried

    def send_spans(self, spans: Sequence[ReadableSpan]) -> Iterator[tuple[int, Response]]:
        """Send spans in requests that the backend finds small enough. Yield each one's count and answer."""
        while spans and not self._is_stopped:
            limit = self._fitting_bytes if time.monotonic() < self._fitting_until else BATCH_BYTES
            part = next(split(spans, limit, len(spans)))
            response = self.send(encode(part))
            if response.kind == "too_large" and len(part) > 1:
                self._fitting_bytes = sum(map(span_bytes, part)) // 2
                self._fitting_until = time.monotonic() + _SIZE_MEMORY
            else:
                spans = spans[len(part) :]
                yield len(part), response

    def send(self, request: Any) -> Response:
        """Send an `Export...ServiceRequest`, through any outage, and give the last answer."""
        signal, started, pause = self._connection.signal, time.monotonic(), FIRST_PAUSE
        self._is_hurried = False
        while (response := self._transport.send(request, self._connection.timeout)).is_retryable:
            self.outage, waited = response, time.monotonic() - started
            logger.debug("turnspan: sending %s failed: %s", signal, response.status or response.kind)
            if waited > QUIET_OUTAGE and signal == "traces" and self._patience == math.inf:
                warn_once(
                    "outage",
                    f"the endpoint is not taking spans ({cause(response)}). They are being retried. "
                    "`turnspan doctor` tests the endpoint.",
                )
            spread = _jitter.uniform(0.5, 1)
            least = max(min(response.retry_after or 0, _LONGEST_RETRY_AFTER), FIRST_PAUSE * spread)
            most = max(least, pause * spread)
            if waited + most > self._patience:
                break
            with self._changed:
                self._changed.wait_for(lambda: self._is_stopped, least)
                self._changed.wait_for(lambda: self._is_stopped or self._is_hurried, most - least)
                if self._is_stopped:
                    break
                pause = FIRST_PAUSE if self._is_hurried else min(pause * 2, LONGEST_PAUSE)
                self._is_hurried = False
        self.outage = None
        if response.kind == "accepted" and response.detail:
            warn_once(f"{signal} warning", f"the backend took the {signal}, and warns: {cause(response)}")
        return response

    def hurry(self) -> None:
        """Retry sooner, unless the server asked for the wait. Any thread may call this."""
        with self._changed:
            self._is_hurried = True
            self._changed.notify_all()

    def stop_retrying(self) -> None:
        """Make `send` give up in place of waiting to retry. Any thread may call this."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def close(self) -> None:
        self._transport.close()
