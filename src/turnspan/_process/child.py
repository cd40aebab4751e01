"""Tracing a Python process that a traced one has started afresh.

Most children never call a model, so the rest of turnspan is imported only once there is a sign of one.
"""

import contextlib
import os
import pickle
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import wrapt

from turnspan._base import naming
from turnspan._base.faults import contained, warn_once
from turnspan._base.patching import Patches
from turnspan._integrations.inheritance import VARIABLE, Inheritance, remove_from_environment, send_to_workers

_STAGE = "tracing a child process"
_MAIN_NAMES = ("__main__", "__mp_main__")
_TARGET_SETTINGS = ("agent", "tool", "tools", "llm")


def start_worker(packed: str) -> None:
    """Begin in a worker of `multiprocessing`, which is about to import the main script."""
    from multiprocessing import spawn

    original = spawn.prepare

    def prepare(data: Any) -> None:
        spawn.prepare = original
        sys.path, sys.argv = data["sys_path"], data["sys_argv"]
        child = None
        with contained(_STAGE):
            child = Child(Inheritance.unpack(packed))
            naming.inherited = child.inheritance.program_name
            child.wait()
        original(data)
        if child is not None:
            child.on_main_imported()

    spawn.prepare = prepare


def start_program() -> None:
    """Begin in a program whose environment holds an inheritance, before any of its code has run."""
    is_multiprocessing = any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
    if is_multiprocessing or VARIABLE not in os.environ:
        return  # a worker is sent its own, and a helper needs none
    if naming.command_name() == "turnspan":
        return  # `turnspan run` calls `inherited_settings`
    with contained(_STAGE):
        child = Child(Inheritance.unpack(os.environ[VARIABLE]))
        if not child.inheritance.follows_subprocesses:
            remove_from_environment(os.environ)
        if not naming.command_name():
            naming.inherited = child.inheritance.program_name
        child.wait()
        if child.inheritance.needs_program or child.inheritance.work:
            child.start()
            child.take_work()


def inherited_settings() -> dict[str, Any]:
    """The keywords that a parent has left in the environment, without its targets."""
    if (packed := os.environ.get(VARIABLE)) is None:
        return {}
    child = Child(Inheritance.unpack(packed))
    child.take_work()
    with child.as_parent():
        return {name: value for name, value in child.keywords({}).items() if name not in _TARGET_SETTINGS}


class Child:
    """This process, from when it receives an `Inheritance` until it is traced."""

    def __init__(self, inheritance: Inheritance) -> None:
        self.inheritance = inheritance
        self._while_waiting = Patches()
        self._is_awake = self._has_started = False
        self._usual_tracer = sys.gettrace()

    def wait(self) -> None:
        """Wake at the first use of a client, a target or turnspan itself."""
        package = sys.modules["turnspan"]
        find_name = vars(package)["__getattr__"]

        def wake_then_find(name: str) -> Any:
            if name in package.__all__:
                self._wake()
            return find_name(name)

        def pass_on(spawn: Any) -> None:
            if not self._is_awake:
                send_to_workers(self._while_waiting, spawn, lambda: self.inheritance)

        self._while_waiting.replace(package, "__getattr__", wake_then_find)
        wrapt.register_post_import_hook(pass_on, "multiprocessing.spawn")
        # An unpickled tool or job imports these without asking the package.
        for name in (
            *self.inheritance.wanted_by,
            "turnspan._wrap.decorators",
            "turnspan._integrations.concurrency.parcels",
        ):
            wrapt.register_post_import_hook(lambda _: self._wake(), name)
        if self.inheritance.has_script_targets:
            sys.settrace(self._look_for_script)

    def _wake(self) -> None:
        """Take over the targets, and start unless the settings must wait for the main script."""
        if self._is_awake:
            return
        self._is_awake = True
        self._while_waiting.undo()
        with contained(_STAGE):
            from turnspan._integrations import children
            from turnspan._wrap import targets

            children.received = self.inheritance
            targets.inherit(self.inheritance.targets, self.inheritance.script_aliases)
        if not self.inheritance.needs_program:
            self.start()

    def on_main_imported(self) -> None:
        """Apply the settings, once the script has defined its functions and made its own calls."""
        with contained(_STAGE):
            if self.inheritance.has_script_targets:
                self._stop_looking()
                if self._is_script(getattr(sys.modules["__main__"], "__file__", "")):
                    self._wake()
                    from turnspan._wrap import targets

                    targets.apply_to_imported_script()
            if self._is_awake or self.inheritance.needs_program or self.inheritance.work:
                self.start()
        self.take_work()

    def take_work(self) -> None:
        """Put in force the user, grants and guards of the code that started this process."""
        if self.inheritance.work is not None:
            with self.as_parent():
                self.inheritance.work.adopt()

    def start(self) -> None:
        """Instrument with the parent's settings."""
        self._wake()
        with contained(_STAGE):
            from turnspan._process import lifecycle
            from turnspan._runs import active

            if self._has_started and active.runtime is None:
                return  # the program has called `uninstrument`
            self._has_started = True
            if self.inheritance.only_guards:
                lifecycle.hold_guards()
                return
            try:
                with self.as_parent():
                    lifecycle.instrument(**self.keywords(lifecycle.given_settings()))
            except ValueError as error:
                warn_once(
                    _STAGE, f"this child process is not traced, and any guard refuses its tools. {error}"
                )
                if self.inheritance.is_guarded or self.inheritance.work:
                    _refuse_every_tool()

    @contextlib.contextmanager
    def as_parent(self) -> Iterator[None]:
        """Find files and modules where the parent did."""
        folder, root = self.inheritance.folder, self.inheritance.import_root
        with contextlib.ExitStack() as stack:
            if os.path.isdir(folder) and not os.path.samefile(folder, os.curdir):
                stack.enter_context(contextlib.chdir(folder))
            if (self.inheritance.needs_program or self.inheritance.work) and root not in sys.path:
                sys.path.append(root)
                stack.callback(sys.path.remove, root)
            yield

    def keywords(self, own: dict[str, Any]) -> dict[str, Any]:
        """The parent's keywords, less those that this process has among its `own` already."""
        from turnspan import _settings

        chosen = {}
        for name, data in self.inheritance.settings.items():
            try:
                chosen[name] = pickle.loads(data)
            except Exception as error:  # it imports the program's modules, which may raise anything
                if name not in own:
                    warn_once(name, f"the setting {name} did not reach this child process: {error}")
        for name, data in self.inheritance.stand_ins.items():
            is_variable = name not in self.inheritance.settings and _settings.variable(name) in os.environ
            if not (name in chosen or name in own or is_variable):
                chosen[name] = pickle.loads(data)
        return {name: value for name, value in chosen.items() if not _is_alike(value, own.get(name))}

    def _is_script(self, path: str) -> bool:
        script = self.inheritance.script
        return script is None or os.path.realpath(path) == script

    def _look_for_script(self, frame: FrameType, event: str, _: Any) -> Any:
        """A trace function that waits for the script, since Python itself compiles and runs it here."""
        if frame.f_code.co_name != "<module>" or frame.f_globals.get("__name__") not in _MAIN_NAMES:
            return None
        if not self._is_script(frame.f_code.co_filename):
            self._stop_looking()
            return None
        self._wake()
        return self._follow_script

    def _follow_script(self, frame: FrameType, event: str, _: Any) -> Any:
        """Wrap the script's targets as its lines define them, and stop once all are found."""
        with contained(_STAGE):
            from turnspan._wrap import targets

            targets.after_statement()
            if event != "return" and not all(target.found for target in targets.script_targets()):
                return self._follow_script
        frame.f_trace = None
        self._stop_looking()
        return None

    def _stop_looking(self) -> None:
        if sys.gettrace() == self._look_for_script:
            sys.settrace(self._usual_tracer)


def _refuse_every_tool() -> None:
    """Guard a process whose settings cannot be read. With no redactor, it records nothing."""
    from turnspan._checks.guard import Guard
    from turnspan._integrations import children
    from turnspan._process import lifecycle

    children.received = children.received and children.received._replace(is_recorded=False)
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("TURNSPAN_")}
    try:
        lifecycle.instrument(guard=Guard(allow=()), journal="off")
    finally:
        os.environ.update(hidden)


def _is_alike(first: Any, second: Any) -> bool:
    """Guards are equal only to themselves, so two values are compared as they are pickled."""
    try:
        return pickle.dumps(first) == pickle.dumps(second)
    except Exception:
        return False
