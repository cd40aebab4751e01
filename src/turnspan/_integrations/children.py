"""Passing the settings and targets to Python processes that start afresh. `_process/child.py` reads them."""

import functools
import os
import pickle
import re
import sys
from collections.abc import Mapping
from typing import Any

from turnspan import _settings
from turnspan._base import naming
from turnspan._base.faults import contained, warn_once
from turnspan._base.patching import Patches, when_imported
from turnspan._checks.guard import Guard
from turnspan._integrations import clients
from turnspan._integrations.concurrency.parcels import (
    CALLBACKS,
    Identity,
    PackedGuard,
    Parcel,
    Pickler,
    pickled,
)
from turnspan._integrations.inheritance import (
    VARIABLE,
    Inheritance,
    add_to_environment,
    remove_from_environment,
    send_to_workers,
    withhold,
)
from turnspan._runs import active, silence
from turnspan._runs.runtime import Runtime
from turnspan._wrap import targets

# Linux refuses to start a program with a variable above 128 KiB.
_MOST_BYTES_IN_ENVIRONMENT = 32_000
# gunicorn and Django's reloader set one of these for the copy of the program that they start.
_RESTART_MARKS = ("GUNICORN_PID", "RUN_MAIN")

received: Inheritance | None = None  # what this process was given by its parent


def is_recorded() -> bool:
    """Whether this process records its runs. One started inside `context(trace=False)` only guards them."""
    return received is None or received.is_recorded


def install(runtime: Runtime, keywords: Mapping[str, Any]) -> None:
    """Have children traced as `runtime` is, which was made from `keywords`."""
    patches, parent = runtime.setting_patches, Parent(runtime, keywords)
    send = functools.partial(send_to_workers, gather=parent.for_worker)
    when_imported(patches, "multiprocessing.spawn", send)
    is_followed = runtime.settings.subprocesses
    if is_followed and (inheritance := parent.for_program()) is not None:
        add_to_environment(os.environ, inheritance)
        patches.on_undo(lambda: remove_from_environment(os.environ))
    if is_followed or "runserver" in sys.argv:
        when_imported(patches, "subprocess", parent.patch_popen)
    if naming.command_name() == "gunicorn":
        parent.patch_exec(patches)


class Parent:
    """This process, as the giver of an `Inheritance`."""

    def __init__(self, runtime: Runtime, keywords: Mapping[str, Any]) -> None:
        self._runtime = runtime
        self._keywords = {name: value for name, value in keywords.items() if value is not None}
        self._folder = os.path.abspath(os.curdir) if os.path.exists(os.curdir) else os.sep
        self._import_root = received.import_root if received else os.path.join(self._folder, *sys.path[:1])

    def for_worker(self) -> Inheritance | None:
        """What to give a worker of `multiprocessing`, which imports the main script too."""
        return self._gather(pickled, Parcel.of_work_here())

    def for_program(self, command: Any = None) -> Inheritance | None:
        """What to give another program, through its environment. With no `command`, it is for all of them.

        Any program may start a Python one, so each gets the limits. Only Python is told whose work it is.
        """
        work: Parcel | None = received.work if received else None
        if command is not None:
            work = Parcel.of_work_here(_pickled_for_environment)
        if work is not None and not (_is_python(command) and _pickled_for_environment(work.identity)):
            work = work._replace(identity=Identity())
        return self._gather(_pickled_for_environment, work)

    def _gather(self, pickler: Pickler, work: Parcel | None) -> Inheritance | None:
        if self._runtime.stopped or active.replayer is not None:
            return None
        if self._runtime.only_guards and not (work and work.guards):
            return None
        with contained("passing the settings to a child process"):
            silence.suppress_no_calls_warning()
            settings, sent = self._runtime.settings, {}
            for name, value in self._keywords.items():
                if (data := pickler(value)) is not None:
                    sent[name] = data
                else:
                    self._warn_of_loss(name)
            stand_ins = {"redactor": pickle.dumps(withhold)} if settings.redactor else {}
            if settings.guard is not None:
                stand_ins["guard"] = PackedGuard.of(settings.guard, pickler).bare
            known = targets.all_targets()
            return Inheritance(
                program_name=self._runtime.program_name,
                folder=self._folder,
                import_root=self._import_root,
                settings=sent,
                stand_ins=stand_ins,
                needs_program=self._needs_program(sent),
                is_guarded=bool(settings.guards),
                work=work,
                only_guards=self._runtime.only_guards,
                follows_subprocesses=settings.subprocesses,
                is_recorded=is_recorded() and (work is None or work.is_traced),
                targets=[(target.role, target.text) for target in known],
                script=received.script if received else targets.script_path(),
                script_aliases=sorted(targets.script_aliases),
                has_script_targets=bool(targets.script_targets()),
                wanted_by=[
                    *clients.libraries(),
                    *naming.SERVERS,  # tracing must begin before a server takes over the signals
                    *{target.module for target in known} - {"__main__"},
                ],
            )
        return None

    def _needs_program(self, sent: Mapping[str, bytes]) -> bool:
        """Whether a child must import some of the program's code to read its settings."""
        settings = self._runtime.settings
        named = self._keywords.get("guard", os.environ.get(_settings.variable("guard")))
        holds_code = {
            "guard": _callables(settings.guard) or (isinstance(named, str) and ":" in named),
            "control_flow": not all(isinstance(kind, str) for kind in settings.control_flow),
        }
        for name in ("redactor", "parser", "rules", "policy", "tracer_provider", "meter_provider"):
            holds_code[name] = bool(getattr(settings, name))
        return any(
            holds and (name in sent or name not in self._keywords) for name, holds in holds_code.items()
        )

    def _warn_of_loss(self, name: str) -> None:
        outcome = "the child goes without it"
        if name == "guard":
            lost = " and ".join(_callables(self._runtime.settings.guard))
            outcome = f"it refuses all that needs the Guard's {lost}"
        elif name == "redactor":
            outcome = "the child withholds all text"
        warn_once(
            f"child without {name}",
            f"the setting {name} cannot be passed to a child process. Unless the child sets it too, "
            f"{outcome}. Put it in a module, and give its name as 'pkg.mod:name'.",
        )

    def _environment(self, command: Any, given: Any) -> Any:
        """The environment for a program that is being started with `given`."""
        with contained("passing the settings to a child process"):
            chosen = os.environ if given is None else given
            is_restart = any(
                mark in chosen and chosen[mark] != os.environ.get(mark) for mark in _RESTART_MARKS
            )
            # A copy of ours may have a new PYTHONPATH, and `patch` may have added targets.
            if (is_restart or VARIABLE in chosen) and (inheritance := self.for_program(command)):
                changed = {os.fsdecode(name): os.fsdecode(value) for name, value in chosen.items()}
                add_to_environment(changed, inheritance)
                return changed
        return given

    def patch_popen(self, patches: Patches, subprocess: Any) -> None:
        """Follow the programs that `subprocess` starts."""
        original = subprocess.Popen.__init__

        @patches.replacing(subprocess.Popen, "__init__")
        def __init__(process: Any, *args: Any, **kwargs: Any) -> None:
            command = args[0] if args else kwargs.get("args")
            if (environment := self._environment(command, kwargs.get("env"))) is not None and len(args) <= 10:
                kwargs["env"] = environment  # unless it was given by position
            original(process, *args, **kwargs)

    def patch_exec(self, patches: Patches) -> None:
        """Follow gunicorn when it starts a new master."""
        original = os.execvpe
        patches.replace(
            os, "execvpe", lambda file, args, env: original(file, args, self._environment(args, env))
        )


def _callables(guard: Guard | None) -> list[str]:
    return [name for name in CALLBACKS if getattr(guard, name, None)]


def _is_python(command: Any) -> bool:
    words = command if isinstance(command, list | tuple) else [command or ""]
    program = os.path.basename(os.fsdecode(words[0])) if words else ""
    return re.fullmatch(r"(python[\d.]*[tw]?|turnspan)(\.exe)?|\S+\.py", program) is not None


def _pickled_for_environment(value: Any) -> bytes | None:
    """Another program has another `__main__`, so nothing of this one's can be sent."""
    data = pickled(value)
    return None if data is None or b"__main__" in data or len(data) > _MOST_BYTES_IN_ENVIRONMENT else data
