"""A log record that is written during a turn can be given that turn's trace id."""

import logging
import sys

import pytest
from opentelemetry import trace
from support.loops import LOOKUP, ask, native_loop
from support.model import Model
from support.wire import call

import turnspan

logger = logging.getLogger("shop")


def current_ids():
    context = trace.get_current_span().get_span_context()
    return f"{context.span_id:016x}" if context.is_valid else None


@pytest.fixture(params=["record factory", "filter", "formatter"])
def logged(request):
    """The span id that each record is given, in one of the ways that programs add it."""
    ids, factory = [], logging.getLogRecordFactory()

    def note(result):
        ids.append(current_ids())
        return result

    handler = logging.StreamHandler(type("Discard", (), {"write": lambda *_: None})())
    if request.param == "record factory":
        logging.setLogRecordFactory(lambda *args, **kwargs: note(factory(*args, **kwargs)))
    elif request.param == "filter":
        handler.addFilter(note)
    else:
        handler.setFormatter(type("Noting", (logging.Formatter,), {"format": lambda *_: note("")})())
    logger.addHandler(handler)
    yield ids
    logger.removeHandler(handler)
    logging.setLogRecordFactory(factory)


def lookup(order):
    logger.warning("looking up %s", order)
    return "shipped"


@pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])
def test_a_record_has_the_turn_that_it_was_written_in(traced, logged, wrap):
    client = Model(call("lookup", order="7"), call("lookup", order="8"), "Shipped.").client()
    wrap(native_loop)(client, {"lookup": lookup})
    logger.warning("done")

    assert logged == [turn.span_id for turn in traced.spans().turns[:2]] + [None]


def test_another_users_record_does_not_get_a_run_left_on_the_thread(traced, logged):
    with turnspan.context(user_id="alice"):
        ask(Model(call("lookup", order="7")).client(), "Where?", tools=[LOOKUP])
    with turnspan.context(user_id="bob"):
        logger.warning("Bob is here")

    assert logged == [None]


def test_no_span_is_left_current_and_a_handler_finds_no_frame_of_ours(traced):
    seen = []

    class Forwarding(logging.Handler):
        def emit(self, record):
            frame = sys._getframe(1)
            while frame.f_code.co_filename == logging.__file__:
                frame = frame.f_back
            seen.append((frame.f_code.co_name, record.funcName, current_ids()))

    logger.addHandler(handler := Forwarding())
    native_loop(Model(call("lookup", order="7"), "Shipped.").client(), {"lookup": lookup})
    logger.removeHandler(handler)

    assert seen == [("lookup", "lookup", None)]
