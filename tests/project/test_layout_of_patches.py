"""Where patches on other libraries live, and what a traced process loads."""

import ast
from pathlib import Path

from support import programs

import turnspan

SOURCE = Path(turnspan.__file__).parent
# Outside `_integrations/`, the files that may patch, and what each patches.
OTHER_PATCHERS = {
    "_base/patching.py": "nothing: it is the helper",
    "_deliver/sdk_compat.py": "OpenTelemetry's private names",
    "_offline/replay/network_block.py": "sockets, during a replay",
    "_offline/replay/new_runs.py": "the OpenTelemetry SDK's providers, during a live replay",
    "_offline/replay/session.py": "the environment of a replay",
    "_process/child.py": "turnspan's own package",
    "_process/sigterm/__init__.py": "the signal module",
    "_wrap/declared/patches.py": "the methods that an integration names",
    "_wrap/returned_streams.py": "the class of a stream that an @llm function returns, known only then",
    "_wrap/targets.py": "the functions that the user names",
}


def is_patch(node):
    """Whether this calls a method of `Patches`. Unlike `str.replace`, its `replace` ends in no count."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    takes_three = len(node.args) == 3 and not isinstance(node.args[2], ast.Constant)
    return node.func.attr in ("replacing", "replace_copies") or (takes_three and node.func.attr == "replace")


def test_every_patch_on_another_library_is_an_integration():
    patchers = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        if any(map(is_patch, ast.walk(ast.parse(path.read_text()))))
    }

    assert "_integrations/frameworks/langchain.py" in patchers
    assert {name for name in patchers if not name.startswith("_integrations/")} <= OTHER_PATCHERS.keys()


def test_a_traced_process_loads_no_offline_tool_and_no_unused_integration():
    source = """
import sys, turnspan
turnspan.instrument(journal="journal")

@turnspan.tool
def add(first, second):
    return first + second

@turnspan.agent(guard=turnspan.Guard(max_turns=3))
def solve():
    add(1, 2)
    return turnspan.current_turn().run_id

turnspan.score("correct", True, run=solve())
turnspan.uninstrument()
print(*sys.modules)
"""
    loaded = programs.python("-c", source).stdout.split()

    assert "turnspan._wrap.late_scores" in loaded
    unused = ("mcp", "frameworks.langchain", "web_frameworks", "concurrency.greenlets")
    unwanted = ("turnspan._offline", *(f"turnspan._integrations.{name}" for name in unused))
    assert [name for name in loaded if name.startswith(unwanted)] == []
