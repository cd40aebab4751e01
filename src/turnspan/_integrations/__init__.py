"""Every patch on another library. None imports its library before the program does."""

import importlib
from typing import TYPE_CHECKING

from turnspan._base.patching import when_imported

if TYPE_CHECKING:  # a child process imports this package before it knows whether it will be traced
    from turnspan._runs.runtime import Runtime

# Each module here that has `install(runtime)`, and the libraries whose import loads it. With none, it is
# always loaded. `_process/lifecycle.py` itself installs `logs`, `children` and `last_chances`, which
# depend on the settings or call back into it.
INTEGRATIONS: dict[str, tuple[str, ...]] = {
    "clients": (),
    "concurrency.threads": (),
    "concurrency.greenlets": ("gevent",),
    "concurrency.processes": (),
    "global_provider": (),
    "langgraph": ("langgraph.errors", "langgraph.config"),
    "mcp": ("mcp",),
    "picklers": (),
    "web_frameworks": ("starlette", "werkzeug", "django"),
}


def install(runtime: "Runtime") -> None:
    """Install each integration, now or when the program first imports one of its libraries."""
    for name, libraries in INTEGRATIONS.items():
        _install_once(runtime, f"{__name__}.{name}", libraries)


def _install_once(runtime: "Runtime", module: str, libraries: tuple[str, ...]) -> None:
    waiting = [module]

    def load(*_: object) -> None:
        if waiting:
            importlib.import_module(waiting.pop()).install(runtime)

    for library in libraries:
        when_imported(runtime.patches, library, load)
    if not libraries:
        load()
