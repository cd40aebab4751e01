"""What a run remembers of its earlier requests, to tell what a new one is to it."""

from collections import deque
from dataclasses import dataclass, field

from turnspan._model.call_paths import CallPath
from turnspan._model.records import Request, text_of
from turnspan._read.grammar import SideRole
from turnspan._turns.guesses.quotations import LONGEST_QUOTED
from turnspan._turns.prompts import SYSTEM_ROLES

_MOST_REMEMBERED = 64
_OPENING_MESSAGES = 4


@dataclass(slots=True)
class Trail:
    """A bounded summary of a run's earlier requests. Only the run's own transitions change it."""

    requests: int = 0  # the loop's own
    path: CallPath = field(default_factory=CallPath)  # of the latest
    loop: CallPath = field(default_factory=CallPath)  # the live calls that all of them came through
    opening: list[str] = field(default_factory=list)  # what the first one asked
    plan: str = ""  # the first stage's reply
    stage_replies: deque[str] | None = None  # the latest ones, if the loop works in stages
    side_reply: str = ""  # of the latest side call since the loop's last request
    side_role: SideRole | None = None
    has_refused_prose: bool = False  # as its answer, in the same conversation
    answered_tools: set[str] = field(default_factory=set)  # those whose results the loop has sent back

    @property
    def is_staged(self) -> bool:
        """Whether the loop has built a new prompt round an earlier reply."""
        return self.stage_replies is not None

    def on_request(self, request: Request) -> None:
        """Take the loop's next request."""
        self.loop = self.loop.within(request.path) if self.requests else request.path
        self.opening = self.opening if self.requests else asked_in(request)
        self.requests += 1
        self.path, self.side_reply, self.side_role = request.path, "", None

    def on_side_request(self, request: Request, role: SideRole | None) -> None:
        """Take a request that stands beside the loop. One that opens the run shows where that is."""
        self.side_role, self.loop = role, self.loop if self.requests else request.path

    def on_stage(self, reply: str) -> None:
        """The loop has begun another stage after this reply."""
        if self.stage_replies is None:
            self.plan, self.stage_replies = reply[:LONGEST_QUOTED], deque(maxlen=3)
        else:
            self.stage_replies.append(reply[:LONGEST_QUOTED])

    def on_answered(self, tool: str) -> None:
        """The loop has gone on after a call of this tool."""
        if len(self.answered_tools) < _MOST_REMEMBERED:
            self.answered_tools.add(tool[:_MOST_REMEMBERED])

    def shares_a_call(self, request: Request) -> bool:
        """Whether the request comes from the live call that made the loop's earlier ones."""
        if self.requests > 1:
            return bool(self.loop.calls) and self.loop.calls[0] in request.path.calls
        return bool(self.loop.within(request.path).calls)


def asked_in(request: Request) -> list[str]:
    """The texts of a request's last few messages, less the system's."""
    length = len(request.items)
    messages = map(request.message, range(max(length - _OPENING_MESSAGES, 0), length))
    return [
        text for message in messages if message["role"] not in SYSTEM_ROLES and (text := text_of(message))
    ]
