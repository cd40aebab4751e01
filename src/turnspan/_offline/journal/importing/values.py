"""Giving attributes back the types that a backend turned into text."""

import math
from typing import Any

import pydantic_core

from turnspan._deliver.journal.layout import Record
from turnspan._model import names
from turnspan._model.entries import Attributes, AttributeValue
from turnspan._text.fit import to_json
from turnspan._text.sanitizer import fix_surrogates

_WHOLE_NUMBERS = frozenset({
    names.TURN_INDEX, names.RUN_TURNS, names.OBSERVATION_BYTES, names.INPUT_OFFSET, names.INPUT_TEXT_OFFSET,
    names.RUN_CALLS_WITHOUT_USAGE, names.RUN_CALLS_WITHOUT_PRICE, names.SERVER_PORT, names.SEED,
    names.CHOICE_COUNT, names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS, names.TURN_INPUT_TOKENS,
    names.TURN_OUTPUT_TOKENS, names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CACHE_READ_TOKENS,
    names.CACHE_WRITE_TOKENS, names.REASONING_TOKENS, names.MAX_TOKENS, names.CONTEXT_ADDED_TOKENS,
    names.CACHE_MISSED_TOKENS,
})  # fmt: skip
_NUMBERS = frozenset({
    names.RUN_COST, names.TURN_COST, names.CALL_COST, names.TEMPERATURE, names.TOP_P, names.TOP_K,
    names.FREQUENCY_PENALTY, names.PRESENCE_PENALTY, names.TIME_TO_FIRST_CHUNK, names.EVALUATION_VALUE,
    names.RUN_MODEL_SECONDS, names.RUN_TOOL_SECONDS, names.CONTEXT_FILL, names.CACHE_WASTED,
    names.RUN_TOTAL_COST,
})  # fmt: skip
_SWITCHES = frozenset({names.INFERRED, names.UNCERTAIN, names.FLAGGED, names.STREAM, names.CONTENT_DROPPED})
_LISTS = frozenset({
    names.ACTION_NAMES, names.PERMISSIONS_REQUIRED, names.PERMISSIONS_GRANTED, names.PERMISSIONS_MISSING,
    names.PERMISSIONS_EXCESS, names.STOP_SEQUENCES, names.FINISH_REASONS,
})  # fmt: skip
_TRUTHS = {"true": True, "false": False}
_INTEGERS = range(-(2**63), 2**63)


class BadValue(ValueError):
    """An attribute holds what its name does not allow. The argument is that name."""


def typed_attributes(saved: Record) -> Attributes:
    """Return the attributes with the types that turnspan gave them. Raises `BadValue`."""
    attributes = {}
    for name, value in saved.items():
        try:
            attributes[fix_surrogates(name)] = _typed(name, value)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            raise BadValue(name) from None
    return attributes


def _typed(name: str, value: Any) -> AttributeValue:
    truth = _TRUTHS.get(str(value).lower()) if isinstance(value, (str, bool)) else None
    if name in _WHOLE_NUMBERS:
        if int(value) not in _INTEGERS:
            raise OverflowError(name)
        return int(value)
    if name in _SWITCHES or name.startswith(names.FLAG_PREFIX):
        return _TRUTHS[str(value).lower()]
    if name in _NUMBERS or name.startswith(names.SCORE_PREFIX):
        if truth is None and not math.isfinite(float(value)):
            raise ValueError(name)
        return float(value) if truth is None else truth
    if name in _LISTS and not isinstance(value, list):
        value = _list_in(value)
    if isinstance(value, list):
        return [fix_surrogates(str(item)) for item in value]
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return fix_surrogates(value if isinstance(value, str) else to_json(value))


def _list_in(text: str) -> list[Any]:
    """Read an array that Jaeger wrote as JSON. If it was cut, the items before the cut remain."""
    items = pydantic_core.from_json(fix_surrogates(text), allow_partial=True)
    if not isinstance(items, list):
        raise TypeError(text)
    return items
