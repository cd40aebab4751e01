"""Reading a policy file. Anything amiss in it is an error that names the place."""

import dataclasses
import os
import pkgutil
import re
import sys
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from turnspan._base.errors import UsageError, nearest
from turnspan._checks.guard import Guard, read_guard
from turnspan._checks.policy import Policy, ToolPolicy

MOST_BYTES = 2**20
_GUARD_KEYS = [each.name for each in dataclasses.fields(Guard) if each.init]
_Place = tuple[str, ...]


class PolicyError(UsageError):
    """A policy file cannot be used."""


def read_policy(given: str | os.PathLike[str]) -> Policy:
    """Read and check the file. Raises `PolicyError`."""
    path = Path(given).expanduser().absolute()
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise PolicyError(f"The policy {given} is larger than 1 MiB, the limit.")
        return _Reader(str(given), path, text).policy(tomllib.loads(text))
    except OSError as error:
        raise PolicyError(f"Cannot read the policy {given}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise PolicyError(
            f"The policy {given} is not in UTF-8, which TOML requires. Save it again."
        ) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PolicyError(f"The policy {given} is not valid TOML: {error}.") from None


class _Reader:
    def __init__(self, label: str, path: Path, text: str) -> None:
        self._label, self._path, self._text = label, path, text

    def policy(self, table: dict[str, Any]) -> Policy:
        self._table((), table, ("rules", "tools", "agents", "guard"))
        rules = self._rules(("rules",), table.get("rules", []))
        tools = self._table(("tools",), table.get("tools", {}))
        agents = self._table(("agents",), table.get("agents", {}))
        policy = Policy(
            self._path,
            self._text,
            rules,
            {name: self._tool(("tools", name), said) for name, said in tools.items()},
            {name: self._agent(("agents", name), said) for name, said in agents.items()},
            self._guard(table["guard"], table.get("rules", [])) if "guard" in table else None,
        )
        if not (rules or tools or agents or (policy.guard and policy.guard._rules_in_use())):
            raise PolicyError(
                f"The policy {self._label} is empty: it names no rule, tool, agent or limit. "
                "Fill it in, or run without a policy."
            )
        return policy

    def _tool(self, place: _Place, given: Any) -> ToolPolicy:
        table = self._table(place, given, ("requires", "writes"))
        if type(writes := table.get("writes", False)) is not bool:
            raise self._wrong((*place, "writes"), "true or false, with no quotes", writes)
        requires = table.get("requires")
        return ToolPolicy(
            None if requires is None else frozenset(self._texts((*place, "requires"), requires)), writes
        )

    def _agent(self, place: _Place, given: Any) -> frozenset[str]:
        if "permissions" not in self._table(place, given, ("permissions",)):
            raise self._error(place, "needs permissions, which may be []")
        return frozenset(self._texts((*place, "permissions"), given["permissions"]))

    def _guard(self, given: Any, rules: list[str]) -> Guard:
        # An empty [guard] table means that the policy's rules are enforced.
        arguments = self._table(("guard",), given, _GUARD_KEYS) or {"rules": True}
        if arguments.get("rules") is True:
            arguments = {**arguments, "rules": rules}
        try:
            return read_guard(arguments, lambda key, target: self._function(("guard", key), target))
        except PolicyError:
            raise
        except UsageError as error:
            named = [key for key in given if f"Guard's {key} " in str(error)]
            said = str(error).removeprefix(f"Guard's {named[0]} " if named else "Guard ")
            raise self._error(("guard", *named[:1]), said.rstrip(".")) from None

    def _rules(self, place: _Place, given: Any) -> dict[str, Callable[..., Any]]:
        rules: dict[str, Callable[..., Any]] = {}
        for target in self._texts(place, given):
            name = re.split("[:.]", target)[-1]
            rule = self._function(place, target)
            if not re.fullmatch(r"\w{1,64}", name, re.ASCII) or rules.setdefault(name, rule) is not rule:
                raise self._error(place, f"needs a name of its own for {target!r}, in letters, digits and _")
        return rules

    def _function(self, place: _Place, target: Any) -> Callable[..., Any]:
        """Import a function, whose module may be beside the policy or in the working folder."""
        if type(target) is not str or not re.fullmatch(r"[\w.]+:[\w.]+", target):
            raise self._wrong(place, 'a function\'s name, such as "pkg.mod:name"', target)
        before = list(sys.path)
        sys.path += [str(self._path.parent), os.getcwd()]
        try:
            function = pkgutil.resolve_name(target)
        except Exception as error:
            module, _, name = target.partition(":")
            hint = nearest(name, dir(sys.modules[module])) if module in sys.modules else ""
            raise self._error(
                place, f"names {target!r}, which cannot be imported ({error!r})", hint
            ) from None
        finally:
            sys.path[:] = before
        if not callable(function):
            raise self._error(place, f"names {target!r}, which is no function")
        return function  # type: ignore[no-any-return]

    def _table(self, place: _Place, given: Any, keys: Collection[str] | None = None) -> dict[str, Any]:
        if type(given) is not dict:
            raise self._wrong(place, f"a table, as [{_written(place)}] begins one", given)
        for key in given if keys is not None else ():
            if keys is not None and key not in keys:
                hint = nearest(key, keys) or f" The keys here are {', '.join(keys)}."
                if type(given[key]) is dict and len(place) == 2:
                    hint = f' A name with a dot needs quotes: [{place[0]}."{place[1]}.{key}"].'
                raise self._error((*place, key), "is no key of a policy", hint)
        return given

    def _texts(self, place: _Place, given: Any) -> list[str]:
        if type(given) is not list or not all(type(item) is str for item in given):
            raise self._wrong(place, 'a list of strings, such as ["a", "b"]', given)
        return given

    def _wrong(self, place: _Place, wanted: str, given: Any) -> PolicyError:
        return self._error(place, f"must be {wanted}, not {given!r:.100}")

    def _error(self, place: _Place, problem: str, hint: str = "") -> PolicyError:
        line = self._line_of(place)
        where = self._label if line is None else f"{self._label}, line {line}"
        return PolicyError(f"The policy {where}: {_written(place)} {problem}.{hint}")

    def _line_of(self, place: _Place) -> int | None:
        """tomllib keeps no positions, so each key is sought after the one that it is under."""
        text, at = re.sub(r"(?m)^[ \t]*#.*", "", self._text), 0
        for key in place:
            found = re.compile(rf"""(?<![\w*:-]){re.escape(key)}["']?[ \t]*[=.\]]""").search(text, at)
            if found is None:
                return None
            at = found.end()
        return text.count("\n", 0, at) + 1


def _written(place: _Place) -> str:
    return ".".join(key if re.fullmatch(r"[\w-]+", key) else f'"{key!r}"'.replace("'", "") for key in place)
