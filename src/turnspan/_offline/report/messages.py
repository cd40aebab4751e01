"""The user messages that each turn sent, without those that only carry a tool's result."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from turnspan._model import evidence, names
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedTurn
from turnspan._model.values import readable_json
from turnspan._read.grammar.observations import read_observations


class UserMessage(NamedTuple):
    """A message that is new, is history from before the run, or is a prompt that the loop built anew."""

    text: str
    kind: Literal["new", "earlier", "rebuilt"]


def text_of(messages: Iterable[Any]) -> str | None:
    """Return the messages' parts as one text, less the results of tool calls."""
    parts = (part for message in messages for part in message["parts"])
    said = (
        part["content"] if part["type"] == "text" else readable_json(part)
        for part in parts
        if part["type"] != "tool_call_response"
    )
    return "\n".join(map(str, said)) or None


def user_messages(turns: Sequence[RecordedTurn]) -> Iterator[list[UserMessage]]:
    """Yield each turn's messages. One is left out only if the report shows its text elsewhere."""
    said: set[str] = set()
    observed: set[str] = set()
    for turn in turns:
        messages = []
        for position, chat in enumerate(turn.own_chats):
            sent = list(_sent(chat))
            for message in sent:
                is_resent = message.text in said and (message.kind != "new" or position > 0)
                if not is_resent and not _reports(message.text, observed):
                    messages.append(message)
            said.update(message.text for message in sent)
        yield messages
        observed.update(_observations(turn))


def _sent(chat: SpanData) -> Iterator[UserMessage]:
    messages = chat.content.get(names.INPUT_MESSAGES, ())
    replies = [position for position, message in enumerate(messages) if message["role"] == "assistant"]
    has_history = bool(replies) and not chat.attributes.get(names.INPUT_OFFSET)
    is_rebuilt = evidence.SHAPE.read(chat) is not None or names.INPUT_TEXT_OFFSET in chat.attributes
    for position, message in enumerate(messages):
        if message["role"] == "user" and (text := text_of([message])):
            if has_history and position < replies[-1]:
                yield UserMessage(text, "earlier")
            else:
                yield UserMessage(text, "rebuilt" if is_rebuilt and not replies else "new")


def _observations(turn: RecordedTurn) -> Iterator[str]:
    texts = [turn.span.content.get(name) for name in (names.OBSERVATION, names.OBSERVATION_SHOWN)]
    texts += (call.result for call in (*turn.actions, *turn.other_calls))
    return (text.strip() for text in texts if isinstance(text, str))


def _reports(text: str, observed: set[str]) -> bool:
    """True if the message is observations that were shown, with nothing beside them but their labels."""
    observations = [observation.strip() for observation in read_observations(text)[0]]
    if text.strip() in observed:
        return True
    if not observed.issuperset(observations):
        return False
    for observation in observations:
        text = text.replace(observation, "", 1)
    # A label or a tag is a word or two. More may be something that the user added.
    return len(text.split()) <= 2 * len(observations)
