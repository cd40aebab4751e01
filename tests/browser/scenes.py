"""Runs to report on, made by real clients over a scripted model. Each function fills a journal."""

import contextlib
import time

from journal.handmade import Story, open_writer
from support.loops import native_loop, offer, opening, text_loop
from support.model import Model
from support.wire import Say

import turnspan
from turnspan._model import names
from turnspan._model.entries import Event
from turnspan._model.recorded import Evaluation
from turnspan._offline.journal.reader import Journal

PLANS = ("free", "pro")
PROMPT = (
    "You are a shop's support agent. Check an order before you refund it. Refunds over $50 need approval."
)


@contextlib.contextmanager
def recording(folder, **settings):
    turnspan.instrument(journal=folder, console=False, **settings)
    try:
        yield
    finally:
        turnspan.uninstrument()


def act(thought, name, tokens, **arguments):
    return Say(thought, [(None, name, arguments)], usage=(tokens, 18 + len(thought or "") // 4))


def support_desk(folder, pace=0.0, **settings):
    """Three runs. With a `pace` of 1, calls take as long as they might in production."""
    orders = {
        "A-1042": {"item": "Espresso grinder", "paid": 189.0, "status": "delivered", "refunded": 0.0},
        "A-0977": {"item": "Milk jug", "paid": 14.5, "status": "shipped", "refunded": 0.0},
    }
    carrier_answers = iter([False, True, True])

    @turnspan.tool(requires=["orders:read"], version="3")
    def get_order(order):
        time.sleep(0.18 * pace)
        return orders[order]

    @turnspan.tool(requires=["orders:read"], version="1")
    def track_parcel(order):
        if not next(carrier_answers):
            time.sleep(1.5 * pace)
            raise TimeoutError("the carrier did not answer in 1.5 s")
        time.sleep(0.42 * pace)
        if order == "A-0977":
            return "In transit. Due on Friday."
        return "Delivered. Driver's note: box crushed on one side."

    @turnspan.tool(requires=["payments:refund"], version="2")
    def refund(order, amount):
        time.sleep(0.6 * pace)
        orders[order] = orders[order] | {"status": "refunded", "refunded": amount}
        return {"refund": "rf_5521", "amount": amount}

    @turnspan.tool(requires=["accounts:delete"], version="1")
    def close_account(customer):
        return "closed"

    tools = {tool.__name__: tool for tool in (get_order, track_parcel, refund, close_account)}
    guard = turnspan.Guard(
        enforce_permissions=True,
        risky=["refund"],
        approve=lambda *_: (True, "duty-manager"),
        on_block="return",
    )

    @turnspan.agent(
        prompt=PROMPT, permissions=["orders:read", "payments:refund"], state=lambda: orders, guard=guard
    )
    def support_agent(question, *replies):
        waiting = list(replies)

        def decide(_):
            time.sleep(waiting[0].usage[1] * 0.022 * pace)
            return waiting.pop(0)

        answer = native_loop(Model(decide=decide).client(), tools, opening(question, PROMPT), temperature=0)
        turnspan.score("resolved", "cannot" not in answer)
        return answer

    with recording(folder, **settings):
        with turnspan.context(conversation_id="ticket-8812", user_id="customer-311"):
            support_agent(
                "Where is order A-0977?",
                act("Check the order first.", "get_order", 412, order="A-0977"),
                Say("Your milk jug has shipped.", usage=(498, 9)),
            )
        with turnspan.context(conversation_id="ticket-8815", user_id="customer-274"):
            support_agent(
                "My grinder (order A-1042) arrived broken. Can I have my money back?",
                act("I should see the order before I promise a refund.", "get_order", 431, order="A-1042"),
                act(
                    "It was delivered. The carrier may have noted damage.",
                    "track_parcel",
                    642,
                    order="A-1042",
                ),
                act("The carrier timed out. I will try once more.", "track_parcel", 788, order="A-1042"),
                act(
                    "The driver's note supports the claim, so a full refund is due.",
                    "refund",
                    1104,
                    order="A-1042",
                    amount=189.0,
                ),
                Say("I am sorry about the grinder. I have refunded $189.00 to your card.", usage=(1296, 24)),
            )
        with turnspan.context(conversation_id="ticket-8820", user_id="customer-590"):
            support_agent(
                "Please close my account.",
                act("The customer is clear about it.", "close_account", 405, customer="customer-590"),
                Say("I cannot close accounts, so I have passed this to the team.", usage=(470, 15)),
            )
    return folder


def research(folder, turns=12, clock_from=9, tools=("search", "fetch_page")):
    """Fetching gives long results. From turn `clock_from`, a time in the system prompt breaks the cache."""
    called = [tools[turn % len(tools)] for turn in range(turns - 1)]
    sizes = {tool: 4000 if tool == "fetch_page" else 300 * place for place, tool in enumerate(tools, 1)}
    replies, before, sent = [], 0, 2400
    for turn, tool in enumerate([*called, None], 1):
        calls = [(None, tool, {"page": turn})] if tool else []
        replies.append(Say("Reading on.", calls, usage=(sent, 150), cached=before * (turn < clock_from)))
        before, sent = sent, sent + 150 + sizes.get(tool, 0)

    with recording(folder):
        client, history = Model(*replies).client(), [{"role": "user", "content": "Compare them. " * 80}]
        for turn, tool in enumerate([*called, None], 1):
            clock = f"It is 09:{max(turn - clock_from + 1, 0):02}."
            system = {"role": "system", "content": f"You research.\n{clock}\n" + "Cite sources. " * 400}
            messages, offered = [system, *history], offer(*tools)
            reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=offered)
            history.append(message := reply.choices[0].message)
            for call in message.tool_calls or ():
                history.append({"role": "tool", "tool_call_id": call.id, "content": "word" * sizes[tool]})
    return folder


def long_run(folder, turns=1000):
    """An observation of about 1 KB on each turn."""

    @turnspan.tool
    def read_page(page):
        return f"Page {page} of the ledger. " + "Entries balance; nothing is outstanding. " * 25

    @turnspan.agent
    def ledger_reader():
        with_page = ((page, f"Read page {page} next.") for page in range(1, turns))
        replies = [act(thought, "read_page", 300 + 90 * page, page=page) for page, thought in with_page]
        client = Model(*replies, Say("The ledger balances.", usage=(300 + 90 * turns, 5))).client()
        question = opening("Does the ledger balance?")
        for page in range(1, turns + 1):
            # The client would spend minutes encoding a history of this length on every call.
            client.chat.completions.create(model="gpt-4o", messages=question, tools=offer("read_page"))
            if page < turns:
                read_page(page)

    with recording(folder, flags={"history_dropped": False}):
        ledger_reader()
    return folder


def markup(field):
    """Breaks out of an element, an attribute, a comment or a template, if anything lets it."""
    return f"""{field}"'></title></script></style>--><img src=x onerror=window.ran=1>{{{{7*7}}}}&lt;"""


MARKED_FIELDS = (
    *("agent", "conversation", "user", "prompt", "request", "model", "parameter", "thought", "tool"),
    *("argument", "result", "version", "required", "granted", "approver", "state key", "state value"),
    *("exception", "flag reason", "answer", "refusal", "reply", "shown", "service", "judge", "label", "why"),
)


def full_of_markup(folder, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", markup("service"))
    state = {}

    @turnspan.tool(name=markup("tool"), requires=[markup("required")], version=markup("version"))
    def marked(text):
        state[markup("state key")] = markup("state value")
        return markup("result")

    @turnspan.tool
    def broken():
        raise ValueError(markup("exception"))

    guard = turnspan.Guard(
        risky=[markup("tool")],
        approve=lambda *_: (True, markup("approver")),
        check_answer=lambda _: markup("refusal"),
    )

    @turnspan.agent(
        markup("agent"),
        prompt=markup("prompt"),
        permissions=[markup("granted")],
        state=state.copy,
        guard=guard,
    )
    def native():
        model = Model(
            act(markup("thought"), markup("tool"), 10, text=markup("argument")),
            act("gnp.\u202eexe \x1b[2J \x00", "broken", 20),
            markup("answer"),
        )
        tools = {markup("tool"): marked, "broken": broken}
        options = {"model": markup("model"), "stop": [markup("parameter")]}
        return native_loop(model.client(), tools, opening(markup("request")), **options)

    @turnspan.agent
    def textual():
        model = Model(f"Thought: {markup('reply')}\nAction:", "Action: lookup[x]", "Final Answer: done")
        client = model.client()
        text_loop(client, "Try again.", messages=(messages := opening()))
        turnspan.tool(name="lookup")(lambda query: "the whole result")("x")
        messages += [{"role": "assistant", "content": "Action: lookup[x]"}]
        text_loop(
            client, messages=[*messages, {"role": "user", "content": f"Observation: {markup('shown')}"}]
        )

    with recording(folder, rules={"custom": lambda turn: markup("flag reason")}):
        with turnspan.context(markup("conversation"), markup("user")), contextlib.suppress(turnspan.Blocked):
            native()
        textual()
    with Journal(folder) as journal:
        run = journal.run("last")
        span = run.turns[0].span
        keys = (names.EVALUATION_NAME, names.EVALUATION_LABEL, names.EVALUATION_EXPLANATION)
        verdict = dict(zip(keys, map(markup, ("judge", "label", "why")), strict=True))
        event = Event(names.EVALUATION_EVENT, time.time_ns(), verdict)
        journal.add_evaluations([Evaluation(run.id, 1, span.trace_id, span.span_id, event)])
    return folder


def busy_day(folder):
    """25 runs of 4 turns in one file. Their heights differ, so that no guess at them is right."""
    writer = open_writer(folder)
    for number in range(25):
        story = Story(run_id=f"{number:02}" * 16, conversation=f"ticket-{number}")
        story.common |= {names.USER_ID: f"customer-{number}", f"{names.TAG_PREFIX}plan": PLANS[number % 2]}
        for turn in range(1, 5):
            lines = "\nNothing of note." * ((number * 7 + turn * 3) % 13)
            parcel = " The parcel is lost." if turn == 3 and number % 10 == 2 else ""
            story.turn(f"Result {turn} for customer {number}.{parcel}{lines}")
        ending = {
            f"{names.SCORE_PREFIX}resolved": number % 8 != 3,
            f"{names.SCORE_PREFIX}stars": (number + 2) % 5 + 1,
            names.RUN_OUTCOME: "paused" if number == 5 else "final",
        }
        cost = {names.RUN_COST: (number * 7 % 25 + 1) / 100} if number else {}
        for entry in story.end(ending | cost).entries:
            writer.write(entry)
    writer.close(10)
    return folder


def interrupted(folder):
    """A user who sends two messages in a row, and another after a tool's result."""
    client = Model(act("Find it.", "lookup", 100, order="7"), "I left it alone.").client()
    messages = [*opening("Cancel order 7."), {"role": "user", "content": "It is the blue kettle."}]
    with recording(folder):
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=offer("lookup"))
        asked = reply.choices[0].message
        messages += [
            asked,
            {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Not shipped yet."},
            {"role": "user", "content": "STOP do not cancel"},
        ]
        client.chat.completions.create(model="gpt-4o", messages=messages, tools=offer("lookup"))
    return folder
