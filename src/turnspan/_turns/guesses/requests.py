"""What can be told from one request alone."""

from turnspan._model.records import Request, text_of
from turnspan._read import grammar

_PROMPT_MESSAGES = 4
_LONGEST_REPLY = 128  # in messages


def last_reply(request: Request) -> tuple[int, int]:
    """The start and end of the last stretch of assistant messages; (0, 0) if there is none."""
    end = len(request.items)
    while end and request.message(end - 1)["role"] != "assistant":
        end -= 1
    start = end
    while start and end - start < _LONGEST_REPLY and request.message(start - 1)["role"] == "assistant":
        start -= 1
    return start, end


def has_history(request: Request) -> bool:
    """Whether the model has spoken in this conversation before."""
    return request.chained or last_reply(request)[1] > 0


def looks_like_agent_request(request: Request) -> bool:
    """Whether a fresh conversation can act: it offers tools, or its prompt teaches a text loop."""
    return bool(request.tools) or grammar.teaches_a_loop(f"{request.instructions}\n{prompt_text(request)}")


def task_of(request: Request) -> str:
    """What a fresh conversation was asked."""
    return text_of(request.message(len(request.items) - 1)).strip() if request.items else ""


def prompt_text(request: Request) -> str:
    """The text of the last few messages, in which a scratchpad may be growing."""
    length = len(request.items)
    positions = range(max(length - _PROMPT_MESSAGES, 0), length)
    return "\n".join([text_of(request.message(position)) for position in positions])
