"""Sanitizing texts that are read as one: a stream's chunks, a file's lines, a command's words."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from turnspan._model.values import MAX_DEPTH
from turnspan._text.redact import MASK, REST_WITHHELD

Clean = Callable[[str], str]


class _Change(NamedTuple):
    """A stretch of the raw text, and what stands in its place in the clean one."""

    start: int
    end: int
    text: str


def _changes(raw: str, clean: str) -> list[_Change]:
    """Find where two texts differ. The changes always add up to `clean`, so a poor match leaks nothing."""
    first, *rest = clean.split(MASK)
    if rest and raw.startswith(first) and raw.endswith(rest[-1]):
        changes, done, last = [], len(first), len(raw) - len(rest[-1])
        for kept in rest[:-1]:
            if (found := raw.find(kept, done + 1, last)) < 0:
                break
            changes.append(_Change(done, found, MASK))
            done = found + len(kept)
        if len(changes) == len(rest) - 1 and done < last:
            return [*changes, _Change(done, last, MASK)]
    # More was done than masking, as by the user's own redactor.
    head = _shared_length(raw[:-1], clean)
    tail = _shared_length(raw[:head:-1], clean[head:][::-1])
    return [_Change(head, len(raw) - tail, clean[head : len(clean) - tail])]


def _shared_length(first: str, second: str) -> int:
    differing = (at for at, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differing, min(len(first), len(second)))


def _recut(texts: list[str], separators: list[str], raw: str, clean: str, *, marks_all: bool) -> list[str]:
    """Split `clean` as `raw` was split. With `marks_all`, every piece of a secret gets its own mask."""
    pending, recut, start = _changes(raw, clean)[::-1], [], 0
    for text, separator in zip(texts, separators, strict=True):
        parts: list[str] = []
        done, end = start, start + len(text)
        while text and pending and pending[-1].start < end:
            change = pending.pop()
            if change.end <= start:
                continue
            parts += raw[done : max(change.start, done)], change.text
            done = change.end
            if change.end > end:
                pending.append(change._replace(text=MASK if marks_all and change.text == MASK else ""))
                break
        recut.append("".join(parts) + raw[done:end])
        start = end + len(separator)
    return recut


def joined_by(separator: str, texts: list[str], clean: Clean, clean_one: Clean) -> list[str]:
    """Mask the secrets that show only when the texts are joined by `separator`.

    A secret inside a single text may be left, so that the caller can try another separator.
    """
    separators = ["" if text.endswith("\n") else separator for text in texts]
    raw = "".join(map(str.__add__, texts, separators))
    masked = clean(raw)
    if masked == raw:
        return texts
    if not masked.endswith(REST_WITHHELD) and masked == "".join(
        map(str.__add__, map(clean_one, texts), separators)
    ):
        return texts
    return _recut(texts, separators, raw, masked, marks_all=True)


def as_one_text(texts: list[str], clean: Clean) -> list[str]:
    """Clean the texts as if they were one, and return the result in the same number of pieces."""
    raw = "".join(texts)
    masked = clean(raw) if raw else raw
    return texts if masked == raw else _recut(texts, [""] * len(texts), raw, masked, marks_all=False)


def hidden_length(raw: str, clean: str) -> int:
    """Return the length of the longest stretch of `raw` that is not in `clean`."""
    return 0 if raw == clean else max(change.end - change.start for change in _changes(raw, clean))


def with_fields_joined(pieces: list[Any], clean: Clean, is_label: Callable[[str], bool]) -> list[Any]:
    """Copy a stream's items, cleaning as one text the strings that they hold under the same key.

    Items with another `index`, such as the chunks of a second tool call, make another text.
    """
    streams: dict[tuple[Any, ...], list[tuple[Any, Any]]] = defaultdict(list)

    def copy(value: Any, field: str, indexes: tuple[int, ...], depth: int) -> Any:
        if type(value) not in (dict, list) or depth > MAX_DEPTH:
            return value
        made = value.copy()
        if type(made) is dict:
            indexes += tuple(n for key, n in made.items() if type(n) is int and str(key).endswith("index"))
        for place, key in _places(made, field, is_row=depth == 1):
            if type(made[place]) is not str:
                made[place] = copy(made[place], key, indexes, depth + 1)
            elif not is_label(key):
                streams[key, indexes].append((made, place))
                if indexes:  # the index may only count the chunks
                    streams[key, None].append((made, place))
        return made

    copied: list[Any] = copy(pieces, "", (), 0)
    # Clean each from its raw text: a mask from another grouping could hide the start of a secret.
    raw = {stream: [holder[place] for holder, place in places] for stream, places in streams.items()}
    for stream, texts in raw.items():
        if len(set(texts)) > 1:
            for (holder, place), text, masked in zip(
                streams[stream], texts, as_one_text(texts, clean), strict=True
            ):
                if masked != text:
                    holder[place] = masked if holder[place] in (text, masked) else MASK
    return copied


def _places(container: Any, field: str, *, is_row: bool) -> Iterator[tuple[Any, str]]:
    """Yield each key or position, with the name of the field that it belongs to."""
    if type(container) is dict:
        return ((key, str(key)) for key in container)
    return ((at, str(at) if is_row else field) for at in range(len(container)))
