"""The spellings that a loop may take for one tool's name."""

import re
import unicodedata
from functools import lru_cache


def snake_case(name: str) -> str:
    """`GetOrder`, `get-order` and `Get Order` as `get_order`. A pattern's stars stay."""
    parted = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", unicodedata.normalize("NFKC", name))
    return re.sub(r"[^\w*]+", "_", parted.casefold())


@lru_cache(maxsize=4096)
def tool_key(name: str) -> str:
    """A key that is the same for every spelling of a name: `getorder` for `GetOrder` and `get_order`."""
    return snake_case(name).replace("_", "") or name


def without_namespace(name: str) -> str:
    """`refund`, for `functions.refund` or `shop__refund`."""
    return re.split(r"[.:/]|__", name)[-1] or name
