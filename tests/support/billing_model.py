"""A scripted model that bills as a provider does, and knows where each token came from.

It lays a request out in a chat template, counts it with GPT-2's tokenizer, and keeps a prefix cache.
A message's framing belongs to that message, and the tokens that open the coming reply, to the assistant.
"""

import functools
import itertools
import json
import time
from collections import Counter, deque
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from support.model import Model, Raw

START, BODY, END = -1, -2, -3  # the template's special tokens
LEAST_CACHED, CACHE_STEP, BLOCKS_LOOKED_BACK, LIFETIME_SECONDS = 1024, 128, 20, 300


@functools.cache
def tokenizer():
    """Downloads the vocabulary once, to Hugging Face's cache."""
    path = hf_hub_download("openai-community/gpt2", "tokenizer.json", token=False)
    return Tokenizer.from_file(path).compile()


@functools.lru_cache(maxsize=4096)
def encode(text):
    return tuple(tokenizer().encode(text).ids)


class Reply(NamedTuple):
    text: str
    calls: tuple = ()  # (tool, arguments)
    reasoning: str = ""
    action: str | None = None  # the tool that the text asks for, in a loop without native calls


class Block(NamedTuple):
    source: str
    tool: str | None
    tokens: tuple
    is_breakpoint: bool = False


def opener(header):
    return (START, *encode(header), BODY)


def framed(source, text, tool=None, is_breakpoint=False):
    header = f"functions.{tool} to=assistant" if tool else source
    return Block(source, tool, (*opener(header), *encode(text), END), is_breakpoint)


def spoken(text, calls=(), reasoning=""):
    """The tokens of a reply, which are the same when it is written and when it is sent back."""
    tokens = [*encode(reasoning), *encode(text or "")]
    for tool, arguments in calls:
        tokens += [*opener(f"to=functions.{tool}"), *encode(json.dumps(arguments))]
    return (*tokens, END)


def said(text, calls=(), reasoning=""):
    return Block("assistant", None, opener("assistant") + spoken(text, calls, reasoning))


def definitions(request):
    return [framed("tools", json.dumps(request["tools"]))] if request.get("tools") else []


class BillingModel(Model):
    """`billed` has the true tokens of each (source, tool), summed over the calls."""

    def __init__(self, replies):
        super().__init__(decide=self._bill)
        self.billed, self.cache = Counter(), {}
        self._script, self._ids = deque(replies), itertools.count(1)
        self._tool_of, self._reasoning_of, self._stored = {}, {}, {}

    def _bill(self, request):
        reply, number = self._script.popleft(), next(self._ids)
        calls = {f"call_{number}_{at}": call for at, call in enumerate(reply.calls)}
        self._tool_of |= {call_id: tool for call_id, (tool, _) in calls.items()}
        self._tool_of[reply.text] = reply.action
        is_claude = request["model"].startswith("claude")
        answer = self._messages if is_claude else self._responses if "input" in request else self._chat
        output = len(spoken(reply.text, reply.calls, reply.reasoning))
        self.billed["output", None] += output
        return Raw({"model": request["model"], **answer(request, reply, calls, number, output)})

    def _count(self, blocks):
        blocks = [*blocks, Block("assistant", None, opener("assistant"))]
        for block in blocks:
            self.billed[block.source, block.tool] += len(block.tokens)
        return [token for block in blocks for token in block.tokens]

    def _is_cached(self, prefix):
        return time.time_ns() / 1e9 - self.cache.get(prefix, 0) < LIFETIME_SECONDS

    def _keep(self, prefix):
        self.cache[prefix] = time.time_ns() / 1e9

    def _openai_cache(self, request, blocks):
        """The input's tokens, and how many were read from the cache."""
        tokens, read = self._count(blocks), 0
        prefix = hash((request["model"], request.get("prompt_cache_key")))
        for end in range(CACHE_STEP, len(tokens) + 1, CACHE_STEP):
            prefix = hash((prefix, *tokens[end - CACHE_STEP : end]))
            if end >= LEAST_CACHED and self._is_cached(prefix):
                read = end
            self._keep(prefix)
        return len(tokens), read

    def _anthropic_cache(self, request, blocks):
        total, prefixes, read, kept = len(self._count(blocks)), [(hash(request["model"]), 0)], 0, 0
        for block in blocks:
            choice = None if block.source in ("tools", "system") else str(request.get("tool_choice"))
            prefix, length = prefixes[-1]
            prefixes.append((hash((prefix, choice, block.tokens)), length + len(block.tokens)))
        marked = [at for at, block in enumerate(blocks, 1) if block.is_breakpoint]
        for at in marked:
            nearby = prefixes[max(at - BLOCKS_LOOKED_BACK, 0) : at + 1]
            read = max([read, *(length for prefix, length in nearby if self._is_cached(prefix))])
        for prefix, length in (prefixes[at] for at in marked):
            if length >= LEAST_CACHED:
                self._keep(prefix)
                kept = length
        return {
            "input_tokens": total - kept,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": kept - read,
        }

    def _chat(self, request, reply, calls, number, output):
        blocks, action = definitions(request), None
        for message in request["messages"]:
            role, text = message["role"], message["content"]
            if role == "assistant":
                functions = [call["function"] for call in message.get("tool_calls", ())]
                blocks.append(said(text, [(one["name"], json.loads(one["arguments"])) for one in functions]))
            elif role == "tool":
                blocks.append(framed("observation", text, self._tool_of[message["tool_call_id"]]))
            elif action:
                blocks.append(framed("user", text)._replace(source="observation", tool=action))
            else:
                blocks.append(framed(role, text))
            action = self._tool_of.get(text) if role == "assistant" else None
        total, read = self._openai_cache(request, blocks)
        message = {"role": "assistant", "content": reply.text}
        if calls:
            message["tool_calls"] = [
                {
                    "id": call_id,
                    "type": "function",
                    "function": {"name": tool, "arguments": json.dumps(given)},
                }
                for call_id, (tool, given) in calls.items()
            ]
        return {
            "id": f"chatcmpl-{number}",
            "object": "chat.completion",
            "choices": [{"index": 0, "finish_reason": "tool_calls" if calls else "stop", "message": message}],
            "usage": {
                "prompt_tokens": total,
                "completion_tokens": output,
                "prompt_tokens_details": {"cached_tokens": read},
                "completion_tokens_details": {"reasoning_tokens": len(encode(reply.reasoning))},
            },
        }

    def _responses(self, request, reply, calls, number, output):
        items = [*self._stored.get(request.get("previous_response_id"), ()), *request["input"]]
        blocks = [*definitions(request), framed("system", request["instructions"])]
        for is_reply, group in itertools.groupby(items, lambda item: "id" in item):
            if is_reply:
                blocks.append(self._reply_of_items(list(group)))
                continue
            for item in group:
                if "call_id" in item:
                    blocks.append(framed("observation", item["output"], self._tool_of[item["call_id"]]))
                else:
                    blocks.append(framed("user", item["content"]))
        total, read = self._openai_cache(request, blocks)
        self._reasoning_of[f"rs_{number}"] = reply.reasoning
        written = [{"type": "reasoning", "id": f"rs_{number}", "summary": []}] if reply.reasoning else []
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        written.append({"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content})
        for call_id, (tool, given) in calls.items():
            call = {"call_id": call_id, "name": tool, "arguments": json.dumps(given)}
            written.append({"type": "function_call", "id": f"fc_{call_id}", **call})
        self._stored[f"resp_{number}"] = items + written
        return {
            "id": f"resp_{number}",
            "object": "response",
            "status": "completed",
            "output": written,
            "usage": {
                "input_tokens": total,
                "output_tokens": output,
                "input_tokens_details": {"cached_tokens": read},
                "output_tokens_details": {"reasoning_tokens": len(encode(reply.reasoning))},
            },
        }

    def _reply_of_items(self, items):
        return said(
            "".join(item["content"][0]["text"] for item in items if item["type"] == "message"),
            [(item["name"], json.loads(item["arguments"])) for item in items if "call_id" in item],
            "".join(self._reasoning_of.get(item["id"], "") for item in items),
        )

    def _messages(self, request, reply, calls, number, output):
        blocks = definitions(request)
        blocks += [
            framed("system", part["text"], None, "cache_control" in part) for part in request["system"]
        ]
        for message in request["messages"]:
            parts = message["content"]
            if message["role"] == "assistant":
                text, thinking = (
                    "".join(part.get(key, "") for part in parts) for key in ("text", "thinking")
                )
                blocks.append(said(text, [(p["name"], p["input"]) for p in parts if "name" in p], thinking))
                continue
            for part in parts:
                tool = self._tool_of.get(part.get("tool_use_id"))
                source, text = ("observation", part["content"]) if tool else ("user", part["text"])
                blocks.append(framed(source, text, tool, "cache_control" in part))
        content = (
            [{"type": "thinking", "thinking": reply.reasoning, "signature": "s"}] if reply.reasoning else []
        )
        content.append({"type": "text", "text": reply.text})
        for call_id, (tool, given) in calls.items():
            content.append({"type": "tool_use", "id": call_id, "name": tool, "input": given})
        return {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "content": content,
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": {**self._anthropic_cache(request, blocks), "output_tokens": output},
        }
