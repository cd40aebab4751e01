"""Tables, times and JSON, as the journal's commands print them."""

import json
import shutil
import time
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from turnspan._text.terminal import harmless, one_line

SHORT_ID = 8
SHORT_HASH = 12
UNKNOWN = "-"

_CELL_COLUMNS = 40
_EPOCH = datetime.fromtimestamp(0, UTC)


def local_time(nanoseconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(nanoseconds // 10**9))


def iso_time(nanoseconds: int | None) -> str | None:
    if not nanoseconds:
        return None
    return (_EPOCH + timedelta(microseconds=nanoseconds // 1000)).isoformat(timespec="microseconds")


def terminal_columns() -> int:
    return max(shutil.get_terminal_size((120, 24)).columns, 60)


def as_json(value: Any) -> str:
    """Write a value as one line of JSON, with nothing in it that could drive a terminal."""
    text = json.dumps(value, ensure_ascii=False)
    return text if harmless(text) == text else json.dumps(value).replace("\x7f", "\\u007f")


def print_json(value: Any) -> None:
    print(as_json(value))


def print_json_array(items: Iterable[Any]) -> None:
    """Print a JSON array with an item on each line, as the items come."""
    opening = "["
    for item in items:
        print(opening, as_json(item), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: range) -> None:
    """Print aligned columns. Those in `numeric` are set to the right, and the last is not cut."""
    print(*table_lines(headings, rows, numeric=numeric), sep="\n")


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: range) -> list[str]:
    """Return the lines that `print_table` prints."""
    cells = [_cells(row) for row in (headings, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return [_aligned(row, widths, numeric) for row in cells]


def print_row(row: Sequence[str], widths: Sequence[int], *, numeric: range) -> None:
    """Print one row at once, for a table whose later rows are not known yet."""
    print(_aligned(_cells(row), widths, numeric), flush=True)


def _cells(row: Sequence[str]) -> list[str]:
    return [*(one_line(cell, _CELL_COLUMNS) for cell in row[:-1]), one_line(row[-1], 1000)]


def _aligned(row: list[str], widths: Sequence[int], numeric: range) -> str:
    padded = []
    for column, cell in enumerate(row):
        gap = " " * (widths[column] - _width(cell))
        padded.append(gap + cell if column in numeric else cell + gap)
    return "  ".join(padded).rstrip()
