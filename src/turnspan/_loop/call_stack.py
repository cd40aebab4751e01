"""Reading the call stack: which of the program's functions are running, and which calls of them."""

import sys
import weakref
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_NEWLOCALS
from types import FrameType

from turnspan._model.call_paths import CallPath, LiveCall

_CLIENTS = "openai anthropic groq google.genai botocore mistralai ollama cohere"
_NOT_THE_PROGRAMS = tuple(
    f"{name}." for name in f"turnspan asyncio httpx httpx2 requests urllib3 aiohttp {_CLIENTS}".split()
)
# A call of one of these serves many people in turn, so nothing at or beyond it ties two requests together.
_SERVERS = frozenset(
    {"threading", "concurrent", "multiprocessing", "socketserver", "http", "wsgiref", "runpy", "unittest"}
    | {"flask", "werkzeug", "django", "starlette", "fastapi", "uvicorn", "gunicorn", "tornado", "bottle"}
    | {"celery", "rq", "dramatiq", "gevent", "grpc", "streamlit", "gradio", "_pytest", "IPython"}
)
_DEEPEST = 48
_AWAITS = CO_COROUTINE | CO_ASYNC_GENERATOR


class CallMark:
    """Stands for one call of a function, and is freed when that call ends.

    It is kept in the frame's `f_trace`. A reference to the frame would keep the program's variables alive,
    and a frame's address is used again by the next call.
    """

    __slots__ = ("__weakref__", "is_function")

    def __init__(self, *, is_function: bool) -> None:
        self.is_function = is_function  # a module's own code may run until the process ends

    def __call__(self, *_: object) -> None:
        """Do nothing, if a debugger that starts later takes this for its own hook."""


@lru_cache(maxsize=4096)
def _role_of(module: str) -> str:
    if module.partition(".")[0] in _SERVERS:
        return "server"
    return "library" if module.startswith(_NOT_THE_PROGRAMS) else "program"


def call_path() -> CallPath:
    """The program's calls that are running here. None are seen under a debugger or coverage tool."""
    if sys.gettrace() is not None:
        return CallPath()
    calls: list[LiveCall] = []
    places, is_in_task = [], False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(calls) < _DEEPEST:
        code, role = frame.f_code, _role_of(str(frame.f_globals.get("__name__")))
        if role == "server" or (is_in_task and not code.co_flags & (_AWAITS | CO_GENERATOR)):
            break  # beyond a task's own coroutines is the event loop, which all tasks share
        if role == "program":
            is_in_task = is_in_task or bool(code.co_flags & _AWAITS)
            if (mark := frame.f_trace) is None:
                mark = frame.f_trace = CallMark(is_function=bool(code.co_flags & CO_NEWLOCALS))
            if type(mark) is CallMark:
                calls.append(weakref.ref(mark))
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
