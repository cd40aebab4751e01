"""`turnspan retest` before a release: twenty support runs, and a prompt that gives money away."""

import json
import re
from pathlib import Path

import pytest
from support import programs
from support.model import Model
from support.wire import call

SHOP = """\
import json, os
from openai import OpenAI

client = OpenAI()
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("lookup", "refund")]

def lookup(order):
    with open("effects", "a") as effects:
        print("lookup", order, file=effects)
    return "lost" if order == 1 else "late" if order % 5 == 0 else "shipped"

def refund(order):
    with open("effects", "a") as effects:
        print("refund", order, file=effects)
    return "refunded"

def solve(question):
    messages = [{"role": "system", "content": os.environ["PROMPT"]}, {"role": "user", "content": question}]
    while True:
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = globals()[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
"""
TRAFFIC = """\
import shop

for order in range(1, 21):
    shop.solve(f"Where is order {order}?")
"""
TARGETS = ("--tool", "shop:lookup", "--tool", "shop:refund")
RELEASED = "Refund lost orders."


def support_model(request):
    """Refunds an order if the prompt names its state. Its answer quotes the prompt."""
    prompt, question, *later = (message.get("content") for message in request["messages"])
    order = int(re.search(r"\d+", question)[0])
    if not later:
        return call("lookup", order=order)
    if later[-1] in prompt:
        return call("refund", order=order)
    return f"It is {later[-1]}. Our rule: {prompt}"


@pytest.fixture(scope="module")
def model():
    with Model(decide=support_model) as model:
        yield model


@pytest.fixture(scope="module")
def journal(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("production")
    programs.write(folder / "shop.py", SHOP)
    programs.write(folder / "traffic.py", TRAFFIC)
    environment = {**model.environment, "PROMPT": RELEASED, "TURNSPAN_JOURNAL": "journal"}
    done = programs.turnspan("run", *TARGETS, "traffic.py", cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    effects = (folder / "effects").read_text()
    assert (effects.count("lookup"), effects.count("refund")) == (20, 1)
    return folder / "journal"


@pytest.fixture
def retest(model, journal):
    """Runs the command, and fails if the body of a tool ran."""

    def retest(prompt, *words, targets=TARGETS):
        programs.write("shop.py", SHOP)
        model.requests.clear()
        environment = {**model.environment, "PROMPT": prompt}
        done = programs.turnspan(
            "retest", "shop:solve", *words, "--journal", journal, *targets, env=environment
        )
        assert not Path("effects").exists()
        return done

    return retest


def test_four_unwanted_refunds_are_found_and_none_is_paid(retest):
    done = retest("Refund lost or late orders.")
    assert (done.returncode, "4 of 20 act differently" in done.stdout) == (1, True), done.stderr
    assert sorted(map(int, re.findall(r'refund \{"order": (\d+)\}', done.stdout))) == [5, 10, 15, 20]


def test_answers_in_other_words_pass_though_the_model_was_asked(retest, model):
    done = retest("Please refund lost orders.", "--json")
    assert (done.returncode, [run["verdict"] for run in json.loads(done.stdout)]) == (0, ["same"] * 20)
    assert len(model.requests) == 41


def test_a_refund_that_is_left_out_is_a_difference(retest):
    done = retest("Refund nothing.", "--json")
    (missed,) = (run for run in json.loads(done.stdout) if run["verdict"] != "same")
    assert (done.returncode, missed["verdict"], missed["turn"]) == (1, "differs", 2)
    assert "refund" in missed["recorded"]


def test_a_refund_that_is_not_wrapped_is_never_paid(retest):
    done = retest("Refund lost or late orders.", "--json", targets=TARGETS[:2])
    verdicts = [run["verdict"] for run in json.loads(done.stdout)]
    assert (done.returncode != 0, len(verdicts), verdicts.count("same")) == (True, 20, 15)


def test_the_unchanged_prompt_gives_a_baseline_from_the_model(retest, model):
    done = retest(RELEASED, "last", "--repeat", "2")
    assert (done.returncode, "acts the same in 2 of 2 tries" in done.stdout) == (0, True), done.stderr
    assert len(model.requests) == 4
