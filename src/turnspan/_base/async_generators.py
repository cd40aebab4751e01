"""Closing a wrapped async generator ourselves, when its wrapper closes."""

import sys
from collections.abc import AsyncGenerator, Awaitable
from typing import Any


def first_step(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start the generator unseen by the event loop, which would close it and its wrapper at once."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.__anext__()
    finally:
        sys.set_asyncgen_hooks(*hooks)
