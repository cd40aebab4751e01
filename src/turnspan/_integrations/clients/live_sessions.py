"""OpenAI's Realtime and Gemini's Live. A session is not read, so it counts as one call."""

import functools
from types import ModuleType
from typing import Any

from turnspan._base.patching import Patches, when_imported
from turnspan._base.steps import run_steps
from turnspan._model.records import Reply, Server
from turnspan._read.formats.wire import Body
from turnspan._runs.runtime import Runtime
from turnspan._wrap.requests.exchanges import Exchange, trace_request

# Each module's classes that have a `connect`, the provider, and the name of the endpoint.
_SESSIONS = {
    "openai.resources.realtime.realtime": ("Realtime AsyncRealtime", "openai", "/realtime"),
    "openai.resources.beta.realtime.realtime": ("Realtime AsyncRealtime", "openai", "/realtime"),
    "openai.resources.realtime.translations.translations": (
        "Translations AsyncTranslations",
        "openai",
        "/realtime/translations",
    ),
    "openai.resources.live.live": ("Live AsyncLive", "openai", "/live"),
    "openai.resources.live.forks": ("Forks AsyncForks", "openai", "/live/forks"),
    "google.genai.live": ("AsyncLive", "gcp.gemini", "/live"),
}
PATCH_POINTS = ("openai.resources.realtime.realtime:Realtime.connect",)


def install(runtime: Runtime) -> None:
    for name, session in _SESSIONS.items():
        when_imported(runtime.patches, name, functools.partial(_patch, runtime, *session))


def _patch(
    runtime: Runtime, classes: str, provider: str, path: str, patches: Patches, module: ModuleType
) -> None:
    def patch(owner: Any) -> None:
        original = owner.connect

        @patches.replacing(owner, "connect")
        def connect(*args: Any, **options: Any) -> Any:
            send = functools.partial(original, *args, **options)
            return run_steps(trace_request(SessionExchange(runtime, send, path, Server(provider))))

    for name in classes.split():
        if hasattr(owner := getattr(module, name, None), "connect"):
            patch(owner)


class SessionExchange(Exchange):
    """One call of `connect`, which gives a context manager at once, even in an async client."""

    is_from_model_client = is_session = True

    def __init__(self, runtime: Runtime, send: functools.partial[Any], path: str, server: Server) -> None:
        super().__init__(runtime, is_async=False)
        self._send, self._path, self._server = send, path, server

    def read(self) -> tuple[str, Body, Server]:
        return self._path, {"model": self._send.keywords.get("model")}, self._server

    def send(self, added: Body) -> Any:
        return self._send()

    def read_reply(self, response: Any) -> Reply:
        return Reply([])
