"""What a recorded run was asked, and whether a try begins as it did."""

from turnspan._base.errors import UsageError
from turnspan._model import evidence
from turnspan._model.records import Message
from turnspan._offline.replay.recording import Recording, is_billed_only
from turnspan._read.questions import opening_messages, said_by_user


class Habits:
    """What earlier tries have shown of the program."""

    template = ("", "")  # what it puts before and after a question
    last_said: str | None = None  # the user's message in the latest try


class Opening:
    """A recorded run's question. Only `@agent` records it as given; otherwise a template may be round it."""

    def __init__(self, recording: Recording, habits: Habits, *, is_first: bool) -> None:
        self._habits, self._is_first = habits, is_first
        steps = ((each, step) for each in recording.family() for step in each.steps if step.is_chat)
        chats = [(each, step.span) for each, step in steps if not is_billed_only(step.span)]
        if not chats:
            raise UsageError("it has no recorded chat")
        owner, chat = min(chats, key=lambda pair: pair[1].start)
        self._messages = owner.requests.whole(chat).messages
        self._said = "\n".join(opening_messages(self._messages))
        self._given = evidence.QUESTION.read(recording.run.span)
        last_parts = (part["type"] for message in self._messages[-1:] for part in message["parts"])
        if not self.question or any(kind != "text" for kind in last_parts):
            raise UsageError("it does not begin with a question that is text alone")

    @property
    def question(self) -> str:
        before, after = self._habits.template
        fits = self._said.startswith(before) and self._said.endswith(after)
        return self._given or (self._said.removeprefix(before).removesuffix(after) if fits else self._said)

    def objection(self, messages: list[Message]) -> str | None:
        """Return why a try with this first request would be unfair. A template that it shows is learned."""
        said, habits = "\n".join(opening_messages(messages)), self._habits
        earlier, habits.last_said = habits.last_said, said
        if self._is_first and earlier in _history(messages) and earlier not in _history(self._messages):
            return "the function still holds the last try's messages. Have it keep them by conversation_id"
        if _history(self._messages) and not _history(messages):
            return "it began with earlier messages, which the function does not send"
        before, found, after = said.partition(self.question)
        if self._given is None and self.question == self._said and found and (before or after):
            habits.template = before, after
            return (
                "the function puts the question in a template that the record does not show, so what the "
                "user asked is in doubt. A run that is recorded with @turnspan.agent or --agent keeps it"
            )
        return None


def _history(messages: list[Message]) -> list[str]:
    """Return what the user said before the last message, or nothing if that is all one question."""
    said = [text for message in messages[:-1] if (text := said_by_user(message))]
    return said if any(message["role"] == "assistant" for message in messages) else []
