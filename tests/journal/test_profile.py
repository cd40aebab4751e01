"""`turnspan profile`, on runs of a real client against a model that has a prefix cache."""

import itertools
import json
import shutil
from pathlib import Path

import openai
import pytest
from journal.handmade import SECOND
from journal.saved_traces import groups_of
from support.loops import ask, native_loop, offer, opening, text_loop
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan._model import evidence, names
from turnspan._offline.diff.requests import RequestRebuilder
from turnspan._offline.journal.reader import Journal
from turnspan._offline.profile.charges import charges_of
from turnspan._offline.profile.timing import Timing
from turnspan._turns.history import common_prefix

RULES = "Answer from the pages that you fetch. " * 300
RESULTS = {"search": "a hit " * 100, "fetch_page": "a long page " * 3000}
STEPS = (["search"], ["fetch_page"], ["search"], ["search", "fetch_page"])


def caching_model(steps=STEPS):
    """Counts four characters as a token, and reads from its cache what starts like the last request."""
    last, steps = "", iter(steps)

    def decide(request):
        nonlocal last
        parts = (request["model"], request.get("tool_choice"), request["tools"], *request["messages"])
        prompt = "".join(map(json.dumps, parts))
        cached, last = common_prefix(last, prompt) // 4, prompt
        calls = [(None, name, {}) for name in next(steps, ())]
        usage = (len(prompt) // 4, 20)
        return Say(None if calls else "Done.", calls, usage=usage, cached=cached if cached >= 1024 else 0)

    return Model(decide=decide)


def research(change=None, model="gpt-4o", steps=STEPS, tools=None):
    """Runs a loop. `change(request, turn)` may edit each request before it is sent."""
    client = caching_model(steps).client()
    messages = opening("What is new?", f"You research.\n{RULES}")
    for turn in itertools.count(1):
        request = {"model": model, "messages": messages, "tools": offer(*RESULTS)}
        if change:
            change(request, turn)
        reply = client.chat.completions.create(**request).choices[0].message
        messages.append(reply.model_dump(exclude_none=True))
        if not reply.tool_calls:
            return reply.content
        for asked in reply.tool_calls:
            name = asked.function.name
            result = tools[name]() if tools else RESULTS[name]
            messages.append({"role": "tool", "tool_call_id": asked.id, "content": result})


def stamp(request, turn):
    request["messages"][0] = {"role": "system", "content": f"You research.\nTime: 10:0{turn}\n{RULES}"}


def on_turn_3(edit):
    """The request is changed from the third turn on."""
    return lambda request, turn: turn >= 3 and edit(request)


CHANGES = {
    "healthy": None,
    "stamp": stamp,
    "moved": on_turn_3(lambda request: request["tools"].reverse()),
    "added": on_turn_3(lambda request: request["tools"].extend(offer("note"))),
    "redefined": on_turn_3(lambda request: request["tools"][0]["function"].update(description="Find.")),
    "setting": lambda request, turn: request.update(tool_choice="auto" if turn < 3 else "required"),
    "model": on_turn_3(lambda request: request.update(model="gpt-4.1")),
    "edited": lambda request, turn: (
        turn == 4 and request["messages"].__setitem__(3, {**request["messages"][3], "content": "[cleared]"})
    ),
}


@pytest.fixture
def record(folder):
    def run(*loops, **settings):
        turnspan.instrument(journal=folder, **settings)
        for loop in loops or [research]:
            turnspan.agent(name="researcher")(loop)()
        turnspan.uninstrument()
        with Journal(folder) as journal:
            return list(journal.runs())

    return run


def cost_of(runs):
    return pytest.approx(sum(run.span.attributes[names.RUN_COST] for run in runs))


def by_name(profile):
    return {each["tool"] or each["source"]: each for each in profile["sources"]}


def bills(calls):
    return [(each.turn, each.charge, each.detail) for each in calls]


def as_an_older_release_stored(run):
    for span in run.spans():
        span.evidence.pop(evidence.CHARGE.name, None)
    return run


def test_the_dearest_source_comes_first_and_the_parts_add_up(record, command):
    runs = record(research, research)
    profile = command("profile", "--json").json
    assert profile.keys() == {"cost_usd", "seconds", "sources", "misses"}
    assert list(profile["sources"][0]) == ["source", "tool", "tokens", "cost_usd", "is_estimate"]
    assert profile["sources"][0]["tool"] == "fetch_page"
    assert profile["cost_usd"] == cost_of(runs)
    assert sum(each["cost_usd"] for each in profile["sources"]) == cost_of(runs)
    assert profile["misses"] == []
    assert sum(profile["seconds"].values()) == pytest.approx(
        sum(r.span.end - r.span.start for r in runs) / 1e9
    )
    share = profile["sources"][0]["cost_usd"] / profile["cost_usd"]
    assert command("profile").out.splitlines()[1] == f"fetch_page's results are about {share:.0%} of spend."


def test_a_timestamp_in_the_prompt_is_a_headline(record, command):
    (run,) = record(lambda: research(stamp))
    misses = command("profile", "--json").json["misses"]
    assert [(miss["run_id"], miss["turn"], miss["cause"]) for miss in misses] == [
        (run.id, turn, "system") for turn in (2, 3, 4, 5)
    ]
    assert misses[0]["detail"] == "line 2 of the system prompt: 'Time: 10:01' became 'Time: 10:02'"
    printed, wasted = command("profile", "last").out, sum(miss["wasted_usd"] for miss in misses)
    assert f"Line 2 of the system prompt changes on every turn, which cost ${wasted:.4f}." in printed
    assert f"{run.id[:8]} turn 2\n  {misses[0]['detail']}\n" in printed


@pytest.mark.parametrize(
    ("change", "turn", "cause", "detail"),
    [
        ("moved", 3, "tools", "the order of the tools: fetch_page moved from place 2 to 1"),
        ("added", 3, "tools", "the list of tools: note was added"),
        ("redefined", 3, "tools", "the definition of search: "),
        ("setting", 3, "settings", "the parameter tool_choice: 'auto' became 'required'"),
        ("model", 3, "model", "the model: gpt-4o became gpt-4.1"),
        ("edited", 4, "history", "message 4 (tool): 'a hit a hit"),
    ],
)
def test_a_miss_names_the_first_place_that_changed(record, command, change, turn, cause, detail):
    record(lambda: research(CHANGES[change]))
    (miss,) = command("profile", "--json").json["misses"]
    assert (miss["turn"], miss["cause"], miss["detail"][: len(detail)]) == (turn, cause, detail)


@pytest.mark.parametrize("full_history", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_charges_worked_out_afresh_agree_with_those_stored(record, change, full_history):
    (run,) = record(lambda: research(CHANGES[change]), full_history=full_history)
    stored = charges_of(run)
    assert all(evidence.CHARGE.read(each.chat) for each in stored)
    assert bills(charges_of(as_an_older_release_stored(run))) == bills(stored)


def scripted(*replies):
    """A client whose model is billed 500 more tokens for each reply."""
    says = [Say(reply) if isinstance(reply, str) else reply for reply in replies]
    for number, say in enumerate(says, 1):
        if isinstance(say, Say):
            say.usage = (500 * number, 20)
    return Model(*says).client()


TEXT_STEPS = ("Action: search[news]", "Action: fetch_page[one]", "Final Answer: Nothing.")


def in_text():
    text_loop(scripted(*TEXT_STEPS), "Observation: a hit", "Observation: a page")


def in_one_prompt():
    client, prompt = scripted(*TEXT_STEPS), "Question: What is new?"
    for observation in ("a hit", "a page", None):
        prompt += f"\n{ask(client, prompt).choices[0].message.content}\nObservation: {observation}"


def with_history_on_the_server():
    client = scripted(call("search"), call("fetch_page"), "Done.")
    tools, request = [{"type": "function", "name": name} for name in RESULTS], {"input": "What is new?"}
    for _ in range(3):
        reply = client.responses.create(model="gpt-4o", instructions="You research.", tools=tools, **request)
        asked = [item for item in reply.output if item.type == "function_call"]
        results = [{"type": "function_call_output", "call_id": a.call_id, "output": "a hit"} for a in asked]
        request = {"input": results, "previous_response_id": reply.id}


def with_a_failure_and_a_tool_that_asks():
    client = scripted(call("lookup"), "A summary.", Raw({"error": {"message": "no"}}, 400), "Done.")
    lookup = turnspan.tool(name="lookup")(lambda: ask(client, "Sum this up.").choices[0].message.content)
    messages = opening()
    with pytest.raises(openai.BadRequestError):
        native_loop(client, {"lookup": lookup}, messages)
    native_loop(client, {"lookup": lookup}, messages)


@pytest.mark.parametrize(
    "loop", [in_text, in_one_prompt, with_history_on_the_server, with_a_failure_and_a_tool_that_asks]
)
def test_charges_agree_for_other_kinds_of_loop(record, loop):
    (run,) = record(loop)
    stored = charges_of(run)
    assert any(share.tool for share in stored[-1].charge.shares)
    assert bills(charges_of(as_an_older_release_stored(run))) == bills(stored)


def test_an_older_journal_shows_a_cache_that_expired(record):
    (run,) = record(lambda: research(steps=STEPS[:1]))
    second = as_an_older_release_stored(run).turns[1].chats[0]
    second.start = run.turns[0].chats[0].end + 600 * SECOND
    second.end = second.start + SECOND
    second.attributes[names.CACHE_READ_TOKENS] = 0
    late = charges_of(run)[1]
    assert (late.charge.miss.cause, late.detail) == ("expired", "idle time: 10.0 min")


def test_with_no_content_a_miss_has_its_cause_and_no_text(record, command):
    runs = record(lambda: research(stamp), content="none")
    profile = command("profile", "--json").json
    assert {(miss["cause"], miss["detail"]) for miss in profile["misses"]} == {("system", None)}
    assert profile["cost_usd"] == cost_of(runs)
    assert "The system prompt changes on every turn" in command("profile").out


def test_an_older_journal_with_no_content_still_charges_each_tool(record):
    (run,) = record(content="none")

    def tokens(charged):
        return {share.tool or share.source: share.tokens for share in charged.charge.shares}

    stored = tokens(charges_of(run)[-1])
    afresh = tokens(charges_of(as_an_older_release_stored(run))[-1])
    opening_tokens = sum(stored.pop(source) for source in ("system", "tools", "user"))
    assert afresh == pytest.approx({**stored, "other": opening_tokens}, rel=0.05)


def test_an_imported_trace_is_profiled(receiver, monkeypatch, tmp_path, folder, command):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    turnspan.instrument(journal=tmp_path / "native")
    turnspan.agent(lambda: research(stamp, steps=STEPS[:3]))()
    turnspan.uninstrument()
    (tmp_path / "trace.json").write_text(json.dumps({"batches": groups_of(receiver.bodies)}))
    assert command("import", tmp_path / "trace.json").status == 0
    with Journal(tmp_path / "native") as journal:
        calls = charges_of(run := journal.run("last"))
    profile = command("profile", "--json").json
    assert profile["cost_usd"] == cost_of([run])
    billed = sum(s.tokens for each in calls for s in each.charge.shares if s.tool == "fetch_page")
    assert by_name(profile)["fetch_page"]["tokens"] == pytest.approx(billed, rel=0.02)
    assert [(miss["turn"], miss["cause"]) for miss in profile["misses"]] == [(n, "system") for n in (2, 3, 4)]
    with Journal(folder) as journal:
        chats = [turn.chats[0] for turn in journal.run("last").turns]
    roles = [message["role"] for message in RequestRebuilder(chats).whole(chats[1]).messages]
    assert roles == ["system", "user", "assistant", "tool"]


def test_the_journal_of_an_earlier_release_adds_up(folder, command):
    shutil.copytree(Path(__file__).with_name("fixture"), folder)
    profile = command("profile", "--json").json
    assert profile["cost_usd"] == pytest.approx(
        sum(run["cost_usd"] for run in command("runs", "--json").json)
    )
    assert {"user", "output"} <= by_name(profile).keys()


def test_a_named_run_includes_its_nested_runs_once(record, command):
    helper = turnspan.tool(name="search")(turnspan.agent(name="helper")(lambda: research(steps=STEPS[:1])))
    outer, inner, _ = record(lambda: research(steps=STEPS[:1], tools={"search": helper}), research)
    both = command("profile", outer.id, "--json").json
    assert both["cost_usd"] == cost_of([outer, inner])
    assert sum(both["seconds"].values()) == pytest.approx((outer.span.end - outer.span.start) / 1e9)
    assert command("profile", inner.id, outer.id, outer.id[:12], "--json").json == both
    assert command("profile", "--agent", "helper", "--json").json["cost_usd"] == cost_of([inner])


def test_time_in_calls_that_overlap_is_counted_once(record):
    tools = {name: turnspan.tool(name=name)(lambda: "ok") for name in RESULTS}
    (run,) = record(lambda: research(steps=STEPS[3:], tools=tools))
    first, search, fetch, last = (span for turn in run.turns for span in turn.children)
    times = ((0, 20), (0, 10), (10, 20), (1, 3), (4, 8), (5, 10), (9, 12))
    for span, (start, end) in zip(
        (run.span, *(turn.span for turn in run.turns), first, search, fetch, last), times, strict=True
    ):
        span.start, span.end = start * SECOND, end * SECOND
    timing = Timing()
    timing.add(run)
    assert timing.seconds() == {"model": 5, "tools": 5, "other": 10}


def test_usage_that_the_program_reports_is_other(record, command):
    def loop():
        with turnspan.turn() as turn:
            turn.usage(100, 10, cost_usd=0.5)

    record(loop)
    assert command("profile", "--json").json["sources"] == [
        {"source": "other", "tool": None, "tokens": 110, "cost_usd": 0.5, "is_estimate": False}
    ]


def test_calls_with_no_price_rank_by_tokens_and_are_left_out_of_the_cost(record, command):
    record(lambda: research(model="house-model"))
    profile, printed = command("profile", "--json").json, command("profile").out
    assert profile["cost_usd"] is None
    assert (profile["sources"][0]["tool"], profile["sources"][0]["cost_usd"]) == ("fetch_page", None)
    assert "% of tokens." in printed
    assert "The cost leaves out 5 calls with no usage or no price." in printed
    priced = record()[1:]
    assert command("profile", "--json").json["cost_usd"] == cost_of(priced)


def test_recorded_text_stays_text_and_fits(record, command, monkeypatch):
    def hostile(request, turn):
        request["messages"][0] = {
            "role": "system",
            "content": f"\x1b[2J\u202e{'订' * 30}{turn}{'单' * 99}{RULES}",
        }
        request["tools"] += offer("wipe\x1b[2J" + "x" * 100) * (turn > 3)

    record(lambda: research(hostile))
    monkeypatch.setenv("COLUMNS", "80")
    printed = command("profile").out
    assert "wipe" in printed
    assert "Line 1 of the system prompt" in printed
    assert not {"\x1b", "\u202e"} & set(printed + command("profile", "--json").out)
    assert max(len(line.encode("gbk")) - line.count("…") for line in printed.splitlines()) <= 80


def test_no_run_and_no_match_are_said(record, command, folder):
    assert "there is no journal in" in command("profile").err
    record()
    assert command("profile", "--agent", "nobody").out == "No run matches.\n"
    assert command("profile", "--agent", "nobody", "--json").json["sources"] == []
    assert command("profile", "last", "--agent", "researcher").status == 2
    assert "no run in" in command("profile", "zzz").err
    assert command("prune", "--before", "0s").status == 0
    assert command("profile").out == "The journal holds no run.\n"
