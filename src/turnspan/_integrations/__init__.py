"""Every patch on another library. None imports its library before the program does."""

import importlib
from typing import TYPE_CHECKING

from turnspan._base.patching import when_imported
from turnspan._deliver.otlp.variables import disabled_instrumentations

if TYPE_CHECKING:  # a child process imports this package before it knows whether it will be traced
    from turnspan._runs.runtime import Runtime

# Each module here that has `install(runtime)`, and the libraries whose import loads it. With none, it is
# always loaded. `_process/lifecycle.py` itself installs `logs`, `children` and `last_chances`, which
# depend on the settings or call back into it. A framework's module has `install(patches)` instead.
INTEGRATIONS: dict[str, tuple[str, ...]] = {
    "clients": (),
    "concurrency.threads": (),
    "concurrency.greenlets": ("gevent",),
    "concurrency.processes": (),
    "frameworks.agent_framework": ("agent_framework",),
    "frameworks.agent_spans": (),
    "frameworks.autogen": ("autogen_agentchat",),
    "frameworks.claude_agent_sdk": ("claude_agent_sdk",),
    "frameworks.crewai": ("crewai",),
    "frameworks.google_adk": ("google.adk",),
    "frameworks.langchain": ("langchain_core",),
    "frameworks.llama_index": ("llama_index.core",),
    "frameworks.openai_agents": ("agents",),
    "frameworks.pydantic_ai": ("pydantic_ai",),
    "frameworks.smolagents": ("smolagents",),
    "mcp": ("mcp",),
    "picklers": (),
    "web_frameworks": ("starlette", "werkzeug", "django"),
}


def install(runtime: "Runtime") -> None:
    """Install each integration, now or when the program first imports one of its libraries."""
    disabled = disabled_instrumentations()
    for name, libraries in INTEGRATIONS.items():
        if name.replace("frameworks.", "turnspan.") not in disabled:
            _install_once(runtime, name, libraries)


def _install_once(runtime: "Runtime", name: str, libraries: tuple[str, ...]) -> None:
    waiting = [f"{__name__}.{name}"]

    def load(*_: object) -> None:
        if waiting and name.startswith("frameworks."):
            _install_framework(runtime, waiting.pop())
        elif waiting:
            importlib.import_module(waiting.pop()).install(runtime)

    for library in libraries:
        when_imported(runtime.patches, library, load)
    if not libraries:
        load()


def _install_framework(runtime: "Runtime", module: str) -> None:
    from turnspan._wrap.declared import FrameworkPatches

    patches = FrameworkPatches(runtime, module.rpartition(".")[2])
    with patches.fitting():
        importlib.import_module(module).install(patches)
