"""A real coding session's usage, played back through the anthropic client at its recorded times.

The record has each message's length but not its text, so the text is filler and the requests never change.
"""

import itertools

import anthropic

import turnspan
from support.model import Model, Raw
from support.profiles import jumping_clock, profile_of

FILE = "coding-session-usage.jsonl"
LEAST_MISS = 1024
# Claude Sonnet 4.5's list prices, in dollars for a million tokens.
RATES = {"uncached": 3, "cache_read": 0.3, "cache_write": 3.75, "output": 15}


def cost_usd(rows):
    return sum(row[kind] * rate for row in rows for kind, rate in RATES.items()) / 1e6


def missed_tokens(rows):
    """By turn: what the call before left in the cache, and this one sent again but did not read."""
    missed = {}
    for turn, (before, row) in enumerate(itertools.pairwise(rows), 2):
        sent = row["cache_read"] + row["cache_write"] + row["uncached"]
        missed[turn] = min(before["cache_read"] + before["cache_write"], sent) - row["cache_read"]
    return {turn: tokens for turn, tokens in missed.items() if tokens > LEAST_MISS}


def _content(number, row):
    calls = [
        {"type": "tool_use", "id": f"toolu_{number}_{at}", "name": tool, "input": {"step": number}}
        for at, tool in enumerate(row["calls"])
    ]
    return [{"type": "text", "text": f"Step {number}."}, *calls]


def _reply(number, row):
    usage = {
        "input_tokens": row["uncached"],
        "cache_read_input_tokens": row["cache_read"],
        "cache_creation_input_tokens": row["cache_write"],
        "output_tokens": row["output"],
    }
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": row["model"]}
    reason = "tool_use" if row["calls"] else "end_turn"
    return Raw({**message, "content": _content(number, row), "stop_reason": reason, "usage": usage})


def _new_parts(number, row):
    for at, message in enumerate(row["new_messages"]):
        text = f"{number}.{at} ".ljust(message["characters"], "x")
        if message["role"] == "tool":
            yield {"type": "tool_result", "tool_use_id": f"toolu_{number - 1}_{at}", "content": text}
        else:
            yield {"type": "text", "text": text}


def play_back(rows, journal):
    """Records the session as one run, and returns its profile."""
    model = Model(*itertools.starmap(_reply, enumerate(rows)))
    client = model.client(anthropic.Anthropic, base_url="https://api.anthropic.com")

    @turnspan.agent("coder")
    def session(wait):
        messages, now = [], 0
        for number, row in enumerate(rows):
            wait(max(row["second"] - now, 0))
            now = max(row["second"], now)
            if parts := list(_new_parts(number, row)):
                messages.append({"role": "user", "content": parts})
            else:
                messages.pop()  # the same request again, in place of the last reply
            body = {
                "model": row["model"],
                "max_tokens": 8192,
                "system": "You write code.",
                "messages": messages,
            }
            # Straight to `post`: the typed `create` would spend minutes checking these histories.
            client.post("/v1/messages", cast_to=object, body={**body, "cache_control": {"type": "ephemeral"}})
            model.requests.clear()
            messages.append({"role": "assistant", "content": _content(number, row)})

    with jumping_clock() as wait:
        turnspan.instrument(journal=journal, console=False)
        session(wait)
        turnspan.uninstrument()
    return profile_of(journal)
