"""The runs in the messages of one connection of the Claude Agent SDK.

A reply comes as several messages with one id, and its first tool may end before its last block has come. So
a model call is finished only when the next begins, with the time of its last block.
"""

import asyncio
import contextvars
import time
from collections import Counter, deque
from dataclasses import dataclass, replace
from typing import Any

from turnspan._base.errors import Blocked
from turnspan._checks.specs import ToolSpec
from turnspan._checks.tool_names import without_namespace
from turnspan._model.records import Server, Usage, frozen
from turnspan._read.failures.exceptions import TOOL_ERROR
from turnspan._read.formats import anthropic_messages
from turnspan._read.formats.usage import anthropic_usage
from turnspan._read.formats.wire import Body, dicts, mapping, string
from turnspan._record.pricing import price_call
from turnspan._runs import scope
from turnspan._runs.budgets import note_unenforced, over_budget
from turnspan._runs.enforcing.enforcement import Check, admit_answer, admit_tool, enforce_async
from turnspan._runs.model_call import ModelCall, add_unseen_call, begin_loop_call, unread
from turnspan._runs.run import Run
from turnspan._runs.tool_call import ToolCall
from turnspan._wrap.declared import AgentFacts, DeclaredAgent, FrameworkPatches
from turnspan._wrap.tool_calls import ToolHooks

_SERVER = Server("anthropic")
_ELSEWHERE = "the Claude Agent SDK's tools run in another program"
_TOOL_RULES = ("allow", "enforce_permissions", "rate_limit", "max_failures", "rules", "approve")


class ResultError(Exception):
    """A query whose result is an error."""


class ApprovalRequired(Exception):
    """A query that stopped because a hook deferred a tool. Its name makes the outcome `paused`."""


class _ToolCall(ToolCall):
    """A call that rules and wrappers may know as `refund`, though the model says `mcp__shop__refund`."""

    def adopt(self, spec: ToolSpec) -> None:
        self.aliases.add(without_namespace(self.name))
        super().adopt(spec)

    def hands_over_to(self, spec: ToolSpec) -> bool:
        return super().hands_over_to(spec) or (spec is not self.spec and self.name.endswith(f"__{spec.name}"))


class _EveryTool:
    """The tools that the hook stands before. A check of the reply would come after they have run."""

    def __contains__(self, name: object) -> bool:
        return True


@dataclass
class _Asked:
    """A tool that a reply asks for. Its span begins at the last sign that it had yet to run."""

    loop: "_Loop"
    block: Body
    start: int
    call: ToolCall | None = None
    is_in_handler: bool = False

    def begun(self) -> ToolCall:
        if self.call is None:
            run, name, given = self.loop.run, self.block["name"], frozen(self.block.get("input"))
            spec, turn, call_id = ToolSpec(name), run.state.turn, self.block["id"]
            self.call = _ToolCall(run, turn, None, spec, name, given, run.principal, self.start, call_id)
        return self.call


class _Loop:
    """One agent's work on one prompt."""

    def __init__(self, session: "Session", agent: DeclaredAgent, prompt: Any, setup: Body) -> None:
        self.session, self.agent, self.run = session, agent, agent.started()
        self.setup = setup  # its model, system prompt and tools
        agent.guarded_tools = _EveryTool()
        if self.run.answers_for is self.run:
            self.run.answers_for = None  # its answer is checked in the result, and not in each reply
        self.unsent: list[Body] = [] if prompt is None else [{"role": "user", "content": frozen(prompt)}]
        self.reply: Body = {}
        self.call: ModelCall | None = None
        self.asked_at = self.replied_at = time.time_ns()
        self.counted = Counter[str]()

    def add(self, message: Body) -> None:
        """Take a part of a reply. Raises `Blocked` if it begins one that a budget has no room for."""
        if (
            not self.reply
            or message.get("id") != self.reply.get("id")
            or (self.unsent and not message.get("id"))
        ):
            self._begin(message)
        blocks = frozen(dicts(message.get("content")))
        self.reply["content"] += blocks
        self.update(message)
        for block in blocks:
            if block.get("type") == "tool_use":
                self.session.tools.setdefault(block["id"], _Asked(self, block, self.replied_at))

    def update(self, news: Body) -> None:
        """Take the counts and the ending of the reply. Each part repeats them, so they are not summed."""
        self.replied_at, usage = time.time_ns(), self.reply["usage"]
        for key, value in mapping(news.get("usage")).items():
            usage[key] = max(value, usage.get(key) or 0) if type(value) is int else value or usage.get(key)
        self.reply |= {key: news[key] for key in ("stop_reason", "error") if news.get(key)}

    def _begin(self, message: Body) -> None:
        previous, run = self.reply.get("id") or "unknown", self.run
        self.finish_call()
        model = None if message.get("error") else string(message.get("model"))
        self.setup["model"] = model = model or self.setup.get("model")
        request = anthropic_messages.FORMAT.read_request("", {**self.setup, "messages": self.unsent}, _SERVER)
        request.previous_response_id = previous if run.state.turn_count else None
        self.reply, self.unsent = {"id": message.get("id"), "model": model, "content": [], "usage": {}}, []
        self.call = begin_loop_call(self.session.patches.runtime.runs, run, request, None, self.asked_at)

    def finish_call(self, error: BaseException | None = None, most_usd: float | None = None) -> None:
        """End the model call that is open, at a cost of no more than `most_usd`."""
        if (call := self.call) is None:
            return
        for asked in self.waiting():
            asked.begun()
        self.call, self.asked_at = None, max(self.asked_at, self.replied_at)
        reply, run = anthropic_messages.read_reply(self.reply), self.run
        usd = price_call(reply.usage, (reply.model,), _SERVER, run.settings.prices)[0].cost
        if usd is not None and most_usd is not None and usd > most_usd:
            reply.usage.cost = usd = most_usd
        if not self.reply.get("stop_reason"):
            why = "the Claude Agent SDK counts a reply's output in time only with include_partial_messages"
            note_unenforced(run.principal.guards, ("max_tokens", "max_cost_usd"), why)
        for counted in (self.counted, self.session.counted):
            counted.update(_counts(replace(reply.usage, cost=usd)))
        is_cut = error is not None and not (self.reply["content"] or self.reply.get("stop_reason"))
        call.finish(reply, partial=is_cut, at=self.replied_at)
        if isinstance(call.refusal, Blocked):
            self.session.refusal = self.session.refusal or call.refusal

    def waiting(self) -> list[_Asked]:
        return [asked for asked in self.session.tools.values() if asked.loop is self]

    def over_budget(self) -> Blocked | None:
        """The refusal of its next model call, as far as that is known while the last one is open."""
        run = self.run
        return over_budget(run.principal.guards, run.answers_to, 1, 0, takes_over=run.takes_over)

    def end(self, answer: Any, error: BaseException | None) -> None:
        self.finish_call(error)
        for asked in self.waiting():
            stop = error if isinstance(error, ApprovalRequired) else asyncio.CancelledError()
            self.session.end_loop(asked.block["id"], None, stop)
            self.session.tools.pop(asked.block["id"]).begun().fail(stop)
        self.agent.end(answer, error)


class Session:
    """Turns messages into runs: one for each result, and one inside it for each sub-agent."""

    def __init__(self, patches: FrameworkPatches, options: Any) -> None:
        self.patches, self.is_hooked = patches, False
        self.refusal: Blocked | None = None  # of the query under way
        self.tools: dict[str, _Asked] = {}  # by call id, until their results come
        self.counted = Counter[str]()  # what the replies since the last result came to
        self._loops: dict[str | None, _Loop] = {}  # by the id of the tool call that began each
        self._prompts: deque[tuple[Any, contextvars.Context]] = deque()
        self._sender = contextvars.copy_context()
        self._setup = {"model": options.model, "system": string(options.system_prompt)}
        # The totals of the last result. Those of a resumed session may start from what it spent before.
        self._totals = None if options.resume or options.continue_conversation else Counter[str]()

    def on_fault(self, _: Exception) -> None:
        """A message could not be read. Under a guard, the query must then stop."""
        if self.is_hooked:
            self.refusal = self.refusal or unread("a message of the Claude Agent SDK")

    def on_sent(self, message: Body) -> Blocked | None:
        """Take what the SDK is about to write. Returns the refusal of a prompt."""
        if message.get("type") != "user":
            return None
        self._prompts.append((mapping(message.get("message")).get("content"), contextvars.copy_context()))
        if None not in self._loops and (refusal := self._loop().over_budget()) is not None:
            self.end_loop(None, None, refusal)
            return refusal
        return None

    async def on_received(self, message: Body) -> None:
        """Take a message from the loop's program."""
        kind, parent = message.get("type"), message.get("parent_tool_use_id")
        if kind in ("assistant", "stream_event") and self.refusal is None:
            try:
                self._on_reply(self._loop(parent, message), message)
            except Blocked as refusal:
                self.refusal = refusal
        elif kind == "user":
            for block in dicts(mapping(message.get("message")).get("content")):
                if block.get("tool_use_id") in self.tools:
                    self._on_tool_result(block, mapping(message.get("tool_use_result")))
        elif kind == "result":
            await self._on_result(self._loop(None, message), message)
        elif kind == "system":
            self._on_notice(message)
        elif kind == "conversation_reset":
            self._totals = Counter()
        elif kind == "control_request":
            request = mapping(message.get("request"))
            event = mapping(request.get("input")).get("hook_event_name", request.get("subtype"))
            if (asked := self.tools.get(request.get("tool_use_id", ""))) and event in (
                "PreToolUse",
                "can_use_tool",
            ):
                asked.start = time.time_ns()

    def _loop(self, parent: str | None = None, message: Body | None = None) -> _Loop:
        """The loop that a message belongs to, which begins here if need be."""
        if parent not in self._loops:
            self._loops[parent] = self._begin_query() if parent is None else self._begin_sub_agent(parent)
        if message is not None and (session_id := string(message.get("session_id"))):
            self._loops[parent].run.writer.join_conversation(session_id)
        return self._loops[parent]

    def _begin_query(self) -> _Loop:
        # A background task's news starts a query with no prompt.
        prompt, self._sender = self._prompts.popleft() if self._prompts else (None, self._sender)
        loop = self._sender.copy().run(
            lambda: _Loop(
                self, DeclaredAgent(self.patches, AgentFacts(None, key=object())), prompt, self._setup
            )
        )
        guards = loop.run.principal.guards
        note_unenforced(guards, ("tool_timeout", "validate_arguments"), _ELSEWHERE)
        if not self.is_hooked:
            note_unenforced(guards, _TOOL_RULES, "the client connected outside the guarded run")
        return loop

    def _begin_sub_agent(self, call_id: str) -> _Loop:
        asked = self.tools.get(call_id)  # None for one that goes on after it was thought to have ended
        caller, given = (self._loop(), {}) if asked is None else (asked.loop, mapping(asked.block["input"]))
        facts = AgentFacts(string(given.get("subagent_type")) or "general-purpose", key=object())
        inside = caller.agent.scope._replace(tool=None if asked is None else asked.begun())
        agent = DeclaredAgent(self.patches, facts, inside, outer=caller.run.writer.span.context)
        return _Loop(self, agent, given.get("prompt"), {})

    def end_loop(self, key: str | None, answer: Any, error: BaseException | None) -> None:
        """End the query's loop, or with a call's id the sub-agent that it began, if there is one."""
        if (loop := self._loops.pop(key, None)) is not None:
            loop.end(answer, error)

    def close(self, error: BaseException | None) -> None:
        """End whatever is under way, since no more messages will come."""
        for key in reversed(list(self._loops)):
            self.end_loop(key, None, self.refusal or error or asyncio.CancelledError())

    def _on_reply(self, loop: _Loop, message: Body) -> None:
        event = mapping(message.get("event"))
        if message["type"] == "assistant":
            body = message["message"]
            error = message.get("error") and {"type": message["error"], "message": _text(body.get("content"))}
            loop.add({**body, "error": error})
        elif event.get("type") == "message_start":
            loop.add(mapping(event.get("message")))
            if loop.call is not None:
                loop.call.first_chunk_at = loop.replied_at
        elif event.get("type") == "message_delta" and loop.reply:
            loop.update({**mapping(event.get("delta")), "usage": event.get("usage")})

    def _on_tool_result(self, block: Body, details: Body) -> None:
        asked, failed = self.tools[call_id := block["tool_use_id"]], bool(block.get("is_error"))
        call, loop, text = asked.begun(), asked.loop, _text(block.get("content"))
        if details.get("isAsync") or (
            "subagent_type" in call.arguments and call.arguments.get("run_in_background")
        ):
            if not failed:
                self._loop(call_id)  # it outlives its tool's call
        else:
            self._end_sub_agent(call_id, text, details, ResultError(text) if failed else None)
        if not (call.admitted or call.ended or failed):
            note_unenforced(call.principal.guards, _TOOL_RULES, "a tool ran and its hook was not called")
        call.inner_error = call.inner_error or (TOOL_ERROR if failed else None)
        call.finish(text)
        del self.tools[call_id]
        loop.unsent.append({"role": "user", "content": [frozen(block)]})
        loop.asked_at = time.time_ns()
        if loop.run.principal.guards and not loop.waiting():
            self.refusal = self.refusal or loop.over_budget()

    def _end_sub_agent(self, call_id: str, text: str, details: Body, error: BaseException | None) -> None:
        if call_id not in self._loops and "agentId" not in details:
            return
        loop, answer = self._loop(call_id), _text(details["content"]) if "content" in details else text
        if error is None and self.refusal is None and (loop.unsent or not loop.reply):
            # By default a sub-agent's last reply comes only as its tool's result.
            last = {"content": [{"type": "text", "text": answer}], "usage": details.get("usage")}
            try:
                loop.add({**last, "stop_reason": "end_turn"})
            except Blocked as refusal:
                self.refusal = refusal
        self.end_loop(call_id, answer, self.refusal or error)

    def _on_notice(self, message: Body) -> None:
        subtype, call_id, status = message.get("subtype"), message.get("tool_use_id"), message.get("status")
        if subtype == "init":
            tools = [{"name": name} for name in message.get("tools") or ()]
            self._setup |= {"model": message.get("model"), "tools": tools}
            if self._prompts or None in self._loops:
                self._loop(None, message)
        elif subtype == "session_state_changed" and message.get("state") == "idle":
            self._prompts.clear()  # they were taken into a query that was under way
        elif subtype == "task_notification" and call_id is not None and call_id not in self.tools:
            text = string(message.get("summary")) or ""
            errors = {"completed": None, "failed": ResultError(text)}
            self._end_sub_agent(call_id, text, {}, errors.get(str(status), asyncio.CancelledError()))

    async def _on_result(self, loop: _Loop, result: Body) -> None:
        error, structured = self.refusal or _error_of(result), result.get("structured_output")
        answer = result.get("result") if structured is None else structured
        self._settle_bill(loop, result, error)
        if error is None and loop.run.principal.guards and not loop.agent.declared.is_borrowed:
            error = self.refusal = await _refusal(loop.run, admit_answer(loop.run, answer))
        self.end_loop(None, answer or None, error)

    def _settle_bill(self, loop: _Loop, result: Body, error: BaseException | None) -> None:
        """Count what the result has and no reply showed: most output tokens, and the calls of helpers."""
        by_model, earlier = dicts(list(mapping(result.get("modelUsage")).values())), self._totals
        self._totals = totals = _counts(Usage(cost=result.get("total_cost_usd")))
        for each in by_model:
            read, written = each.get("cacheReadInputTokens", 0), each.get("cacheCreationInputTokens", 0)
            totals.update(
                _counts(
                    Usage(
                        each.get("inputTokens", 0) + read + written, each.get("outputTokens"), read, written
                    )
                )
            )
        # These totals run on through a connection's queries. `usage` is one query's, without its sub-agents.
        if earlier is not None and not totals["cost"]:
            self._totals = earlier | totals
        due = totals - earlier if earlier is not None and totals["cost"] >= earlier["cost"] else totals
        is_priced = earlier is not None and bool(totals["cost"])
        loop.finish_call(error, max(due["cost"] - self.counted["cost"], 0) / 1e12 if is_priced else None)
        rest, self.counted = due - self.counted, Counter()
        usd = rest["cost"] / 1e12 if is_priced else None
        if not (by_model and is_priced):
            rest = _counts(anthropic_usage(result)) - loop.counted
        if usd or rest["input"] or rest["output"]:
            usage = Usage(rest["input"], rest["output"], rest["cache_read"], rest["cache_write"], cost=usd)
            add_unseen_call(loop.run, None, usage, None)

    async def reason_to_refuse(self, call_id: str, asked: Body) -> str | None:
        """Ask the guards about a tool that is about to run."""
        if self.refusal is not None:
            return self.refusal.reason
        if call_id not in self.tools:
            block = {"id": call_id, "name": asked["tool_name"], "input": asked["tool_input"]}
            self.tools[call_id] = _Asked(self._loop(), block, time.time_ns())
        call = self.tools[call_id].begun()
        if (refusal := await _refusal(call.run, admit_tool(call, asked["tool_input"]))) is None:
            return None
        reason = f"Error: the call was refused: {refusal.reason}."
        goes_on = all(guard.on_block == "return" for guard in call.guards)
        call.refuse(refusal, reason if goes_on else None)
        self.refusal = self.refusal or (None if goes_on else refusal)
        return reason

    def inside_tool(self, name: str, arguments: Any) -> ToolHooks | None:
        """The call that an in-process tool is about to carry out."""
        named = [
            a for a in self.tools.values() if a.block["name"].endswith(f"__{name}") and not a.is_in_handler
        ]
        if not named:
            return None
        asked = next((each for each in named if each.block.get("input") == arguments), named[0])
        asked.start, asked.is_in_handler = time.time_ns(), True
        return ToolHooks(
            self.patches.runtime, asked.begun(), arguments, scope.Scope(asked.loop.run.principal)
        )


async def _refusal(run: Run, check: Check) -> Blocked | None:
    # A guard's callback may call a model, which is no step of this run.
    with scope.Activation(scope.Scope(run.principal.for_answer_check()), run.writer.span.context):
        try:
            await enforce_async(check)
        except Blocked as refusal:
            return refusal
    return None


def _error_of(result: Body) -> BaseException | None:
    if str(result.get("terminal_reason")).startswith("aborted"):
        return asyncio.CancelledError()
    if result.get("is_error") or str(result.get("subtype")).startswith("error"):
        said = "; ".join(map(str, result.get("errors") or ()))
        return ResultError(said or result.get("result") or result.get("subtype"))
    return ApprovalRequired() if result.get("deferred_tool_use") else None


def _counts(usage: Usage) -> Counter[str]:
    """A usage in whole numbers, which can be added and subtracted exactly. Cost is in 1e-12 USD."""
    counts = Counter(
        {key: getattr(usage, key) or 0 for key in ("input", "output", "cache_read", "cache_write")}
    )
    counts["cost"] = round((usage.cost or 0) * 1e12)
    return counts


def _text(content: Any) -> str:
    if type(content) is str:
        return content
    return "\n".join(string(block.get("text")) or f"[{block.get('type')}]" for block in dicts(content))
