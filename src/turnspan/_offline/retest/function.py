"""The user's function, which is given each question."""

import asyncio
import contextvars
import inspect
import os
import pkgutil
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

from turnspan._base.errors import UsageError
from turnspan._offline.replay.verdict import Halt


class AgentFunction:
    """A function of any kind, imported by its `pkg.mod:name`, that takes a question."""

    def __init__(self, name: str) -> None:
        try:
            self._function = pkgutil.resolve_name(name)
        except (Exception, SystemExit, Halt) as error:
            raise UsageError(f"cannot import {name}: {in_words(error)}") from None
        try:
            signature = inspect.signature(self._function)
            self._keywords = {"conversation_id", "user_id"} & set(signature.parameters)
            signature.bind("question", **dict.fromkeys(self._keywords))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"cannot call {name} with a question: {error}. It must take the question first, "
                "and may take conversation_id and user_id."
            ) from None
        self._runner = asyncio.Runner()  # one event loop, since the program's clients may be tied to it

    def ask(self, question: str, **known: str | None) -> None:
        """Call it with those of `known` that it takes, and read its result to the end."""
        result = self._function(question, **{key: known[key] for key in self._keywords})
        if inspect.isawaitable(result) or isinstance(result, AsyncIterator):
            result = self._runner.run(_awaited(result), context=contextvars.copy_context())
        for _ in result if isinstance(result, Iterator) else ():
            pass


async def _awaited(result: Any) -> Any:
    result = await result if inspect.isawaitable(result) else result
    if isinstance(result, AsyncIterator):
        async for _ in result:
            pass
    return result


def pose_as(module: str) -> None:
    """Set the import path and `sys.argv`, after which unnamed agents are named, as for that script."""
    sys.path.insert(0, os.getcwd())
    sys.argv = [f"{module.rpartition('.')[2]}.py"]


def in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, Halt) else f"{type(error).__name__}: {error}"
