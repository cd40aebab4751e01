"""Reading the call stack, where an unwrapped tool shows as a function of its name."""

import sys
from types import FrameType

_CLIENTS = "openai anthropic groq google.genai botocore mistralai ollama cohere"
_NOT_THE_PROGRAMS = tuple(
    f"{name}." for name in f"turnspan asyncio httpx httpx2 requests urllib3 aiohttp {_CLIENTS}".split()
)


def running_functions() -> set[str]:
    """The names of the program's functions that are running on this thread, casefolded."""
    found = set()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(_NOT_THE_PROGRAMS):
            found.add(frame.f_code.co_name.casefold())
        frame = frame.f_back
    return found
