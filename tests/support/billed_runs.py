"""Seeded agent runs on the billing model: healthy ones, and ones with a planted cause of a cache miss."""

import argparse
import functools
import inspect
import json
import random
from dataclasses import dataclass
from pydoc_data.topics import topics

import anthropic

import turnspan
from support.billing_model import BillingModel, Reply
from support.profiles import jumping_clock, profile_of

PROSE = " ".join(" ".join(topics.values()).split())
CODE = inspect.getsource(argparse)
CHINESE = (
    "订单已经从上海仓库发出，预计三天后送达。如果包装破损，请在七日内联系客服办理退货。"
    "节假日期间配送可能延迟，敬请谅解。"
)
CAUSES = ("model", "tools", "system", "history", "settings", "expired", "not_requested", "unknown")
PLANTED_TURN, COMPACTED_TURN = 5, 8
OTHER_MODEL = {"gpt-5": "gpt-5-mini", "claude-sonnet-4-5": "claude-haiku-4-5"}


def excerpt(rng, text, least, most):
    start = rng.randrange(len(text) - most)
    return text[start : start + rng.randint(least, most)].strip()


def orders(rng):
    rows = range(rng.randint(4, 30))
    return json.dumps([{"id": f"{rng.getrandbits(48):x}", "total": rng.randrange(10**5) / 100} for _ in rows])


def log(rng):
    lines = (
        f"09:{at % 60:02} GET /orders/{rng.randrange(10**6)} 200 {rng.randrange(900)}ms" for at in range(900)
    )
    return "\n".join(lines)


RESULTS = {
    "fetch_page": lambda rng: excerpt(rng, PROSE, 1500, 8000),
    "list_orders": orders,
    "read_file": lambda rng: excerpt(rng, CODE, 800, 5000),
    "search_chinese": lambda rng: "".join(excerpt(rng, CHINESE, 8, 30) for _ in range(rng.randint(8, 30))),
    "ping": lambda rng: rng.choice(["ok", "up", "3 ms"]),
    "download_log": log,
}
TINY = "ping"


@dataclass(frozen=True)
class Case:
    api: str = "chat"  # or "text", "responses", "stored" (the server keeps the history) or "anthropic"
    calls_at_once: int = 1
    reasons: bool = False
    returns_reasoning: bool = True
    compaction: str | None = None  # "clear", "summary" or "window"
    cause: str | None = None
    content: str | None = None
    is_declared: bool = True


HEALTHY = {
    "Chat Completions": Case(),
    "Chat Completions, inferred run": Case(is_declared=False),
    "Responses": Case("responses"),
    "Anthropic": Case("anthropic"),
    "server-side history": Case("stored"),
    "content=none, Chat Completions": Case(content="none"),
    "content=none, Anthropic": Case("anthropic", content="none"),
    "text ReAct loop": Case("text"),
    "reasoning, Chat Completions": Case(reasons=True),
    "reasoning, Responses, sent back": Case("responses", reasons=True),
    "reasoning, Responses, left out": Case("responses", reasons=True, returns_reasoning=False),
    "reasoning, server-side history": Case("stored", reasons=True),
    "reasoning, Anthropic": Case("anthropic", reasons=True),
}
COMPACTED = {
    f"compaction by {way}, {api}": Case(api, compaction=way)
    for way in ("clear", "summary", "window")
    for api in ("chat", "anthropic")
}
PARALLEL = {f"three calls at once, {api}": Case(api, calls_at_once=3) for api in ("chat", "anthropic")}
# OpenAI's cache needs no asking, and a history on the server cannot be edited.
PLANTED = {
    f"{cause}, {api}": Case(api, cause=cause)
    for cause in CAUSES
    for api in ("chat", "responses", "stored", "anthropic")
    if (cause != "not_requested" or api == "anthropic") and (cause, api) != ("history", "stored")
}


def script(rng, case):
    """Each tool is called twice, in a random order, and then the model answers."""
    order = [*rng.sample(list(RESULTS), len(RESULTS)), *rng.sample(list(RESULTS), len(RESULTS))]
    for at in [*range(0, len(order), case.calls_at_once), len(order)]:
        text = excerpt(rng, PROSE, 40, 200)
        reasoning = excerpt(rng, PROSE, 300, 4000) if case.reasons else ""
        calls = [
            (tool, {"query": excerpt(rng, PROSE, 10, 40)}) for tool in order[at : at + case.calls_at_once]
        ]
        if case.api != "text":
            yield Reply(text, tuple(calls), reasoning)
        elif calls:
            [(tool, given)] = calls
            yield Reply(f"Thought: {text}\nAction: {tool}\nAction Input: {json.dumps(given)}", action=tool)
        else:
            yield Reply(f"Thought: I know enough.\nFinal Answer: {text}")


class Agent:
    """One loop for every API. A step is a reply, in the API's own form, and the results of its calls."""

    def __init__(self, case, seed, wait):
        self.case, self.rng, self.wait = case, random.Random(seed), wait
        self.server = BillingModel(script(self.rng, case))
        self.model = "claude-sonnet-4-5" if case.api == "anthropic" else "gpt-5"
        self.system = f"You are a research agent.\nThe time is 09:00.\n{excerpt(self.rng, PROSE, 6000, 7000)}"
        self.tools = {tool: excerpt(self.rng, PROSE, 100, 300) for tool in RESULTS}
        self.questions, self.steps, self.options = [excerpt(self.rng, PROSE, 200, 600)], [], {}
        if case.api == "anthropic":
            self.client = self.server.client(anthropic.Anthropic, base_url="https://api.anthropic.com")
        else:
            self.client = self.server.client()

    def solve(self):
        ask = getattr(self, f"_ask_{self.case.api}")
        for turn in range(1, 100):
            if turn == PLANTED_TURN:
                self._plant()
            if turn >= COMPACTED_TURN:
                self._compact(turn)
            reply, calls = ask()
            if not calls:
                return
            self.steps.append((reply, {call_id: RESULTS[tool](self.rng) for call_id, tool in calls}))

    def _plant(self):
        match self.case.cause:
            case "model":
                self.model = OTHER_MODEL[self.model]
            case "tools":
                self.tools = dict(reversed(self.tools.items()))
            case "system":
                self.system = self.system.replace("09:00", "09:01")
            case "history":
                results = self.steps[0][1]
                results |= {call_id: f"(stale) {text}" for call_id, text in results.items()}
            case "settings" if self.case.api == "anthropic":
                self.options = {"tool_choice": {"type": "any"}}
            case "settings":
                self.options = {"prompt_cache_key": "another"}
            case "expired":
                self.wait(2 * 3600)
            case "unknown":
                self.server.cache.clear()

    def _compact(self, turn):
        if self.case.compaction == "window":
            del self.steps[:-5]
        elif self.case.compaction == "clear" and turn == COMPACTED_TURN:
            for _, results in self.steps[:-2]:
                results |= dict.fromkeys(results, "[cleared]")
        elif self.case.compaction == "summary" and turn == COMPACTED_TURN:
            del self.steps[:-2]
            self.questions.append(f"What happened so far: {excerpt(self.rng, PROSE, 800, 1500)}")

    def _definitions(self, schema_key):
        schema = {"type": "object", "properties": {"query": {"type": "string"}}}
        return [{"name": tool, "description": text, schema_key: schema} for tool, text in self.tools.items()]

    def _opening(self):
        return [{"role": "user", "content": question} for question in self.questions]

    def _ask_chat(self):
        messages = [{"role": "system", "content": self.system}, *self._opening()]
        for reply, results in self.steps:
            messages.append(reply)
            messages += [
                {"role": "tool", "tool_call_id": to, "content": text} for to, text in results.items()
            ]
        tools = [{"type": "function", "function": one} for one in self._definitions("parameters")]
        reply = self.client.chat.completions.create(
            model=self.model, messages=messages, tools=tools, **self.options
        ).choices[0]
        calls = reply.message.tool_calls or ()
        return reply.message.to_dict(), [(call.id, call.function.name) for call in calls]

    def _ask_text(self):
        messages = [{"role": "system", "content": self.system}, *self._opening()]
        for reply, results in self.steps:
            messages.append({"role": "assistant", "content": reply})
            messages += [{"role": "user", "content": f"Observation: {text}"} for text in results.values()]
        reply = self.client.chat.completions.create(model=self.model, messages=messages)
        text = reply.choices[0].message.content
        return text, [(tool, tool) for tool in RESULTS if f"\nAction: {tool}\n" in text]

    def _ask_responses(self):
        items = self._opening()
        for reply, results in self.steps:
            kept = (item for item in reply.output if self.case.returns_reasoning or item.type != "reasoning")
            items += [*(item.to_dict() for item in kept), *self._outputs(results)]
        return self._respond(input=items)

    def _ask_stored(self):
        if not self.steps:
            return self._respond(input=self._opening())
        reply, results = self.steps[-1]
        return self._respond(input=self._outputs(results), previous_response_id=reply.id)

    def _outputs(self, results):
        return [
            {"type": "function_call_output", "call_id": to, "output": text} for to, text in results.items()
        ]

    def _respond(self, **history):
        tools = [{"type": "function", **one} for one in self._definitions("parameters")]
        reply = self.client.responses.create(
            model=self.model, instructions=self.system, tools=tools, **history, **self.options
        )
        return reply, [(item.call_id, item.name) for item in reply.output if item.type == "function_call"]

    def _ask_anthropic(self):
        system = [{"type": "text", "text": self.system}]
        messages = [{"role": "user", "content": [{"type": "text", "text": text}]} for text in self.questions]
        for reply, results in self.steps:
            parts = [
                {"type": "tool_result", "tool_use_id": to, "content": text} for to, text in results.items()
            ]
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": parts}]
        if self.case.cause != "not_requested":
            for part in (system[-1], messages[-1]["content"][-1]):
                part["cache_control"] = {"type": "ephemeral"}
        create = functools.partial(self.client.messages.create, model=self.model, max_tokens=4096)
        reply = create(
            system=system, messages=messages, tools=self._definitions("input_schema"), **self.options
        )
        calls = [(part.id, part.name) for part in reply.content if part.type == "tool_use"]
        return [part.to_dict() for part in reply.content], calls


def play(case, seed, journal):
    """Records one run. Returns its profile, and the true tokens of each (source, tool)."""
    with jumping_clock() as wait:
        agent = Agent(case, seed, wait)
        turnspan.instrument(
            journal=journal, console=False, **({"content": case.content} if case.content else {})
        )
        (turnspan.agent("research")(agent.solve) if case.is_declared else agent.solve)()
        turnspan.uninstrument()
    return profile_of(journal), agent.server.billed


def errors(profile, billed):
    """For each source, or tool, how far the profile's tokens are from the truth, as a share of the truth."""
    found = {(row["source"], row["tool"]): row["tokens"] for row in profile["sources"]}
    return {
        tool or source: abs(found.get((source, tool), 0) / true - 1)
        for (source, tool), true in billed.items()
    }
