"""Each source of spend and each cause of a cache miss, in words."""

from turnspan._model.charges import MissCause, Source

SOURCES: dict[Source, str] = {
    "system": "the system prompt",
    "tools": "the tools' definitions",
    "user": "the user's messages",
    "assistant": "earlier replies",
    "observation": "tools' results",
    "output": "the model's output",
    "other": "side calls, fees and what cannot be placed",
}
CAUSES: dict[MissCause, str] = {
    "model": "the model changes",
    "tools": "the tools change",
    "system": "the system prompt changes",
    "history": "an earlier message changes",
    "settings": "a setting changes",
    "expired": "the cache expires",
    "not_requested": "the request does not ask for the cache",
    "unknown": "the cache misses for no known cause",
}
