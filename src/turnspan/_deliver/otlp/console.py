"""The standard `console` exporter for spans."""

import sys
from collections.abc import Iterator, Sequence

from opentelemetry.sdk.trace import ReadableSpan

from turnspan._deliver.otlp.transport import Response, first_cause


def show(json_text: str) -> Response:
    """Write to standard output, and answer as a backend would."""
    try:
        print(json_text + "\n", end="", file=sys.stdout, flush=True)
    except (OSError, ValueError) as error:
        return Response("unanswered", first_cause(error))
    return Response("accepted")


class ConsoleClient:
    """Takes the place of an `OtlpClient`, and prints each span as the SDK's JSON."""

    outage = None

    def send_spans(self, spans: Sequence[ReadableSpan]) -> Iterator[tuple[int, Response]]:
        for span in spans:
            yield 1, show(span.to_json())

    def hurry(self) -> None:
        """Do nothing, since it never waits."""

    stop_retrying = close = hurry
