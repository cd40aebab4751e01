"""An embedding's numbers as base64, which takes a third of the room of their JSON and loses nothing."""

import base64
import struct
from contextlib import suppress
from typing import Any

_FORMATS = {"$float32": "f", "$float64": "d"}


def packed(value: Any) -> Any:
    """A copy of a JSON value, with each list of floats in the smaller form that holds it exactly."""
    if type(value) is dict:
        return {key: packed(item) for key, item in value.items()}
    if type(value) is not list:
        return value
    for key, code in _FORMATS.items() if set(map(type, value)) - {int} == {float} else ():
        with suppress(OverflowError, struct.error):
            data = struct.pack(layout := f"<{len(value)}{code}", *value)
            if struct.unpack(layout, data) == tuple(value):
                return {key: base64.b64encode(data).decode()}
    return list(map(packed, value))


def unpacked(value: Any) -> Any:
    """The value that `packed` was given."""
    if type(value) is not dict:
        return list(map(unpacked, value)) if type(value) is list else value
    for key in value.keys() & _FORMATS.keys():
        data, code = base64.b64decode(value[key]), _FORMATS[key]
        return list(struct.unpack(f"<{len(data) // struct.calcsize(code)}{code}", data))
    return {key: unpacked(item) for key, item in value.items()}
