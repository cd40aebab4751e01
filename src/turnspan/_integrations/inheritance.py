"""`Inheritance`: what a traced process passes to a Python process that starts afresh, and the two ways there.

A child imports this before it knows whether it will call a model, so it must be quick to import.
"""

import base64
import os
import pickle
import sys
import zlib
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

from turnspan._base.patching import Patches

VARIABLE = "_TURNSPAN_PARENT"
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_process", "startup")

# A worker unpickles this before it has its parent's import path, which may be the only way to turnspan.
_IN_WORKER = """
import sys
own, sys.path = sys.path, path
try:
    from turnspan._process.child import start_worker
except ImportError:
    print("turnspan:", sys.executable, "lacks turnspan, and is not traced or guarded.", file=sys.stderr)
else:
    start_worker(packed)
finally:
    sys.path = own
"""


class Inheritance(NamedTuple):
    """A parent's settings and targets."""

    program_name: str
    folder: str  # relative paths in the settings start here
    import_root: str  # where the parent's own modules are
    settings: dict[str, bytes]  # each keyword, pickled alone so that one failure spares the rest
    stand_ins: dict[str, bytes]  # for a guard or a redactor that does not arrive
    needs_program: bool  # whether a setting is an object of the program's own
    is_guarded: bool
    only_guards: bool  # the parent has not called `instrument`, and so nor does the child
    work: Any  # the `Parcel` of the work that started the child, if any
    follows_subprocesses: bool
    is_recorded: bool  # False for a child started inside `context(trace=False)`
    targets: list[tuple[str, str]]  # each role and name
    script: str | None  # the file in which bare targets are. None stands for whichever is run.
    script_aliases: list[str]
    has_script_targets: bool
    wanted_by: list[str]  # the modules whose import shows that there will be something to trace

    def pack(self) -> str:
        """This as text for an environment variable."""
        return base64.b64encode(zlib.compress(pickle.dumps(self))).decode()

    @staticmethod
    def unpack(packed: str) -> "Inheritance":
        """The reverse of `pack`."""
        inheritance: Inheritance = pickle.loads(zlib.decompress(base64.b64decode(packed)))
        return inheritance


def withhold(text: str) -> str:
    """The redactor of a child that could not be given its parent's."""
    return "[withheld]"


def add_to_environment(environment: MutableMapping[str, str], inheritance: Inheritance) -> None:
    """Have the Python programs that start with `environment` traced."""
    remove_from_environment(environment)
    others = [environment["PYTHONPATH"]] if environment.get("PYTHONPATH") else []
    environment["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *others])
    environment[VARIABLE] = inheritance.pack()


def remove_from_environment(environment: MutableMapping[str, str]) -> None:
    """Undo `add_to_environment`, and keep what the program has added since."""
    environment.pop(VARIABLE, None)
    entries = environment.get("PYTHONPATH", "").split(os.pathsep)
    if entries == [_STARTUP_FOLDER]:
        del environment["PYTHONPATH"]
    elif _STARTUP_FOLDER in entries:
        environment["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if entry != _STARTUP_FOLDER)


class _RunWhenUnpickled:
    """Starts tracing in the worker that unpickles it."""

    def __init__(self, packed: str, path: list[str]) -> None:
        self._names = {"packed": packed, "path": path}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_IN_WORKER, self._names)


def send_to_workers(patches: Patches, spawn: Any, gather: Callable[[], Inheritance | None]) -> None:
    """Add what `gather` returns to the data with which `multiprocessing.spawn` prepares each worker.

    The resource tracker is sent no such data, and the fork server only some keys, so neither is traced.
    """
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> Any:
        data = original(name)
        if (inheritance := gather()) is not None:
            data["turnspan"] = _RunWhenUnpickled(inheritance.pack(), data["sys_path"])
            if inheritance.targets and sys._getframe(1).f_globals["__name__"] == "multiprocessing.forkserver":
                # Newer Pythons import the script in the server, where it would keep the targets unwrapped,
                # as in `TOOLS = {"add": add}`. Without its path, each worker imports it.
                data.pop("init_main_from_path", None)
        return data

    patches.replace(spawn, "get_preparation_data", get_preparation_data)
