"""Whatever the package imports is declared in pyproject.toml."""

import ast
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Imported only inside a patch on that library, so the program has already loaded it.
THE_PROGRAMS_OWN = {"crewai", "llama_index", "mcp", "smolagents"}


def imported_modules(path):
    """Each import as a dotted name. In `from a import b`, the `b` may be a module or a name in one."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def declared_modules():
    """Read from each dependency's files, because several share `opentelemetry` and `google`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = [project["dependencies"], *project["optional-dependencies"].values()]
    return {
        ".".join(file.with_suffix("").parts).removesuffix(".__init__")
        for group in requirements
        for requirement in group
        for file in metadata.files(re.match(r"[\w.-]+", requirement)[0])
        if file.suffix == ".py"
    }


def test_every_import_is_declared():
    known = sys.stdlib_module_names | THE_PROGRAMS_OWN | {"turnspan"}
    imported = {name for path in ROOT.glob("src/**/*.py") for name in imported_modules(path)}
    outside = {name for name in imported if name.partition(".")[0] not in known}
    declared = declared_modules()

    assert "opentelemetry.sdk.trace.ReadableSpan" in outside
    assert [name for name in outside if not {name, name.rpartition(".")[0]} & declared] == []
