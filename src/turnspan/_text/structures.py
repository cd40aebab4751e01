"""Which items of a dict or list are secrets, going by the keys, names and flags beside them.

A container under a secret-sounding key keeps its shape and its descriptive fields, so `{"auth": {"status":
"approved"}}` stays whole.
"""

import re
from functools import lru_cache
from typing import Any

from turnspan._model.values import MAX_DEPTH
from turnspan._text.redact import MASK, is_secret_key
from turnspan._text.redact.labels import words_of

# Last words of keys whose values describe a thing, and so are not its secret.
_LABELS = frozenset(
    """account alg algorithm amount at audience by category count created currency date description domain
    email enabled endpoint error expiration expires expiry file format host id ids in index issuer kind label
    length level limit login message method mode model name names object owner path pattern permissions policy
    port provider realm reason ref region required result role roles scheme scope scopes size source state
    status time timeout timestamp title total ttl type updated uri url user username version""".split()  # noqa: SIM905
)
# Payments have an `auth` too, and parsers a `token`.
_AMBIGUOUS = frozenset({"auth", "authorization", "token", "tokens"})
_CONTENTS = frozenset({"value", "values", "val", "data", "key", "pin", "otp", "pass", "pw", "raw", "bearer"})
_NAMING = frozenset({"name", "key", "header", "field", "variable", "var", "param", "parameter", "setting"})
_NAMED = frozenset({"value", "values", "val"})
_NAME = re.compile(r"[\w./:-]{1,80}(?: [\w-]{1,20})?")
_PLAIN = re.compile(r"(?:(?:[A-Z]?[a-z]{1,14}+|[A-Z]{1,14}+|\d{1,4}+)(?:[ _.,:/-]{1,2}+|$)){1,12}")
_HEADER_KEYS = ("columns", "header", "headers", "fields")


@lru_cache(maxsize=4096)
def _last_word(tail: str) -> str:
    return "".join(words_of(tail)[-1:])


def last_word(key: Any) -> str:
    return _last_word(key[-24:]) if type(key) is str else ""


def is_label(key: Any) -> bool:
    """Whether a value under this key only describes something, as a status or an id does."""
    return last_word(key) in _LABELS


def _names_a_secret(name: Any) -> bool:
    return type(name) is str and _NAME.fullmatch(name) is not None and is_secret_key(name)


def _is_plain(value: Any) -> bool:
    """Whether it is a number, or a few ordinary words."""
    return type(value) is not str or _PLAIN.fullmatch(value) is not None


def concealed(value: Any, name: str, depth: int = 0) -> Any:
    """Mask the value under a secret's name. A container keeps its shape and fields such as `status`."""
    if value is None or type(value) is bool or value == "":
        return value
    if type(value) is list and depth < MAX_DEPTH:
        return [concealed(item, name, depth + 1) for item in value]
    if type(value) is dict and depth < MAX_DEPTH:
        return {
            key: item if _describes(key, item, name) else concealed(item, name, depth + 1)
            for key, item in value.items()
        }
    return MASK


def _describes(key: Any, item: Any, name: str) -> bool:
    if type(item) is dict or (type(item) is list and any(type(each) is dict for each in item)):
        return False
    if is_label(key):
        return True
    is_plain = all(map(_is_plain, item)) if type(item) is list else _is_plain(item)
    return is_plain and last_word(name) in _AMBIGUOUS and last_word(key) not in _CONTENTS


def dict_without_secrets(entries: dict[Any, Any]) -> dict[Any, Any]:
    """Mask the values that a key, a sibling such as `name`, or a list of columns marks as secret."""
    masked, name = {}, None
    for key, item in entries.items():
        if type(key) is not str:
            continue
        if is_secret_key(key):
            masked[key] = concealed(item, key)
        elif type(item) is list and key in _HEADER_KEYS and (columns := _secret_columns(item)):
            tables = (other for other in ("rows", "data", "values") if type(entries.get(other)) is list)
            masked |= {other: _without_columns(entries[other], columns) for other in tables}
        if type(item) is str and last_word(key) in _NAMING and _names_a_secret(item):
            name = item
    if name is not None:
        masked |= {key: concealed(item, name) for key, item in entries.items() if last_word(key) in _NAMED}
    return entries | masked if masked else entries


def list_without_secrets(items: list[Any], *, is_row: bool) -> list[Any]:
    """Mask the value in a pair such as `["password", x]`, and secret columns in rows under a header."""
    if len(items) < 2:
        return items
    first, second = items[:2]
    if type(first) is list and type(second) is list and len(first) == len(second):
        columns = _secret_columns(first)
        is_pair = len(first) == 2 and 0 in columns and not is_label(first[1])
        if columns and not is_pair:
            return [first, *_without_columns(items[1:], columns)]
    elif len(items) == 2 and _names_a_secret(first) and not first.startswith("-"):
        # It may also be a list of two fields, such as ["password", "email"].
        is_field = type(second) is str and _is_plain(second) and (is_label(second) or is_secret_key(second))
        if not is_field and (is_row or "pass" in first.lower() or not _is_plain(second)):
            return [first, concealed(second, first)]
    return items


def _secret_columns(header: list[Any]) -> dict[int, str]:
    if not all(type(cell) is str and _is_plain(cell) for cell in header):
        return {}
    return {at: cell for at, cell in enumerate(header) if _names_a_secret(cell)}


def _without_columns(rows: list[Any], columns: dict[int, str]) -> list[Any]:
    return [
        [concealed(cell, columns[at]) if at in columns else cell for at, cell in enumerate(row)]
        if type(row) is list
        else row
        for row in rows
    ]


def arguments_without_secrets(words: list[Any]) -> list[Any]:
    """Mask each argument of a command that follows a flag such as `--password`."""
    return [
        concealed(word, flag) if _takes_a_secret(flag) and not str(word).startswith("-") else word
        for flag, word in zip(["", *words], words, strict=False)
    ]


def _takes_a_secret(flag: Any) -> bool:
    is_flag = type(flag) is str and flag.startswith("-") and not flag.startswith(("--no-", "--ask-"))
    return is_flag and _names_a_secret(flag.lstrip("-"))
