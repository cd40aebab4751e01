"""Whose run it is: tags, baggage, the request's own user field, and recording nothing."""

import contextlib
import threading
from pathlib import Path

import anthropic
import pytest
from opentelemetry import baggage
from opentelemetry import context as otel_context
from support.loops import ask, native_loop, offer, opening
from support.model import Model
from support.wire import call

import turnspan
from turnspan._deliver import metrics, sdk_compat

either_way = pytest.mark.parametrize("wrap", [turnspan.agent, lambda loop: loop], ids=["wrapped", "inferred"])


def solve(**options):
    return native_loop(Model(call("lookup", order="7"), "Shipped.").client(), **options)


def tags_of(span):
    return {
        key.removeprefix("react.tag."): span[key] for key in span.attributes if key.startswith("react.tag.")
    }


@contextlib.contextmanager
def attached(context):
    token = otel_context.attach(context)
    yield
    otel_context.detach(token)


@either_way
def test_tags_add_up_and_are_on_every_span(traced, wrap):
    with turnspan.context(user_id=17, tags={"tenant": "acme", "plan": "free"}):
        with turnspan.context(tags={"plan": "pro", "seats": 3, "region": None}):
            (thread := threading.Thread(target=wrap(solve))).start()
            thread.join()
        ask(Model("Hi.").client(), "Hello")

    spans = traced.spans()
    first, second = spans.runs
    inside = [span for span in spans if span["react.run.id"] == first["react.run.id"]]
    assert [tags_of(span) for span in inside] == [{"tenant": "acme", "plan": "pro", "seats": "3"}] * 6
    assert tags_of(second) == {"tenant": "acme", "plan": "free"}
    assert {span["user.id"] for span in [*spans.runs, *spans.turns]} == {"17"}


def test_tags_are_redacted_cut_and_limited(traced, caplog):
    tags = {"api_key": "hunter2Xk29dLq77", "note": "x " * 500, "bad key": "v"}
    with turnspan.context(tags=tags | {f"t{number}": number for number in range(40)}):
        solve()

    kept = tags_of(traced.spans().runs[0])
    assert (len(kept), kept["api_key"], "bad key" in kept) == (32, "[REDACTED]", False)
    assert len(kept["note"].encode()) <= 256
    assert "its key is not" in caplog.text and "more than 32 tags" in caplog.text


def test_only_chosen_tags_label_metrics_and_their_values_are_bounded(traced, monkeypatch):
    monkeypatch.setitem(metrics._LABEL_LIMITS, "react.tag.tenant", 2)
    turnspan.instrument(metric_tags="tenant")
    for tenant in ("a", "b", "c", "d", "a"):
        with turnspan.context(tags={"tenant": tenant, "plan": "pro"}):
            solve()

    assert turnspan.flush()
    found = traced.receiver.metrics()
    assert {labels["react.tag.tenant"]: point.as_int for labels, point in found["react.runs"][1]} == {
        "a": 2,
        "b": 1,
        "_other": 2,
    }
    costs = {labels["react.tag.tenant"]: point.as_double for labels, point in found["react.cost_usd"][1]}
    assert costs["a"] == pytest.approx(2 * costs["b"])
    assert b"react.tag.plan" not in b"".join(traced.receiver.metric_bodies)


@either_way
@pytest.mark.parametrize("field", ["user", "safety_identifier"])
def test_the_requests_own_user_field_names_the_user(traced, wrap, field):
    wrap(solve)(**{field: "u-17"})
    with turnspan.context(user_id="declared"):
        wrap(solve)(**{field: "u-17"})
    spans = traced.spans()
    assert [span["user.id"] for span in spans.runs] == ["u-17", "declared"]
    assert [span["user.id"] for span in spans.turns] == ["u-17"] * 2 + ["declared"] * 2


def test_so_does_anthropics(traced):
    client = Model("Hi.").client(anthropic.Anthropic, base_url="https://api.anthropic.com")
    client.messages.create(model="m", max_tokens=9, messages=opening()[1:], metadata={"user_id": "u-17"})
    assert traced.spans().runs[0]["user.id"] == "u-17"


def test_requests_that_name_different_users_never_share_a_run(traced):
    def send(user, reply, messages):
        create = Model(reply).client().chat.completions.create
        return create(model="m", messages=messages, tools=offer("lookup"), user=user).choices[0].message

    asked = [send(user, call("lookup"), opening()) for user in ("ana", "bo")]
    for user, reply in zip(("ana", "bo"), asked, strict=True):
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": f"{user}'s order"}
        send(user, "Done.", [*opening(), reply, result])

    found = {run["user.id"]: run.under("turn")[0]["react.observation.text"] for run in traced.spans().runs}
    assert found == {"ana": "ana's order", "bo": "bo's order"}


@either_way
@pytest.mark.parametrize("keys", [None, "user.id,gen_ai.conversation.id,tenant"])
def test_baggage_is_read_only_where_it_is_switched_on(traced, wrap, keys):
    turnspan.instrument(baggage=keys)
    carried = None
    for key, value in {"user.id": "u", "gen_ai.conversation.id": "c", "tenant": "t", "other": "o"}.items():
        carried = baggage.set_baggage(key, value, carried)
    with attached(carried):
        wrap(solve)(user="in request")
        with turnspan.context(user_id="declared", tags={"tenant": "own"}):
            wrap(solve)()

    first, second = traced.spans().runs
    assert (first["user.id"], tags_of(first)) == (("u", {"tenant": "t"}) if keys else ("in request", {}))
    assert (first.get("gen_ai.conversation.id") == "c", first["react.run.turns"]) == (bool(keys), 2)
    assert (second["user.id"], tags_of(second)) == ("declared", {"tenant": "own"})


def untraced():
    return turnspan.context(trace=False)


def suppressed():
    return attached(otel_context.set_value(sdk_compat._SUPPRESSION_KEY, True))


@either_way
@pytest.mark.parametrize("block", [untraced, suppressed])
def test_nothing_is_recorded_inside(traced, wrap, block, capsys):
    turnspan.instrument(journal=".turnspan", console=True)
    with block(), turnspan.context(user_id="ana", trace=True):
        assert wrap(solve)(registry={"lookup": turnspan.tool(lambda order: "x", name="lookup")}) == "Shipped."

    assert traced.spans() == []
    assert b"react.runs" not in traced.exported_bytes()
    assert "Shipped" not in capsys.readouterr().err
    assert not any(b"Shipped" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize("block", [untraced, suppressed])
def test_a_block_inside_a_run_is_left_out_of_it_and_stays_guarded(traced, block):
    @turnspan.tool(requires=["orders:write"])
    def refund():
        raise AssertionError

    @turnspan.agent(permissions=[], guard=turnspan.Guard(enforce_permissions=True, max_turns=3))
    def agent():
        with block():
            ask(Model("A private reply.").client(), "A private question")
            with pytest.raises(turnspan.Blocked, match="orders:write"):
                refund()
            with pytest.raises(turnspan.Blocked, match="turn"):
                native_loop(Model(decide=lambda _: call("lookup", order="7")).client())
        return ask(Model("Hello.").client(), "Hi").choices[0].message.content

    assert agent() == "Hello."
    assert len(traced.spans()) == 3
    assert b"private" not in traced.exported_bytes()


@pytest.mark.parametrize("setting", [{"metric_tags": "a,b,c,d,e"}, {"baggage": ["no spaces!"]}])
def test_bad_keys_are_refused(setting):
    with pytest.raises(ValueError, match="It accepts up to"):
        turnspan.instrument(**setting)
