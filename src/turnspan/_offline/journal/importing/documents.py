"""From the bytes of a saved trace to JSON documents."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

from turnspan._base.errors import UsageError

MOST_BYTES = 128 * 1024 * 1024  # above the 100 MB at which the Collector starts a new file
FORMS = "give Jaeger's or Tempo's JSON, OTLP JSON, or the Collector's JSON lines"

_GZIP_MAGIC = b"\x1f\x8b"
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks


def refuse_if_too_large(size: int, name: str) -> None:
    if size > MOST_BYTES:
        raise UsageError(
            f"{name} holds more than {MOST_BYTES // 2**20} MiB, the limit for one source; "
            "split it, or fetch single traces by id"
        )


def documents_in(data: bytes, name: str) -> Iterator[Any]:
    """Yield each JSON document in the data, which may be gzipped, and in UTF-8, UTF-16 or UTF-32."""
    text = _text_of(data, name)
    start = _NOT_SPACE.search(text)
    if start is None:
        raise UsageError(f"{name} is empty, which is not JSON; {FORMS}")
    decoder = json.JSONDecoder()
    while start:
        try:
            document, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or not _NOT_SPACE.search(text, error.pos):
                raise UsageError(f"{name} is cut short at line {error.lineno}; save it again") from None
            raise UsageError(f"{name} is not JSON ({error.msg}, line {error.lineno}); {FORMS}") from None
        except (RecursionError, ValueError):
            raise UsageError(f"{name} is not a trace: it has a value too deep or long to read") from None
        yield document
        start = _NOT_SPACE.search(text, end)


def _text_of(data: bytes, name: str) -> str:
    if data.startswith(_GZIP_MAGIC):
        try:
            with gzip.open(io.BytesIO(data)) as file:
                data = file.read(MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"{name} is a damaged gzip file: {error}") from None
    refuse_if_too_large(len(data), name)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{name} is not a trace in UTF-8 or UTF-16 text (see byte {error.start:,}); {FORMS}"
        ) from None
