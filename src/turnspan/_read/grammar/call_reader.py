"""What a reader of one call syntax provides, and what it is given. `readers/__init__.py` lists them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from turnspan._read.grammar.reading import Reading
from turnspan._read.grammar.sections import Fence, Section

Found = tuple[Reading, int]  # a reading, and where in the text its call starts


@dataclass(slots=True)
class LabelledText:
    """The text that an action's label or tag says is a call."""

    section: Section
    body: str  # as it was written
    unfenced: str  # without any fence around it; empty if that fence holds `code`
    code: str | None  # the content of a fence in a language that a loop would run
    argument: str | None  # the text of an `Action Input:` that follows
    offered: Collection[str]  # the names of the tools on offer
    is_heading: Callable[[str], bool]  # whether the label, with this text, could be a line of an answer


@dataclass(slots=True)
class UnlabelledText:
    """A reply that no label says is a call, up to any observation that the model invented."""

    text: str
    fences: list[Fence]
    reply: str  # the whole of it, for a reading that may turn out to be an answer
    has_thought_label: bool
    offered: Collection[str]


@dataclass(slots=True, frozen=True, kw_only=True)
class CallReader:
    """One way of writing a tool call as text. Each function gives None for text that is not in it."""

    labelled: Callable[[LabelledText], Reading | None] | None = None
    unlabelled: Callable[[UnlabelledText], Found | None] | None = None
    # `unlabelled` is asked only if the reply holds a colon, a `<`, a backtick or some reader's mark.
    marks: tuple[str, ...] = ()
