"""Carrying the run into gevent's greenlets, their links and its thread pools.

gevent's `Greenlet` is compiled, so it cannot be patched. It does call a function of ours as each one starts.
"""

import contextvars
import functools
import sys
import weakref
from typing import Any

from turnspan._base.faults import contained
from turnspan._base.patching import Patches, when_imported
from turnspan._runs import scope
from turnspan._runs.budgets import note_unenforced
from turnspan._runs.carrying import (
    Carried,
    Origin,
    carry,
    carry_if_needed,
    carrying,
    detached,
    is_anything_in_force,
)
from turnspan._runs.runtime import Runtime


def install(runtime: Runtime) -> None:
    """Patch gevent when the program imports it."""
    patches = runtime.patches
    when_imported(patches, "gevent", _patch_greenlets)
    when_imported(patches, "gevent.threadpool", _patch_thread_pools)
    when_imported(patches, "gevent.events", _watch_patching)


def _watch_patching(patches: Patches, events: Any) -> None:
    def on_event(event: Any) -> None:
        if isinstance(event, events.GeventDidPatchModuleEvent) and event.module_name == "ssl":
            with contained("following gevent's patches"):
                _update_urllib3(event.target.SSLContext)

    events.subscribers.append(on_event)
    patches.on_undo(functools.partial(events.subscribers.remove, on_event))


def _update_urllib3(context_class: type) -> None:
    """Give urllib3 the `SSLContext` that it would have if our exporter had not imported it before the patch.

    With the old class, gevent warns, and each HTTPS request ends in a `RecursionError`.
    """
    for name in ("urllib3.util", "urllib3.util.ssl_"):
        if hasattr(module := sys.modules.get(name), "SSLContext"):
            vars(module)["SSLContext"] = context_class


def _patch_greenlets(patches: Patches, gevent: Any) -> None:
    gevent.Greenlet.add_spawn_callback(_on_start)
    patches.on_undo(functools.partial(gevent.Greenlet.remove_spawn_callback, _on_start))
    for module in (gevent, sys.modules["gevent.hub"]):
        patches.replace(module, "spawn_raw", carrying(module.spawn_raw, using=carry_if_needed, function=0))


def _on_start(greenlet: Any) -> None:
    with contained("starting a greenlet"):
        # On every greenlet, since a run may link to one that it did not start.
        greenlet.rawlink = functools.partial(_add_link, weakref.ref(greenlet))
        if not is_anything_in_force():
            return
        own = greenlet.gr_context
        if own is None or scope.current not in own:
            context = contextvars.Context() if own is None else own.copy()
            context.run(Origin(is_job=False).adopt)
            greenlet.gr_context = context
        # gevent's groups link to a greenlet before they start it, and those links run none of the program.
        if greenlet.has_links() and not _is_gevents(sys._getframe(1).f_globals.get("__name__")):
            why = "a link was added to a greenlet before it was started"
            note_unenforced(scope.live().principal.guards, None, why)


def _is_gevents(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] == "gevent"


def _add_link(reference: "weakref.ref[Any]", callback: Any) -> None:
    """Stand in for a greenlet's `rawlink`, through which all its links are added."""
    if is_anything_in_force():
        if isinstance(callback, sys.modules["gevent.greenlet"].SpawnedLink):
            callback.callback = Carried(callback.callback)
        elif (module := getattr(callback, "__module__", None)) is not None and not _is_gevents(module):
            # Not gevent's own, which switch out of the hub and would leave the scope in force there.
            callback = carry(callback)
    if (greenlet := reference()) is not None:
        type(greenlet).rawlink(greenlet, callback)


def _patch_thread_pools(patches: Patches, module: Any) -> None:
    patches.replace(module.ThreadPool, "spawn", carrying(detached(module.ThreadPool.spawn), func=1))
    original_submit, future_kinds = module.ThreadPoolExecutor.submit, set()

    @patches.replacing(module.ThreadPoolExecutor, "submit")
    def submit(*args: Any, **kwargs: Any) -> Any:
        future = original_submit(*args, **kwargs)
        if (kind := type(future)) not in future_kinds:  # it is no `concurrent.futures.Future`
            future_kinds.add(kind)
            patches.replace(kind, "add_done_callback", carrying(kind.add_done_callback, fn=1))
        return future
