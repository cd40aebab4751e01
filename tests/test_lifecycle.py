"""`uninstrument` leaves the process as it found it."""

import json

import pytest
from support import programs
from support.model import Model

# Prints what differs from before `instrument`: while it is in force, and after `uninstrument`.
COMPARE = """
    import atexit, gc, json, logging, os, sys, threading, types
    import concurrent.futures.thread, openai, openai.resources.chat, requests, turnspan
    import opentelemetry.exporter.otlp.proto.http.trace_exporter, opentelemetry.sdk.metrics
    import shop

    at_exit = []
    register, unregister = atexit.register, atexit.unregister

    def note_register(function, *args, **kwargs):
        at_exit.append(function)
        return register(function, *args, **kwargs)

    def note_unregister(function):
        at_exit[:] = [other for other in at_exit if other != function]
        unregister(function)

    atexit.register, atexit.unregister = note_register, note_unregister
    WATCHED = ("openai", "opentelemetry", "requests", "threading", "concurrent", "os", "socket", "shop")
    owners = {name: module for name, module in sys.modules.items() if name.split(".")[0] in WATCHED}
    owners.pop("requests.packages.urllib3.util.wait", None)  # it rebinds a function of its own at first use
    for name, module in list(owners.items()):
        classes = (item for item in vars(module).items() if type(item[1]) is not types.ModuleType)
        owners |= {f"{name}.{key}": value for key, value in classes if issubclass(type(value), type)}

    def is_code(value):
        return callable(value) or issubclass(type(value), property | types.ModuleType)

    def code():
        items = (((name, key), value) for name, owner in owners.items() for key, value in vars(owner).items())
        return {place: value for place, value in items if is_code(value)}

    def filters():
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        return {(logger.name, id(each)) for logger in loggers for each in getattr(logger, "filters", ())}

    code_before, filters_before, callbacks_before = code(), filters(), list(gc.callbacks)

    def changes():
        handlers = (f"{function.__module__}.{function.__name__}" for function in at_exit)
        now = code()
        return {
            "patches": sorted({place[1] for place, was in code_before.items() if now.get(place) is not was}),
            "filters": sorted(filters() - filters_before),
            "gc": [repr(callback) for callback in gc.callbacks if callback not in callbacks_before],
            "atexit": [name for name in handlers if name.startswith(("turnspan", "opentelemetry"))],
            "threads": len(sys._current_frames()) - 1,
        }

    turnspan.instrument(journal="journal", tool=["shop:lookup", "late:refund"])
    turnspan.instrument(content="all", idle_timeout=60)
    client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
    client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "?"}])
    shop.lookup(7)
    assert turnspan.flush()
    during = changes()
    turnspan.uninstrument()
    after = changes()

    import anthropic, late

    imported_later = (anthropic.Anthropic.request, late.refund)
    after["import hooks"] = [repr(each) for each in imported_later if hasattr(each, "__wrapped__")]
    if hasattr(os, "fork"):
        leave = os._exit
        if os.fork() == 0:
            leave(os._exit is not leave or len(sys._current_frames()) > 1)
        after["fork hooks"] = os.wait()[1]
    print(json.dumps([during, after]))
"""


@pytest.mark.parametrize("has_endpoint", [True, False])
def test_uninstrument_leaves_nothing_behind(receiver, has_endpoint):
    programs.write("shop.py", "def lookup(order): return 'shipped'")
    programs.write("late.py", "def refund(order): return 'refunded'")
    with Model("Hi.") as model:
        environment = receiver.environment if has_endpoint else {}
        done = programs.python(programs.write("app.py", COMPARE), model.url, env=environment)
    assert done.returncode == 0, done.stderr
    during, after = json.loads(done.stdout)

    assert {"request", "start", "submit", "lookup", "_tracer"} <= set(during["patches"])
    assert during["gc"] and during["atexit"] and during["threads"]
    assert {kind: left for kind, left in after.items() if left} == {}
