"""The messages of a run or a conversation, each once and in order, although every request repeats them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import dropwhile, takewhile
from operator import eq
from typing import Literal, NamedTuple

from turnspan._model import evidence, names
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedRun, RecordedTurn
from turnspan._model.records import Message, parts_of
from turnspan._model.values import WITHHELD, readable_json
from turnspan._offline.diff.requests import RequestRebuilder, new_in
from turnspan._read.grammar.observations import read_observations
from turnspan._turns.history import reply_group
from turnspan._turns.prompts import SYSTEM_ROLES

Kind = Literal["new", "earlier", "edited", "prefill", "rebuilt"]
_RESULTS = frozenset({"tool_call_response", "server_tool_call_response"})
_STEPS = _RESULTS | {"reasoning", "tool_call", "server_tool_call"}  # a turn shows these itself


class Said(NamedTuple):
    """A message that a turn sent, other than the model's own reply or a tool's result."""

    role: str
    text: str
    # "earlier" is from before the first run, "edited" was changed or inserted among messages already sent,
    # and "rebuilt" is a prompt that the loop extended or built anew.
    kind: Kind = "new"

    @property
    def label(self) -> str:
        if self.kind == "new":
            return "added reply" if self.role == "assistant" else f"{self.role} message"
        return {"prefill": "prefill", "rebuilt": "prompt"}.get(self.kind, f"{self.kind} {self.role} message")


def text_of(messages: Iterable[Message], leaving_out: frozenset[str] = _RESULTS) -> str:
    """Return the messages' parts as one text."""
    parts = (part for message in messages for part in message["parts"] if part["type"] not in leaving_out)
    return "\n".join(
        str(part["content"]) if part["type"] == "text" else readable_json(part) for part in parts
    )


class Conversation:
    """Reads the runs of one user's conversation, oldest first, each before those nested in it."""

    def __init__(self) -> None:
        self._known: list[int] = []  # a key for each message and reply so far
        self._reply = ""  # the text of the latest reply, until a request follows it
        self._replied_at = 0  # where that reply is in `_known`
        self._has_gap = False  # part of the latest run is lost, so a reply may be unknown here

    def read(self, run: RecordedRun, *, follows_gap: bool = False) -> list[list[Said]]:
        """Return, for each turn of the next run, the messages that it was the first to send.

        `follows_gap` says that the run before it was not read.
        """
        follows_gap, self._has_gap = follows_gap or self._has_gap, not run.whole
        requests = RequestRebuilder(span for span in run.spans() if span.role == "chat")
        previous: list[Message] = []
        results, by_turn = _TextResults(None), []
        for turn in run.turns:
            found: list[Said] = []
            for chat in (chat for chat in turn.own_chats if not evidence.ASIDE.read(chat)):
                sent = _messages_of(chat, requests, previous)
                new = list(self._new_in(sent, previous, follows_gap, results.left > 0))
                if previous:
                    new = _as_prompt(new, chat, sent)
                found += (said for said in new if not results.take(said))
                self._note_reply(chat, new)
                previous, follows_gap = sent, False
            by_turn.append(found)
            results = _TextResults(turn)
        return by_turn

    def read_nested(self, run: RecordedRun) -> list[list[Said]]:
        """Read a nested run. After a handoff it repeats its caller's messages, and replies in its place."""
        callers_reply = self._reply
        by_turn = self.read(run, follows_gap=True)
        self._reply = f"{callers_reply}\n{self._reply}"
        return by_turn

    def _new_in(
        self, sent: list[Message], previous: list[Message], follows_gap: bool, follows_action: bool
    ) -> Iterator[Said]:
        is_opening = follows_gap or not self._known
        is_extended = bool(previous) and sent[: len(previous)] == previous
        messages = sent[len(previous) :] if is_extended else sent
        keys = list(map(_key, messages))
        has_prefill = bool(messages) and messages[-1]["role"] == "assistant"
        # What follows a reply is new, even if the same words were sent before.
        may_look_old = not previous or (has_prefill and not is_extended)
        compared = keys[:-1] if may_look_old and len(self._known) > self._replied_at else keys
        repeated = _repeated(self._known, compared, self._replied_at if is_extended else 0)
        known_end = max(repeated, default=-1) + 1
        history_end = reply_group(messages[:-1] if has_prefill else messages)[1] if is_opening else 0
        reply = "" if self._known[-1:] == keys[known_end - 1 : known_end] else self._reply
        self._note_sent(keys, repeated)
        for position, message in enumerate(messages):
            if position in repeated:
                continue
            role, text, is_last = message["role"], text_of([message], _STEPS), position == len(messages) - 1
            if role == "tool" or not text.strip() or (text == WITHHELD and not is_last):
                continue
            if position < known_end:
                yield Said(role, text, "edited")
            elif position < history_end:
                yield Said(role, text, "earlier")
            elif role != "assistant":
                reply = "" if role == "user" else reply
                yield Said(role, text)
            elif text.strip() in reply or (reply and follows_action):
                # A loop may shorten, split or reword the reply that it sends back.
                reply = reply.partition(text.strip())[2].strip()
            else:
                yield Said(role, text, "prefill" if is_last else "new")

    def _note_sent(self, keys: list[int], repeated: dict[int, int]) -> None:
        """Put each new key where its message stood, so that the next request lines up too."""
        at = len(self._known)
        for position in reversed(range(len(keys))):
            at = repeated.get(position, at)
            if position not in repeated:
                self._known.insert(at, keys[position])

    def _note_reply(self, chat: SpanData, new: Sequence[Said]) -> None:
        reply = chat.content.get(names.OUTPUT_MESSAGES, [])[:1]
        prefill = "".join(said.text for said in new if said.kind == "prefill")
        self._reply, self._replied_at = prefill + text_of(reply, _STEPS), len(self._known)
        self._known += (_key({**message, "role": "assistant"}) for message in reply)


def opening_request(run: RecordedRun) -> str:
    """Return what the user said to begin a run, or nothing if its first turn is gone."""
    first = replace(run, turns=[turn for turn in run.turns[:1] if turn.index == 1])
    opening = (said for turn in Conversation().read(first) for said in turn)
    return " / ".join(said.text for said in opening if (said.role, said.kind) == ("user", "new"))


def _key(message: Message) -> int:
    text = text_of([message], _STEPS).strip()
    return hash((message["role"], text or tuple(str(part.get("id")) for part in message["parts"])))


def _repeated(known: list[int], sent: list[int], first: int) -> dict[int, int]:
    """Line a request up with what is known from `first` on. Map each repeated position to the known one."""
    same = len(list(takewhile(bool, map(eq, known[first:], sent))))
    found = {position: first + position for position in range(same)}
    # Backwards, since a trimmed history keeps its latest messages.
    matcher = SequenceMatcher(None, known[first + same :][::-1], sent[same:][::-1])
    for old, new, size in matcher.get_matching_blocks():
        found |= {len(sent) - new - step: len(known) - old - step for step in range(1, size + 1)}
    return found


def _messages_of(chat: SpanData, requests: RequestRebuilder, previous: list[Message]) -> list[Message]:
    """Return all of a request's messages after its system prompt, those that a server keeps included."""
    messages = requests.whole(chat).messages
    can_be_rebuilt = evidence.SENT.read(chat) or (evidence.CARRIED.read(chat) or {}).get("messages")
    if chat.attributes.get(names.INPUT_OFFSET) and not can_be_rebuilt:
        messages = previous + messages
    return list(dropwhile(lambda message: message["role"] in SYSTEM_ROLES, messages))


def _as_prompt(new: list[Said], chat: SpanData, sent: list[Message]) -> list[Said]:
    """Mark what is new as a prompt, if the loop keeps its history in one text and not as messages."""
    if names.INPUT_TEXT_OFFSET in chat.attributes:
        return [Said(added["role"], text_of([added]), "rebuilt") for added in new_in(chat).messages]
    if evidence.SHAPE.read(chat) is not None and not reply_group(sent)[1]:
        return [said._replace(kind="rebuilt") for said in new]
    return new


class _TextResults:
    """The results that a turn of a text loop shows, which the next request sends as the user's."""

    def __init__(self, turn: RecordedTurn | None) -> None:
        self.left, self._texts = 0, set[str]()
        if turn is None or turn.span.attributes.get(names.TURN_OUTCOME) == "final":
            return
        replies = (m for chat in turn.own_chats for m in chat.content.get(names.OUTPUT_MESSAGES, ()))
        if not any(parts_of(reply, "tool_call") for reply in replies):
            results = [call.result for call in (*turn.actions, *turn.other_calls)]
            texts = [*results, *map(turn.span.content.get, (names.OBSERVATION, names.OBSERVATION_SHOWN))]
            self._texts = {text.strip() for text in texts if isinstance(text, str)}
            self.left = max(len(results), 1) if self._texts else 0

    def take(self, said: Said) -> bool:
        """True if the message is results that are still due, with nothing beside them but their labels."""
        if self.left <= 0 or said.role == "assistant" or said.kind == "edited":
            return False
        rest = said.text.strip()
        results = [rest] if rest in self._texts else [each.strip() for each in read_observations(rest)[0]]
        for result in results:
            rest = rest.replace(result, "", 1)
        # A label or a tag is a word or two. More may be something that the user added.
        is_taken = self._texts.issuperset(results) and len(rest.split()) <= 2 * len(results)
        self.left -= len(results) if is_taken else 0
        return is_taken
