"""The price table loads while the model thinks, and neither a cost nor a span is late for that."""

import threading

import pytest
from support import programs
from support.loops import native_loop
from support.model import Model, Raw
from support.wire import Say, call, responses

import turnspan
from turnspan._read.formats import cost
from turnspan._record.pricing import price_table

COST = 0.00035  # of a call of gpt-4o with 100 tokens in and 10 out


@pytest.fixture
def disk(monkeypatch):
    """Makes the table unloaded, and its loading wait until this event is set."""
    price_table.wait_for_load()
    price_table.__init__()
    is_read, look_up = threading.Event(), cost.call_cost
    monkeypatch.setattr(cost, "call_cost", lambda *arguments: is_read.wait(30) and look_up(*arguments))
    yield is_read
    is_read.set()


def test_a_run_that_ends_while_it_loads_is_handed_on_with_its_cost(traced, disk):
    def answer(_):
        assert not price_table.is_loaded  # the request has not waited for it
        threading.Timer(0.05, disk.set).start()
        return "Hello."

    turnspan.agent(native_loop)(Model(decide=answer).client())

    assert (traced.tracer_provider.force_flush if traced.tracer_provider else turnspan.flush)()
    assert [run["react.run.cost_usd"] for run in traced.receiver.spans().runs] == [COST]


def test_a_cost_budget_waits_for_it_before_the_call(traced, disk):
    model = Model(decide=lambda _: price_table.is_loaded and call("lookup", order="7"))
    threading.Timer(0.05, disk.set).start()
    with pytest.raises(turnspan.Blocked, match="has cost"):
        turnspan.agent(native_loop, guard=turnspan.Guard(max_cost_usd=COST))(model.client())

    assert len(model.requests) == 1


def test_a_model_with_a_price_of_the_users_still_gets_its_window(traced, disk):
    turnspan.instrument(prices={"gpt-*": {"input": 1, "output": 1}})
    threading.Timer(0.05, disk.set).start()
    native_loop(Model("Hello.").client())

    assert traced.spans().runs[0]["react.run.cost_usd"] == 0.00011
    assert traced.spans().turns[0]["react.context.fill"] == pytest.approx(100 / 128_000, abs=1e-6)


def test_a_fee_on_top_of_the_users_price_waits_for_it(traced, disk):
    turnspan.instrument(prices={"gpt-*": {"input": 1, "output": 1}})
    body = responses(Say("Cold."), {"model": "gpt-5"}, 1)
    client = Model(Raw({**body, "output": [{"type": "web_search_call"}, *body["output"]]})).client()
    threading.Timer(0.05, disk.set).start()
    client.responses.create(model="gpt-5", input="How cold is Oslo?")

    assert traced.spans().runs[0]["react.run.cost_usd"] == pytest.approx(0.01011)


def test_its_thread_is_not_the_first_to_import_what_a_client_looks_for():
    """openai 2 is built on httpx, and reads httpx2 from `sys.modules`, whole or not, if it is there."""
    programs.write("groq/__init__.py", "from groq import _base_client")
    programs.write("groq/_base_client.py", "")
    source = "import sys, turnspan; turnspan.instrument(); {}print('httpx2' in sys.modules)"

    assert programs.python("-c", source.format("")).stdout == "False\n"
    assert programs.python("-c", source.format("import groq; ")).stdout == "True\n"
