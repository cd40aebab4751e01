"""Reading the call stack: which of the program's functions are running, and which calls of them."""

import sys
import weakref
from collections.abc import Callable
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_NEWLOCALS
from types import FrameType

from turnspan._model.call_paths import CallPath, LiveCall

_CLIENTS = "openai anthropic groq google.genai botocore mistralai ollama cohere"
_NOT_THE_PROGRAMS = tuple(
    f"{name}." for name in f"turnspan asyncio httpx httpx2 requests urllib3 aiohttp {_CLIENTS}".split()
)
# One call of these serves many users, so two requests that share it, or its callers, may be unrelated.
SERVERS = frozenset(
    {"threading", "concurrent", "multiprocessing", "socketserver", "http", "wsgiref", "runpy", "unittest"}
    | {"flask", "werkzeug", "django", "starlette", "fastapi", "uvicorn", "gunicorn", "tornado", "bottle"}
    | {"celery", "rq", "dramatiq", "gevent", "grpc", "streamlit", "gradio", "_pytest", "IPython"}
)
_DEEPEST = 48
_AWAITS = CO_COROUTINE | CO_ASYNC_GENERATOR


class CallMark:
    """Stands for one call of a function, and is freed when that call ends."""

    __slots__ = ("__weakref__", "is_function")

    def __init__(self, *, is_function: bool) -> None:
        self.is_function = is_function  # a module's own code may run until the process ends


class _MarkHolder:
    """Keeps a call's mark in its frame's `f_trace`, and stands in for the tracer whose place that is.

    A frame has no other place that the program cannot see. A reference to the frame would keep the
    program's variables alive, and a frame's address is used again by the next call.
    """

    __slots__ = ("_address", "_tracer", "mark")

    def __init__(self, frame: FrameType, mark: CallMark) -> None:
        self.mark, self._address, self._tracer = mark, id(frame), frame.f_trace
        frame.f_trace = self

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        """Pass an event on to the debugger or coverage tool. Returning None keeps this in its place."""
        if self._tracer is not None:
            self._tracer = self._tracer(frame, event, argument) or self._tracer

    def __bool__(self) -> bool:
        """Whether the frame is being traced, which a debugger asks before it steps out to it."""
        return self._tracer is not None

    def __del__(self, current_frame: Callable[[], FrameType] = sys._getframe) -> None:
        """Put the mark back if its call is still running.

        A tracer takes the place when a debugger starts, and each time a coroutine or generator resumes.
        `current_frame` is an argument because `sys` may be gone while Python shuts down.
        """
        frame, address = current_frame().f_back, self._address
        while frame is not None and id(frame) != address:
            frame = frame.f_back
        if frame is not None:
            type(self)(frame, self.mark)


def _mark_of(frame: FrameType) -> CallMark:
    if type(holder := frame.f_trace) is not _MarkHolder:
        holder = _MarkHolder(frame, CallMark(is_function=bool(frame.f_code.co_flags & CO_NEWLOCALS)))
    return holder.mark


@lru_cache(maxsize=4096)
def _role_of(module: str) -> str:
    if module.partition(".")[0] in SERVERS:
        return "server"
    return "library" if module.startswith(_NOT_THE_PROGRAMS) else "program"


def call_path() -> CallPath:
    """The program's calls that are running here."""
    calls: list[LiveCall] = []
    places, is_in_task = [], False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(calls) < _DEEPEST:
        code, role = frame.f_code, _role_of(str(frame.f_globals.get("__name__")))
        if role == "server" or (is_in_task and not code.co_flags & (_AWAITS | CO_GENERATOR)):
            break  # beyond a task's own coroutines is the event loop, which all tasks share
        if role == "program":
            is_in_task = is_in_task or bool(code.co_flags & _AWAITS)
            calls.append(weakref.ref(_mark_of(frame)))
            places.append((id(code), frame.f_lineno))
        frame = frame.f_back
    return CallPath(tuple(calls), tuple(places))


def running_functions() -> set[str]:
    """The names of the program's functions that are running on this thread, casefolded."""
    found = set()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(_NOT_THE_PROGRAMS):
            found.add(frame.f_code.co_name.casefold())
        frame = frame.f_back
    return found
