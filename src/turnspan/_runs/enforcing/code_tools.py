"""Telling which tools an action calls, when the model acts by writing code."""

import ast
import builtins
import re
import weakref
from typing import NamedTuple

from turnspan._read import grammar
from turnspan._runs.run import Run
from turnspan._turns.actions import Action
from turnspan._turns.turn import Turn

# The names that each run's code has defined. They last from turn to turn, as in a notebook.
_defined: "weakref.WeakKeyDictionary[Run, set[str]]" = weakref.WeakKeyDictionary()


class CodeTools(NamedTuple):
    """What a piece of code may call."""

    names: set[str]  # all that could be a tool's
    tools: set[str]  # those that only the loop can have supplied
    will_run: bool  # by the loop, whatever it calls
    is_unreadable: bool = False  # the loop will run it, and it is not Python


def is_code(action: Action) -> bool:
    return action.name == "code" and not action.native and type(action.input) is str


def read(run: Run, turn: Turn, code: str) -> CodeTools:
    """Find the tools in code. Unless the loop runs code, they are only those that its prompt names."""
    state = run.state
    prompt = state.prompts.system or state.prompts.teaching
    is_taught = turn.tools is None and ("```" in state.prompts.system or "<code>" in prompt)
    will_run = state.style.runs_code or is_taught or not turn.unconfirmed
    named = set(re.findall(r"\w+", prompt)) if turn.tools is None else set()
    shown = set(re.findall(r"\b(\w++)\(", prompt)) & named
    try:
        # Without its escapes, since Python would warn of a bad one.
        nodes = list(ast.walk(ast.parse(re.sub(r"\\.", "__", code))))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        called = grammar.called_names(code)
        return CodeTools(called, _not_built_in(called & named), will_run, will_run)
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    called = {callee.id for callee in callees if isinstance(callee, ast.Name)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    members = {callee.attr for callee in callees if isinstance(callee, ast.Attribute)}
    imported = {node.name for node in nodes if isinstance(node, ast.alias)}
    (defined := _defined.setdefault(run, set())).update(filter(None, map(_bound_by, nodes)))
    free = used - defined
    tools = (free & called if will_run else free & called & named) | (shown & (free | called))
    return CodeTools(called | free | members | imported, _not_built_in(tools), will_run)


def _bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.arg if isinstance(node, ast.arg) else getattr(node, "name", None)


def _not_built_in(names: set[str]) -> set[str]:
    return {name for name in names if not (hasattr(builtins, name) or grammar.is_finish(name))}
