"""Keeping model calls that are made side by side from all slipping under one budget.

A call's cost is known only when it ends. So while the calls in flight could use up a budget of tokens or
dollars, the next one waits for them, and is then let through or refused as if it had come after them.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from turnspan._base.locks import Lock
from turnspan._base.workers import current_worker
from turnspan._model import names
from turnspan._model.records import Message, Reply, Request, Usage
from turnspan._read.formats.cost import Rates, call_cost
from turnspan._record.pricing import price_table
from turnspan._runs.budgets import GuardInForce
from turnspan._runs.run import OpenStream

LONGEST_WAIT_SECONDS = 120.0
_POLL_SECONDS = 0.005
_UNREAD_SECONDS = 1.0  # after this, a stream may be waiting for the very call that waits for it
_ASSUMED_OUTPUT_TOKENS = 4096  # for a request that sets no limit
_UNSEEN_INPUT_TOKENS = 4096  # such as those of images, or of a history that the server holds
_BYTES_PER_TOKEN, _FEWEST_BYTES_PER_TOKEN = 4, 3
_FRAMING_BYTES = 16  # a provider adds some four tokens to each message

_lock = Lock()


class Claim:
    """One model call's hold on the token and cost budgets of its guards, while it is in flight."""

    def __init__(self, guards: Sequence[GuardInForce], request: Request, prices: Mapping[str, Rates]) -> None:
        self.stream: OpenStream | None = None
        self._guards, self._request, self._prices = guards, request, prices
        self._worker = current_worker()
        self._most: tuple[int, float | None] | None = None

    @classmethod
    def of(
        cls, guards: Sequence[GuardInForce], request: Request, prices: Mapping[str, Rates]
    ) -> "Claim | None":
        """A claim for a request, or None if no guard has such a budget."""
        limited = [held for held in guards if held.guard.max_tokens or held.guard.max_cost_usd]
        return cls(limited, request, prices) if limited else None

    def take(self, *, is_async: bool, anyway: bool = False) -> bool:
        """Take the hold, unless the call must first wait for others or for the price table."""
        limits_cost = any(held.guard.max_cost_usd for held in self._guards)
        if limits_cost and not (anyway or price_table.is_ready_for(self._request, self._prices)):
            return False  # so that the call can be charged as soon as it ends
        with _lock:
            if not anyway and any(self._could_run_out(held, is_async=is_async) for held in self._guards):
                return False
            for held in self._guards:
                held.spending.in_flight[self] = None
        return True

    def waits(self, *, is_async: bool) -> Iterator[float]:
        """How long to sleep, again and again, until the hold is taken."""
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        while not self.take(is_async=is_async, anyway=time.monotonic() >= deadline):
            yield _POLL_SECONDS

    def release(self) -> None:
        """Give up the hold, once what the call really cost has been charged."""
        for held in self._guards:
            held.spending.in_flight.pop(self, None)

    def _could_run_out(self, held: GuardInForce, *, is_async: bool) -> bool:
        guard, spending = held
        # Read before the sums: a call that ends meanwhile is then counted twice, and never not at all.
        others = [
            other._most_spent() for other in list(spending.in_flight) if self._can_await(other, is_async)
        ]
        tokens = spending.tokens + sum(max(most[0], spending.largest_call) for most in others)
        # With no price, only a first reply can show what a call costs.
        unpriced = 0.0 if spending.has_been_charged else math.inf
        dearest = spending.dearest_call
        usd = spending.usd + sum(max(unpriced if most[1] is None else most[1], dearest) for most in others)
        limits = ((tokens, guard.max_tokens), (usd, guard.max_cost_usd))
        return bool(others) and any(limit is not None and most >= limit for most, limit in limits)

    def _can_await(self, other: "Claim", is_async: bool) -> bool:
        """Whether the other call goes on while this one sleeps."""
        if other._worker == self._worker or (not is_async and other._worker.needs(self._worker.thread)):
            return False
        stream = other.stream
        return stream is None or stream.is_waiting or time.monotonic() - stream.read_at < _UNREAD_SECONDS

    def _most_spent(self) -> tuple[int, float | None]:
        """A high guess at the call's tokens and dollars. It is made only if another call overlaps it."""
        if self._most is None:
            request = self._request
            limit = request.sampling.get(names.MAX_TOKENS)
            given = _bytes_sent(request) // _FEWEST_BYTES_PER_TOKEN + _UNSEEN_INPUT_TOKENS
            taken = limit if type(limit) is int else _ASSUMED_OUTPUT_TOKENS
            cost = None
            if price_table.is_ready_for(request, self._prices):
                usage, server = Usage(given, taken), request.server
                cost = call_cost(usage, (request.model,), self._prices, server.url, None, server.provider)
            self._most = given + taken, cost
        return self._most


def estimated_usage(request: Request, reply: Reply, *, is_partial: bool) -> Usage:
    """A call's usage, with a guess from the length of its texts for each count that did not come."""
    usage = reply.usage
    given = _bytes_sent(request) // _BYTES_PER_TOKEN if usage.input is None else usage.input
    taken = usage.output
    if taken is None or is_partial:  # a stream that was left early may have given only its first count
        taken = max(taken or 0, _bytes_in(reply.outputs) // _BYTES_PER_TOKEN)
    return replace(usage, input=given, output=taken)


def _bytes_sent(request: Request) -> int:
    return _bytes_in(request.messages()) + _size(request.instructions) + _size(request.tools)


def _bytes_in(messages: Sequence[Message]) -> int:
    parts = [part for message in messages for part in message["parts"]]
    said = sum(_size(part.get(key)) for part in parts for key in ("content", "name", "arguments", "response"))
    return said + _FRAMING_BYTES * len(parts)


def _size(value: object) -> int:
    return len(str(value).encode(errors="replace")) if value else 0
