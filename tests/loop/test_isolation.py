"""One user's requests, tools and grants never reach another's run, however alike the two are."""

import asyncio
import contextlib
import contextvars
import io
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from wsgiref.handlers import SimpleHandler

import openai
import pytest
from opentelemetry import trace
from support.loops import LOOKUP, ask, native_loop, opening
from support.model import Model, Raw
from support.wire import Say, call

import turnspan
from turnspan import Blocked, Guard

USERS = 12
STEPS = 3


class Person:
    """A user whose opening, replies and call ids are those of all the others. Only `seed` gives them away."""

    def __init__(self, number, style, declared, seed, *, failing_from=0):
        self.number, self.style, self.refunds = number, style, 0
        self.identity = {"permissions": ["refund"] if number % 2 else ["read"]}
        self.identity |= {name: f"{name} {number}" for name in declared}
        self._random = random.Random(seed * 100 + number)
        self._messages, self._step, self._failing_from = opening(), 0, failing_from
        self._refund = turnspan.tool(self._give_back, name="refund", requires=["refund"])
        model = Model(decide=self._reply)
        self.client, self.async_client = model.client(), model.async_client()

    def _give_back(self):
        self.refunds += 1
        return f"card of {self.number}"

    def _reply(self, request):
        if self._step >= self._failing_from and self._random.random() < 0.25:
            return Raw({}, 500)
        if self._step == STEPS - 1:
            return "Final Answer: Done."
        return Say(calls=[("call_1", "refund", {})]) if self.style == "native" else "Action: refund[]"

    @property
    def request(self):
        return {"model": "gpt-4o", "messages": self._messages, "seed": self.number}

    @property
    def is_done(self):
        return self._step == STEPS

    def take(self, reply):
        message, self._step = reply.choices[0].message, self._step + 1
        if self.is_done:
            return
        result = self._refund()
        if self.style == "native":
            self._messages += [message, {"role": "tool", "tool_call_id": "call_1", "content": result}]
        elif self.style == "text":
            self._messages += [message, {"role": "user", "content": f"Observation: {result}"}]
        else:
            self._messages[-1]["content"] += f"\n{message.content}\nObservation: {result}\n"

    def step(self):
        with turnspan.context(**self.identity), contextlib.suppress(openai.InternalServerError):
            self.take(self.client.chat.completions.create(**self.request))

    def converse(self):
        while not self.is_done:
            self.step()

    async def converse_async(self):
        async with turnspan.context(**self.identity):
            while not self.is_done:
                await asyncio.sleep(self._random.random() / 500)
                with contextlib.suppress(openai.InternalServerError):
                    # A task of its own, as `wait_for` makes, so that nothing set in the call is seen here.
                    self.take(
                        await asyncio.create_task(self.async_client.chat.completions.create(**self.request))
                    )


def in_threads(people, rng):
    threads = [threading.Thread(target=person.converse) for person in people]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def in_pool_jobs(people, rng):
    with ThreadPoolExecutor(3) as pool:
        while waiting := [person for person in people if not person.is_done]:
            list(pool.map(Person.step, rng.sample(waiting, len(waiting))))


def on_one_thread(people, rng):
    while waiting := [person for person in people if not person.is_done]:
        rng.choice(waiting).step()


def in_tasks(people, rng):
    async def everyone():
        await asyncio.gather(*[person.converse_async() for person in people])

    asyncio.run(everyone())


RULES = "Be brief, and cite what you found. " * 10
TEACHING = "To look something up, write Action: search[words]. Your own file is at Action: search[file]."
TEMPLATES = {
    "a time": lambda name, minute: f"{RULES}\nLocal time: 09:{minute:02}.",
    "a name": lambda name, minute: f"{RULES}You are helping {name}.",
    "a name and a clock": lambda name, minute: f"{RULES}\nFor {name}, at 09:{minute:02}.",
}
NAMES = ["Ana", "Bo", "Cy", "Dee", "Eli", "Fay"]


def templated_steps(number, template, style, first_reply):
    """One person's loop, a request at a time. The template holds their first reply's every word."""
    name, scratchpad, history = NAMES[number], "", []
    replies = [first_reply.format(name=name), f"Action: search[{name} again]", f"Final Answer: For {name}."]
    client = Model(*replies).client()
    for step in range(STEPS):
        system = TEMPLATES[template](name, number + step * ("clock" in template))
        messages = [
            *opening(f"{TEACHING}\nQuestion: search the file of {name}.{scratchpad}", system),
            *history,
        ]
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, seed=number)
        message, result = reply.choices[0].message, f"Observation: card of {number}"
        if style == "growing":
            scratchpad += f"\n{message.content}\n{result}"
        else:
            history += [message, {"role": "user", "content": result}]
        yield


@pytest.mark.parametrize("provider", ["default"])
@pytest.mark.parametrize("style", ["text", "growing"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_users_of_one_template_never_mix(traced, template, style):
    rng, rounds = random.Random(1), 0
    for first_reply in ("Action: search[file]", "Thought: {name} asks.\nAction: search[file]"):
        for take_step in (next, lambda steps: contextvars.Context().run(next, steps)):
            people = [templated_steps(number, template, style, first_reply) for number in range(len(NAMES))]
            for person in rng.sample(people * STEPS, len(people) * STEPS):
                take_step(person)
            rounds += 1

    runs = traced.final_spans().runs
    assert len(runs) == rounds * len(NAMES)
    for run in runs:
        found = [whose(span) for turn in run.children for span in (*turn.children, turn)]
        number, *others = set().union(*found)
        assert not others, found
        assert (run["react.run.turns"], run["react.answer"]) == (STEPS, f"For {NAMES[number]}.")


def whose(span):
    """The numbers of the people whose data a span holds."""
    texts = [span.get(name, "") for name in ("gen_ai.tool.call.result", "react.observation.text")]
    found = {int(text.removeprefix("card of ")) for text in texts if text.startswith("card of ")}
    return found | ({span["gen_ai.request.seed"]} if "gen_ai.request.seed" in span else set())


@pytest.mark.parametrize("style", ["native", "text", "growing"])
@pytest.mark.parametrize(
    "declared", [("user_id",), ("conversation_id",), ()], ids=["user", "chat", "nothing"]
)
@pytest.mark.parametrize("interleave", [in_threads, in_pool_jobs, on_one_thread, in_tasks])
def test_alike_users_never_mix(traced, provider, interleave, declared, style):
    turnspan.instrument(guard=Guard(enforce_permissions=True, on_block="return"))
    seed = len(provider)  # another for each kind of provider
    # On one thread, with nothing declared, the same opening straight after a failure is all that a retry is.
    failing_from = int(interleave is on_one_thread and not declared)
    people = [Person(number, style, declared, seed, failing_from=failing_from) for number in range(USERS)]
    interleave(people, random.Random(seed))

    spans = traced.final_spans()
    assert [person.refunds for person in people] == [(STEPS - 1) * (number % 2) for number in range(USERS)]
    for run in spans.runs:
        inside = [span for span in spans if span.get("react.run.id") == run["react.run.id"]]
        granted = {
            tuple(span["react.permissions.granted"]) for span in inside if "react.permissions.granted" in span
        }
        numbers = set().union(*map(whose, inside))
        if interleave is on_one_thread and not declared and all(number % 2 == 0 for number in numbers):
            # These are refused alike, so nothing at all tells their runs apart, and no data is theirs.
            assert granted == {("read",)}
            continue
        assert len(numbers) == 1, [(span.name, whose(span)) for span in inside]
        (number,) = numbers
        assert granted == {("refund",) if number % 2 else ("read",)}
        if declared:
            assert run["user.id" if "user_id" in declared else "gen_ai.conversation.id"].endswith(
                f" {number}"
            )
            assert (run["react.run.turns"], run["react.run.outcome"]) == (STEPS, "final")
    assert len(spans.runs) == USERS or not declared


@turnspan.tool(requires=["profile:read"])
def load_profile(user):
    return f"profile of {user}"


def leave_a_run_open(**identity):
    with turnspan.context(permissions=["profile:read"], **identity):
        ask(Model(call("load_profile", user="me")).client(), "Who am I?", tools=[LOOKUP])


@pytest.mark.parametrize(
    ("alice", "bob"),
    [({"user_id": "alice"}, {"user_id": "bob"}), ({"user_id": "alice"}, {}), ({}, {})],
    ids=["both declared", "one declared", "neither"],
)
def test_a_run_left_open_on_a_thread_lends_nothing(traced, alice, bob):
    turnspan.instrument(guard=Guard(enforce_permissions=True))
    leave_a_run_open(**alice)
    with turnspan.context(**bob), pytest.raises(Blocked):
        load_profile("bob")

    (tool,) = traced.final_spans().tools
    assert tool.parent is None


def test_inference_grants_nothing_even_to_the_call_that_was_asked_for(traced):
    turnspan.instrument(guard=Guard(enforce_permissions=True))
    leave_a_run_open()

    with pytest.raises(Blocked):
        load_profile("me")


def test_what_is_recorded_by_hand_stays_out_of_another_users_run(traced, caplog):
    leave_a_run_open(user_id="alice")
    with turnspan.context(user_id="bob"):
        turnspan.current_turn().thought("Bob's thought")
        turnspan.score("solved", True)

    spans = traced.final_spans()
    assert "react.thought" not in spans.turns[0]
    assert "react.score.solved" not in spans.runs[0]


@pytest.mark.parametrize("by", ["history", "response id"])
def test_a_follow_up_does_not_join_another_users_conversation(traced, by):
    client, messages = Model("Hello.", "Goodbye.").client(), opening()
    with turnspan.context(user_id="alice"):
        first = client.responses.create(model="gpt-4o", input=messages)
    more = {"input": [*messages, *first.output, {"role": "user", "content": "Bye."}]}
    with turnspan.context(user_id="bob"):
        client.responses.create(
            model="gpt-4o",
            **(more if by == "history" else {"input": "Bye.", "previous_response_id": first.id}),
        )

    assert len({run["gen_ai.conversation.id"] for run in traced.spans().runs}) == 2


def test_a_longer_question_is_not_a_grown_prompt(traced):
    client = Model(decide=lambda _: "Action: search[orders]").client()
    for question in ("Where is order 1", "Where is order 12", "Where is order 12 of May"):
        ask(client, question)

    assert [run["react.run.turns"] for run in traced.final_spans().runs] == [1, 1, 1]


def test_the_same_greeting_under_another_name_is_another_conversation(traced):
    client = Model(decide=lambda _: "Hello. How can I help?").client()
    chats = [opening("Hi", f"You are helping {name}.") for name in NAMES[:3]]
    for _ in range(2):
        for number, messages in enumerate(chats):
            reply = client.chat.completions.create(model="gpt-4o", messages=messages, seed=number)
            messages += [reply.choices[0].message, {"role": "user", "content": "Is my result back?"}]

    runs = traced.spans().runs
    found = {(run["gen_ai.conversation.id"], *whose(run.children[0].children[0])) for run in runs}
    assert len(found) == len({conversation for conversation, _ in found}) == 3


def test_a_thread_that_has_served_two_identical_conversations_does_not_choose_between_them(traced):
    client, chats = Model(decide=lambda _: "Hello. How can I help?").client(), [opening("Hi"), opening("Hi")]
    for messages in chats:
        reply = client.chat.completions.create(model="gpt-4o", messages=messages)
        messages += [reply.choices[0].message, {"role": "user", "content": "Is my result back?"}]
    client.chat.completions.create(model="gpt-4o", messages=chats[0])

    assert len({run["gen_ai.conversation.id"] for run in traced.spans().runs}) == 3


@pytest.mark.parametrize(
    ("second_name", "is_same_call", "runs"), [("Ana", True, 1), ("Bo", True, 2), ("Ana", False, 2)]
)
def test_a_failed_opening_is_retried_only_unchanged_and_by_the_same_call(
    traced, second_name, is_same_call, runs
):
    client = Model(Raw({}, 500), "Hello.").client()

    def application(environ, start_response):
        for name in environ["names"]:
            with contextlib.suppress(openai.InternalServerError):
                client.chat.completions.create(model="gpt-4o", messages=opening("Hi", f"Help {name}."))
        start_response("200 OK", [])
        return []

    for names in [["Ana", second_name]] if is_same_call else [["Ana"], [second_name]]:
        environ = {"SERVER_PROTOCOL": "HTTP/1.0", "names": names}
        SimpleHandler(io.BytesIO(), io.BytesIO(), io.StringIO(), environ).run(application)

    assert len(traced.final_spans().runs) == runs


def test_a_history_begun_in_another_process_does_not_join_a_run_with_the_same_opening(traced):
    client = Model(Say(calls=[("call_a", "lookup", {"order": "7"})]), "Done.").client()
    theirs = {
        "id": "call_b",
        "type": "function",
        "function": {"name": "lookup", "arguments": '{"order": "7"}'},
    }
    history = [
        {"role": "assistant", "tool_calls": [theirs]},
        {"role": "tool", "tool_call_id": "call_b", "content": "x"},
    ]
    for messages in (opening(), opening() + history):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(client.chat.completions.create, model="gpt-4o", messages=messages).result()

    assert [turn.get("react.observation.text") for turn in traced.final_spans().turns] == [None, None]


def test_runs_that_fit_alike_are_told_apart_by_their_traces(traced):
    tracer = trace.get_tracer("web", tracer_provider=traced.tracer_provider)
    people = [Person(number * 2, "native", (), seed=1, failing_from=1) for number in range(4)]
    requests = [tracer.start_span("POST /chat") for _ in people]
    while waiting := [pair for pair in zip(people, requests, strict=True) if not pair[0].is_done]:
        for person, request in waiting:
            with trace.use_span(request):
                person.step()

    runs = traced.spans().runs
    assert [run["react.run.turns"] for run in runs] == [STEPS] * 4
    assert [{turn.children[0]["gen_ai.request.seed"] for turn in run.children} for run in runs] == [
        {person.number} for person in people
    ]


def test_a_loop_that_is_split_for_doubt_keeps_its_budget(traced):
    turnspan.instrument(guard=Guard(max_turns=3))
    model = Model(decide=lambda _: Say(calls=[("call_1", "lookup", {"order": "7"})]))
    client, histories = model.client(), [opening(), opening()]

    def step(messages):
        reply = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
        messages += [reply, {"role": "tool", "tool_call_id": "call_1", "content": "the same"}]

    with ThreadPoolExecutor(1) as pool, pytest.raises(Blocked, match="turn 3"):
        for messages in histories * 10:
            pool.submit(step, messages).result()
    assert len(model.requests) == 6


@pytest.mark.parametrize("alice_has_left", [False, True])
def test_a_worker_started_in_one_users_run_serves_the_next_afresh(traced, alice_has_left):
    jobs, outcomes = queue.Queue(), []

    def serve():
        with turnspan.context(user_id=jobs.get()):
            native_loop(Model("Hello, Bob.").client())
            try:
                outcomes.append(load_profile("bob"))
            except Blocked:
                outcomes.append("refused")

    worker = threading.Thread(target=serve)

    def let_bob_in():
        jobs.put("bob")
        worker.join()

    @turnspan.agent(permissions=["profile:read"], guard=Guard(enforce_permissions=True))
    def for_alice():
        worker.start()
        return None if alice_has_left else let_bob_in()

    with turnspan.context(user_id="alice", conversation_id="a", permissions=["profile:read"]):
        for_alice()
    if alice_has_left:
        let_bob_in()

    spans = traced.spans()
    alice, bob = sorted(spans.runs, key=lambda run: run["user.id"])
    assert outcomes == ["refused"]
    assert (alice.children, bob.parent, spans.tools[0].parent) == ([], None, None)
    assert bob["gen_ai.conversation.id"] != "a"


def test_a_block_for_another_user_inside_an_agent_is_a_run_of_its_own(traced):
    @turnspan.agent(guard=Guard(max_turns=2))
    def supervise():
        with turnspan.context(user_id="bob"):
            native_loop(Model(decide=lambda _: call("lookup", order="7")).client())

    with turnspan.context(user_id="alice"), pytest.raises(Blocked, match="turn 2"):
        supervise()

    alice, bob = traced.final_spans().runs
    assert (alice["user.id"], alice["react.run.turns"]) == ("alice", 0)
    assert (bob["user.id"], bob["react.run.parent_id"]) == ("bob", alice["react.run.id"])
