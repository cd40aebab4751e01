"""What a run has shown of the way its loop works."""

from dataclasses import dataclass
from typing import Literal

from turnspan._model.records import Request


@dataclass(slots=True)
class LoopStyle:
    """The loop's habits, which say how to take a reply that could be read two ways."""

    cue: str | None = None  # the label that its latest prompt ended in, such as "thought"
    tool_choice: Literal["free", "forced", "barred"] = "free"  # in its latest request
    runs_code: bool = False
    runs_wrapped_tools: bool = False
    has_dispatcher: bool = False  # a wrapped one, which any action that it runs would go through
    rejects_prose: bool = False


def tool_choice_of(request: Request) -> Literal["free", "forced", "barred"]:
    """Whether a request makes the model call one tool, or none."""
    choice = request.parameters.get("tool_choice")
    if choice in ("none", {"type": "none"}):
        return "barred"
    return "forced" if type(choice) is dict else "free"
