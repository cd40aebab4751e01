"""Entries built by hand, for the tests that need more runs, or odder ones, than a client would make."""

import json
import random
import time

from turnspan._deliver.journal.writer import JournalWriter
from turnspan._model import hashing, names
from turnspan._model.entries import Entry, SpanData
from turnspan._model.hashing import sha256

KINDS = frozenset({"thought", "action", "observation", "answer", "messages", "state"})
PROMPT = "You look up orders. Think, then act."
SECOND = 10**9
_ids = random.SystemRandom()


class Story:
    """One run. Each method adds an entry to `entries` and returns the story."""

    def __init__(self, agent="support", *, run_id=None, conversation=None, start=None, prompt=PROMPT):
        self.id = run_id or f"{_ids.getrandbits(128):032x}"
        self.common = {names.AGENT_NAME: agent, names.RUN_ID: self.id}
        if conversation:
            self.common[names.CONVERSATION_ID] = conversation
        self.prompt = prompt
        self.now = start or time.time_ns()
        self.head = hashing.chain_start(self.id)
        self.turns = 0
        self.heard = "Where is my order?"
        ids = (_ids.getrandbits(127) + 1, _ids.getrandbits(63) + 1, None)
        self.root = SpanData("run", f"invoke_agent {agent}", *ids, self.now, attributes=dict(self.common))
        self.entries = [Entry("start", self.id, [self.root])]

    def _span(self, role, name, parent, seconds, attributes, **rest):
        ids = (parent.trace_id, _ids.getrandbits(63) + 1, parent.span_id)
        end = self.now + int(seconds * SECOND)
        return SpanData(role, name, *ids, self.now, end, attributes=self.common | attributes, **rest)

    def turn(self, observation="ok", *, thought="Look it up.", tool="lookup", seconds=0.001, **more):
        """`more` may hold `attributes`, `content` and `error` for the turn span, and the tool's `result`."""
        self.turns += 1
        arguments = json.dumps({"order": self.turns})
        attributes = {
            names.OPERATION: "react",
            names.TURN_INDEX: self.turns,
            names.TURN_OUTCOME: "action",
            names.ACTION_NAME: tool,
            names.TURN_MODEL: "gpt-4o",
            names.PROMPT_HASH: sha256(self.prompt),
            names.OBSERVATION_SHA256: sha256(observation),
            names.CHAIN_PREV: self.head,
        } | more.get("attributes", {})
        content = {names.THOUGHT: thought, names.ACTION_INPUT: arguments, names.OBSERVATION: observation}
        turn = self._span("turn", f"turn {tool}", self.root, seconds, attributes, error=more.get("error"))
        turn.content = content | more.get("content", {})
        if self.turns == 1:
            turn.evidence = {"prompt": self.prompt}
        self.head = turn.attributes[names.CHAIN_HASH] = hashing.chain_link(turn)
        chat = self._span("chat", "chat gpt-4o", turn, seconds / 2, {names.REQUEST_MODEL: "gpt-4o"})
        sent = {"role": "user", "parts": [{"type": "text", "content": f"Observation: {self.heard}"}]}
        chat.content = {names.INPUT_MESSAGES: [sent]}
        chat.evidence = {"api": "chat", "reply": {"choices": [{"message": {"content": thought}}]}}
        call = self._span("tool", f"execute_tool {tool}", turn, seconds, {names.TOOL_NAME: tool})
        call.content = {names.TOOL_ARGUMENTS: arguments, names.TOOL_RESULT: observation}
        call.evidence = {"result": more.get("result", "text")}
        self.heard, self.now = observation, turn.end
        self.entries.append(Entry("turn", self.id, [turn, chat, call]))
        return self

    def end(self, attributes=None):
        root = self.root
        totals = {names.RUN_TURNS: self.turns, names.RUN_OUTCOME: "final"}
        if self.turns:
            totals |= {names.CHAIN_HASH: self.head, names.PROMPT_HASH: sha256(self.prompt)}
        span = SpanData("run", root.name, root.trace_id, root.span_id, None, root.start, self.now + 1)
        span.attributes = self.common | totals | (attributes or {})
        span.content = {names.ANSWER: "It is on its way."}
        self.entries.append(Entry("end", self.id, [span]))
        return self


def open_writer(directory, **options):
    return JournalWriter(directory, resource={"service.name": "shop"}, content=KINDS, **options)


def record(directory, *stories, **options):
    """Write the stories as one process would, with a segment for each."""
    writer = open_writer(directory, **options)
    for story in stories:
        for entry in story.entries:
            writer.write(entry)
        writer.close(10)
    return directory
