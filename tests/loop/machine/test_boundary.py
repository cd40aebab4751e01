"""Code outside the state machine only reads it.

This reads all of the source, and knows the machine's objects by their usual names. `test_any_loop.py` watches
the objects themselves, under any name, in the code that it runs.
"""

import ast
from pathlib import Path

import pytest

import turnspan

SOURCE = Path(turnspan.__file__).parent
USERS = ("_record", "_runs", "_wrap", "_integrations", "_process", "_offline/replay")
OBJECTS = {"state", "turn", "last_turn", "marked", "action", "facts", "history", "prompts", "style", "trail"}
MUTATORS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"}


def is_in_machine(node):
    """Whether an expression such as `run.state.trail` passes through one of the machine's objects."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if getattr(node, "attr", None) in OBJECTS:
            return True
        node = node.value
    return getattr(node, "id", None) in OBJECTS


def writes_in(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        is_stored = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        is_mutated = isinstance(node, ast.Attribute) and node.attr in MUTATORS
        if (is_stored or is_mutated) and is_in_machine(node.value):
            found.append(ast.unparse(node))
    return found


@pytest.mark.parametrize(
    "line",
    [
        "self.action.name, given = name, None",
        "run.state.work_under_way += 1",
        "turn.actions[0].known = True",
        "turn.actions.append(action)",
        "del turn.flags['slow']",
    ],
)
def test_a_write_is_found(line):
    assert len(writes_in(line)) == 1


def test_nothing_outside_writes_to_the_machine():
    files = [file for package in USERS for file in (SOURCE / package).rglob("*.py")]
    found = [f"{file.name}: {write}" for file in files for write in writes_in(file.read_text("utf-8"))]

    assert files
    assert found == []
