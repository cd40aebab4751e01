"""Writing a piece of work once, for both sync and async callers.

The work is a generator. It yields each step that may block: seconds to sleep, or a function to call. It is
sent the function's result, and an exception from either is raised at the `yield`.
"""

import inspect
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from turnspan._base import workers

Steps = Generator[float | Callable[[], Any], Any, Any]


def run_steps(steps: Steps) -> Any:
    """Carry out the steps on this thread, and give what the generator returns."""
    stopped = None
    try:
        step = next(steps)
        while True:
            try:
                result = (step if callable(step) else partial(time.sleep, step))()
            except BaseException as error:
                stopped = error if isinstance(error, StopIteration) else None
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as end:
        return end.value
    except RuntimeError as error:
        if stopped is None or error.__cause__ is not stopped:
            raise
    raise stopped  # a step's own StopIteration, which Python changed on its way out of the generator


async def run_steps_async(steps: Steps) -> Any:
    """The same on an event loop, where a step's result is awaited if it can be."""
    try:
        step = next(steps)
        while True:
            try:
                result = step() if callable(step) else workers.sleep(step)
                result = await result if inspect.isawaitable(result) else result
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as end:
        return end.value
