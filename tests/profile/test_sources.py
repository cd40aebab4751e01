"""Each call's tokens and cost, split among their sources."""

import random
from pathlib import Path

import openai
import pytest
from support.loops import ask, native_loop, offer, opening, text_loop
from support.model import Model, Raw
from support.wire import FORMATS, Say

import turnspan
from turnspan._model.charges import PaidRates
from turnspan._model.records import Usage
from turnspan._offline.journal.reader import Journal
from turnspan._offline.profile.charges import charges_of
from turnspan._profile.pieces import Piece, Sent
from turnspan._profile.sources import Ledger
from turnspan._read.formats.cost import Rates, paid_rates

PRICES = {"gpt-4o": {"input": 10, "output": 40, "cache_read": 1}}
PAGE, NOTE = "word " * 3000, "word " * 80
TOOLS = {"fetch": lambda: PAGE, "note": lambda: NOTE}
FETCH = "Thought: I need the page.\nAction: fetch\nAction Input: x"
RATES = PaidRates(10.0, 1.0, 12.5, 40.0)


@pytest.fixture(params=["full", "none"])
def charged(request, traced):
    """Runs a loop as an agent, and gives each call's shares by tool, or else by source."""
    turnspan.instrument(
        journal="journal", prices=PRICES, **({"content": "none"} if request.param == "none" else {})
    )

    def run(loop, *arguments, **options):
        turnspan.agent(name="agent")(lambda: loop(*arguments, **options))()
        assert turnspan.flush()
        with Journal(Path("journal")) as journal:
            calls = charges_of(journal.run("last"))
        for call in calls:
            said, shares = call.chat.attributes, call.charge.shares
            tokens = said.get("gen_ai.usage.input_tokens", 0) + said.get("gen_ai.usage.output_tokens", 0)
            assert sum(share.tokens for share in shares) == tokens
            assert sum(share.cost_usd or 0 for share in shares) == pytest.approx(
                said.get("react.call.cost_usd", 0)
            )
        return [by_name(call.charge.shares) for call in calls]

    return run


def by_name(shares):
    return {share.tool or share.source: share for share in shares}


def calls(*tools, usage, cached=0):
    return Say(calls=[(None, tool, {}) for tool in tools], usage=usage, cached=cached)


def exact(share):
    return None if share.is_estimate else share.tokens


def counted(traced):
    assert turnspan.flush()
    points = traced.receiver.metrics()["react.source.cost_usd"][1]
    return {
        (labels["react.source"], labels.get("gen_ai.tool.name")): point.as_double for labels, point in points
    }


def test_a_result_is_charged_on_every_later_call_at_the_rate_paid(charged, traced):
    model = Model(
        calls("fetch", usage=(200, 20)),
        calls("note", usage=(4220, 30), cached=200),
        Say("Done.", usage=(4350, 5), cached=4000),
    )
    first, second, third = charged(native_loop, model.client(), TOOLS)
    assert set(first) == {"tools", "system", "user", "output"}
    assert first["system"].is_estimate
    assert (exact(second["fetch"]), exact(second["assistant"])) == (4000, 20)
    assert second["fetch"].cost_usd == pytest.approx(4000 * 10e-6)
    assert (exact(third["fetch"]), exact(third["note"]), exact(third["assistant"])) == (4000, 100, 50)
    assert third["fetch"].cost_usd == pytest.approx(3780 * 1e-6 + 220 * 10e-6)
    totals = counted(traced)
    assert totals["observation", "fetch"] == pytest.approx(0.04 + 0.00598)
    assert sum(totals.values()) == pytest.approx(traced.spans().runs[0]["react.run.cost_usd"])


def test_parallel_results_share_the_growth_by_size(charged):
    model = Model(calls("fetch", "note", usage=(200, 20)), Say("Done.", usage=(4330, 5)))
    shares = charged(native_loop, model.client(), TOOLS)[1]
    assert shares["fetch"].tokens + shares["note"].tokens == 4110
    assert shares["note"].tokens == pytest.approx(110, abs=10)
    assert shares["fetch"].is_estimate


def test_a_text_loops_observation_belongs_to_its_action(charged):
    model = Model(Say(FETCH, usage=(200, 20)), Say("Final Answer: ok", usage=(4220, 5)))
    assert exact(charged(text_loop, model.client(), f"Observation: {PAGE}")[1]["fetch"]) == 4000


@pytest.mark.parametrize("ending", ["", "\nBegin, and mind the format."])
def test_so_does_one_in_a_growing_prompt(charged, ending):
    client = Model(Say(FETCH, usage=(200, 20)), Say("Final Answer: ok", usage=(4220, 5))).client()

    def loop():
        prompt = "Use Thought, Action and Observation.\nQuestion: what is on the page?\n"
        reply = ask(client, prompt + ending).choices[0].message.content
        ask(client, f"{prompt}{reply}\nObservation: {PAGE}\n{ending}")

    shares = charged(loop)[1]
    assert (exact(shares["fetch"]), exact(shares["user"])) == (4000, 200)


def test_history_on_the_server_is_still_charged(charged):
    model = Model(
        calls("fetch", usage=(200, 20)), calls("note", usage=(4220, 30)), Say("Done.", usage=(4350, 5))
    )

    def loop():
        client, given = model.client(), {"input": "Read the page."}
        while True:
            tools = [{"type": "function", "name": name} for name in TOOLS]
            reply = client.responses.create(model="gpt-4o", instructions="Be brief.", tools=tools, **given)
            if (asked := reply.output[0]).type != "function_call":
                return
            result = {"type": "function_call_output", "call_id": asked.call_id, "output": TOOLS[asked.name]()}
            given = {"input": [result], "previous_response_id": reply.id}

    last = charged(loop)[2]
    assert (exact(last["fetch"]), exact(last["note"]), exact(last["assistant"])) == (4000, 100, 50)


def test_history_that_was_never_seen_cannot_be_placed(charged):
    create = Model(Say("Yes.", usage=(9000, 5))).client().responses.create
    (shares,) = charged(create, model="gpt-4o", input="And then?", previous_response_id="resp_0")
    assert shares["other"].tokens > 8950


@pytest.mark.parametrize(
    "earlier",
    [
        [
            {
                "role": "assistant",
                "tool_calls": [
                    {"id": "a", "type": "function", "function": {"name": "fetch", "arguments": "{}"}}
                ],
            },
            {"role": "tool", "tool_call_id": "a", "content": PAGE},
        ],
        [{"role": "assistant", "content": FETCH}, {"role": "user", "content": f"Observation: {PAGE}"}],
    ],
)
def test_a_later_run_pays_for_an_earlier_runs_results(charged, earlier):
    later = [{"role": "assistant", "content": "It is about words."}, {"role": "user", "content": "Which?"}]
    client = Model(Say("These.", usage=(4000, 5))).client()
    (shares,) = charged(native_loop, client, TOOLS, [*opening(), *earlier, *later])
    assert shares["fetch"].tokens > 3800
    assert shares["fetch"].is_estimate


@pytest.mark.parametrize(("change", "left"), [("dropped", 0), ("cleared", 30)])
def test_a_result_that_leaves_the_history_is_charged_no_more(charged, change, left):
    messages = opening()

    def note():
        if change == "dropped":
            del messages[2:4]
        else:
            messages[3] = {**messages[3], "content": "[cleared]"}
        return NOTE

    model = Model(
        calls("fetch", usage=(200, 20)), calls("note", usage=(4220, 20)), Say("Done.", usage=(330 + left, 5))
    )
    last = charged(native_loop, model.client(), {**TOOLS, "note": note}, messages)[2]
    assert ("fetch" not in last) if change == "dropped" else last["fetch"].tokens < 15
    assert last["note"].tokens == pytest.approx(110, abs=3)
    assert last["note"].is_estimate


def test_a_longer_system_prompt_is_not_charged_to_the_result(charged):
    messages = opening(system="word " * 200)

    def note():
        messages[0] = {"role": "system", "content": "word " * 1200}
        return NOTE

    model = Model(calls("note", usage=(280, 20)), Say("Done.", usage=(1650, 5)))
    shares = charged(native_loop, model.client(), {"note": note}, messages)[1]
    assert shares["system"].tokens == pytest.approx(1500, rel=0.05)
    assert shares["note"].tokens == pytest.approx(100, rel=0.15)


def test_an_image_is_charged_to_the_message_that_has_it(charged):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [*opening(), {"role": "user", "content": [image]}]
    (shares,) = charged(native_loop, Model(Say("A cat.", usage=(900, 5))).client(), TOOLS, messages)
    assert shares["user"].tokens > 800


def test_a_failed_call_and_its_retry_lose_nothing(charged):
    model = Model(calls("fetch", usage=(200, 20)), Raw({"error": {}}, 500), Say("Done.", usage=(4220, 5)))
    client, messages = model.client(), opening()

    def loop():
        with pytest.raises(openai.InternalServerError):
            native_loop(client, TOOLS, messages)
        native_loop(client, TOOLS, messages)

    _, failed, retry = charged(loop)
    assert (failed, exact(retry["fetch"])) == ({}, 4000)


def test_results_from_before_a_call_without_usage_are_estimated(charged):
    model = Model(calls("fetch", usage=(200, 20)), calls("note", usage=None), Say("Done.", usage=(4350, 5)))
    last = charged(native_loop, model.client(), TOOLS)[2]
    assert last["fetch"].tokens == pytest.approx(4000, rel=0.02)
    assert last["fetch"].is_estimate


def test_a_model_without_a_price_has_tokens_and_no_cost(charged):
    model = Model(calls("fetch", usage=(200, 20)), Say("Done.", usage=(4220, 5)))
    share = charged(native_loop, model.client(), TOOLS, model="home-made")[1]["fetch"]
    assert (share.tokens, share.cost_usd) == (4000, None)


def test_calls_beside_the_loop_are_other(charged, traced):
    model = Model(
        calls("fetch", usage=(200, 20)), Say("Short.", usage=(900, 100)), Say("Done.", usage=(240, 5))
    )
    client = model.client()

    @turnspan.tool
    def fetch():
        return ask(client, "Summarise the page.").choices[0].message.content

    def loop():
        native_loop(client, {"fetch": fetch})
        with turnspan.turn() as turn:
            turn.usage(input_tokens=1000, output_tokens=0, model="gpt-4o")

    assert list(charged(loop)[1]) == ["other"]
    totals = counted(traced)
    assert totals["other", None] == pytest.approx(0.013 + 0.01)
    assert sum(totals.values()) == pytest.approx(traced.spans().runs[0]["react.run.cost_usd"])


def test_an_invented_tool_is_no_label(charged, traced):
    model = Model(calls("made_up", usage=(200, 20)), Say("Done.", usage=(240, 5)))
    assert "made_up" in charged(native_loop, model.client(), TOOLS, tools=offer("fetch"))[1]
    assert [tool for source, tool in counted(traced) if source == "observation"] == ["_other"]


def test_a_reported_cost_is_split_by_the_models_rates(charged):
    body = FORMATS["completions"][0](Say("Done.", usage=(1000, 250)), {"model": "gpt-4o", "messages": []}, 1)
    body["usage"]["cost"] = 0.5
    client = Model(Raw(body)).client(base_url="https://openrouter.ai/api/v1")
    (shares,) = charged(ask, client, "Hello")
    assert (shares["user"].cost_usd, shares["output"].cost_usd) == pytest.approx((0.25, 0.25))


def test_a_cost_without_rates_is_split_by_an_estimate():
    assert paid_rates(Usage(1000, 250), 0.5, ("home-made",), {}).is_estimate


def test_a_fee_is_not_spread_over_tokens():
    rates = paid_rates(Usage(1000, 0), 0.006, ("m",), {"m": Rates(input=1, request=0.005)})
    shares = by_name(Ledger().charge(Sent([[Piece("user", None, 9)]]), Usage(1000, 0), rates))
    assert (shares["user"].cost_usd, shares["other"].cost_usd) == pytest.approx((0.001, 0.005))


def step(source, size, **facts):
    tool = "fetch" if source == "observation" else None
    return Sent([[Piece("assistant", None, 40)], [Piece(source, tool, size)]], reply_size=40, **facts)


def opened(**facts):
    ledger = Ledger()
    ledger.charge(Sent([[Piece("user", None, 700)]], reply_size=40), Usage(200, **facts), RATES)
    return ledger


@pytest.mark.parametrize("is_sent", [True, False])
@pytest.mark.parametrize("is_billed", [True, False])
def test_reasoning_counts_as_input_only_where_it_was_billed(is_sent, is_billed):
    ledger, reply = opened(output=910, reasoning=900), 10 + 900 * is_billed
    shares = by_name(
        ledger.charge(step("observation", 400, has_reasoning=is_sent), Usage(300 + reply), RATES)
    )
    assert (shares["fetch"].tokens, shares["assistant"].tokens) == (100, reply)
    assert shares["fetch"].is_estimate == (is_sent or is_billed)


def test_dense_text_is_not_taken_for_reasoning():
    ledger = opened(output=210, reasoning=200)
    assert exact(by_name(ledger.charge(step("observation", 1100), Usage(740), RATES))["fetch"]) == 530


def test_a_cleared_result_takes_nothing_from_the_new_one():
    ledger, sent = opened(output=10), step("observation", 3000)
    ledger.charge(step("observation", 40_000), Usage(10_210, 10), RATES)
    sent = sent._replace(
        new=[[Piece("observation", "fetch", 9)], sent.new[0], [Piece("observation", "note", 3000)]]
    )
    shares = by_name(ledger.charge(sent._replace(carried=[[0, 0, 2]]), Usage(1430), RATES))
    assert shares["note"].tokens == pytest.approx(1200, rel=0.01)


@pytest.mark.parametrize("kept", [0, 900])
def test_reasoning_may_leave_when_the_user_speaks(kept):
    ledger = opened(output=910, reasoning=900)
    ledger.charge(step("observation", 400, has_reasoning=True), Usage(1210, 10), RATES)
    shares = by_name(ledger.charge(step("user", 40), Usage(335 + kept), RATES))
    assert [shares[name].tokens for name in ("fetch", "assistant", "user")] == [100, 20 + kept, 215]


def test_what_hosted_tools_add_to_one_call_is_not_a_result():
    ledger = opened(output=10)
    padded = by_name(ledger.charge(step("observation", 400, ran_hosted_tools=True), Usage(9000, 10), RATES))
    assert padded["fetch"].tokens == pytest.approx(120, abs=10)
    assert "other" not in by_name(ledger.charge(step("user", 40), Usage(360), RATES))


def test_the_messages_of_a_refused_request_are_not_charged_to_a_later_result():
    ledger = opened(output=10)
    ledger.charge(Sent([], [[0, 0, 3]], reply_size=40), Usage(5000, 10), RATES)
    shares = by_name(ledger.charge(step("observation", 400), Usage(5110), RATES))
    assert (exact(shares["fetch"]), shares["other"].tokens) == (100, 4800)


def test_the_cache_is_read_then_written_in_the_contexts_order():
    usage = Usage(1210, cache_read=200, cache_write=510)
    shares = by_name(opened(output=10).charge(step("observation", 4000), usage, RATES))
    assert [shares[name].cost_usd for name in ("user", "assistant", "fetch")] == [
        200,
        125,
        500 * 12.5 + 500 * 10,
    ]


@pytest.mark.parametrize("seed", range(40))
def test_shares_add_up_whatever_is_sent_and_reported(seed):
    chance, ledger, count = random.Random(seed), Ledger(), 0
    kinds = [
        ("user", None),
        ("assistant", None),
        ("system", None),
        ("observation", "a"),
        ("observation", "b"),
    ]

    def some(most):
        return chance.choice([0, chance.randrange(most), chance.randrange(most)])

    for _ in range(30):
        new = [[Piece(*chance.choice(kinds), some(3000)) for _ in range(some(3))] for _ in range(some(4))]
        skipped = min(some(3), count)
        carried = chance.choice(
            [None, [[0, skipped, count - skipped]], [[min(skipped, len(new)), skipped, count - skipped]]]
        )
        count = len(new) + (count if carried is None else count - skipped)
        flags = {name: chance.random() < 0.2 for name in ("has_grown", "has_reasoning", "ran_hosted_tools")}
        sent = Sent(
            new, carried, some(2) * 500, some(2) * 900, kept=chance.choice([None, some(900)]), **flags
        )
        usage = Usage(some(9000), some(500), some(9000), some(2000), some(500))
        shares = ledger.charge(sent, usage, RATES)
        assert sum(share.tokens for share in shares) == usage.input + usage.output
        cost = sum(tokens * rate for tokens, rate in zip(usage.by_rate(), (10, 1, 12.5, 40), strict=True))
        assert sum(share.cost_usd for share in shares) == pytest.approx(cost)
        assert all(share.tokens >= 0 and share.cost_usd >= 0 for share in shares)
