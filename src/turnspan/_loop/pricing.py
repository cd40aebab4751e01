"""Pricing calls without making the agent wait for the price table, which takes 0.3 s to load."""

import contextvars
import importlib
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from turnspan._faults import contained
from turnspan._formats import cost
from turnspan._gevent import sleep_without_yielding
from turnspan._grammar.lazy import compile_all
from turnspan._locks import Event, Lock
from turnspan._model.records import Request, Server, Usage
from turnspan._threads import call_program, start_thread

LONGEST_LOAD_SECONDS = 10.0
_POLL_SECONDS = 0.002


class PriceTable:
    """Loads the bundled prices on a thread, and meanwhile holds back the writing of spans that need them."""

    def __init__(self) -> None:
        self.is_loaded = False
        self._is_started = self._needs_validator = False
        self._lock = Lock()
        self._is_holding = False
        self._held: deque[Callable[[], None]] = deque()

    def prepare(self, model: str | None, server: Server, prices: Mapping[str, cost.Rates]) -> bool:
        """Start loading, if a call of this model will need the table. True if it can be priced at once."""
        if self.is_loaded or model is None or cost.own_rates((model,), prices) is not None:
            return True
        with self._lock:
            is_first, self._is_started = not self._is_started, True
        if is_first:
            try:
                start_thread("prices", partial(self._prepare_all, model, server.url))
            except RuntimeError:  # the interpreter is exiting
                self._load(model, server.url)
        return self.is_loaded

    def load_now(self) -> None:
        """Load on this thread, for a caller that must hear of each span as it ends."""
        self._is_started = True
        self._load("any", None)

    def is_ready_for(self, request: Request, prices: Mapping[str, cost.Rates]) -> bool:
        """As `prepare`, for the model that a request names."""
        self._needs_validator |= bool(request.tools)
        return self.prepare(request.model, request.server, prices)

    def hold_writing(self) -> bool:
        """From now until the table is loaded, hold every run's jobs. False if it is loaded already."""
        with self._lock:
            self._is_holding |= not self.is_loaded
            return not self.is_loaded

    def take_job(self, job: Callable[[], None]) -> bool:
        """Keep a job for when the table is loaded, if jobs are being held. They all stay in their order."""
        if self._is_holding:
            with self._lock:
                if self._is_holding:
                    self._held.append(partial(contextvars.copy_context().run, job))
                    return True
        return False

    def wait(self, timeout: float) -> bool:
        """Wait until no job is held. False if time runs out."""
        return _wait_for(lambda: not self._is_holding, timeout, Event().wait)

    def wait_for_load(self) -> None:
        """Wait for a load that is under way. A child forked in the midst of an import could not finish it."""
        # Another greenlet might fork too, and wait for a lock that a handler of this fork holds.
        _wait_for(
            lambda: self.is_loaded or not self._is_started, LONGEST_LOAD_SECONDS, sleep_without_yielding
        )

    def after_fork(self) -> None:
        """In a forked child, drop the jobs of the parent's runs."""
        self._is_started, self._is_holding = self.is_loaded, False
        self._held.clear()

    def _load(self, model: str, url: str | None) -> None:
        with contained("the price lookup"):
            cost.call_cost(Usage(1, 1), (model,), {}, url)
        if self._needs_validator:  # the other slow import, which a tool call's arguments may need
            with contained("loading the validator"):
                importlib.import_module("jsonschema")
        with self._lock:
            self.is_loaded = True
        call_program(self._do_held_jobs)

    def _prepare_all(self, model: str, url: str | None) -> None:
        """Use the first call's wait for its model. The patterns come first, since its reply needs them."""
        with contained("compiling patterns"):
            compile_all()
        self._load(model, url)

    def _do_held_jobs(self) -> None:
        while (job := self._next_job()) is not None:
            with contained("writing a span"):
                job()

    def _next_job(self) -> Callable[[], None] | None:
        with self._lock:
            self._is_holding = bool(self._held)
            return self._held.popleft() if self._held else None


def import_what_clients_share() -> None:
    """Import now the HTTP library that the price table would bring in on its own thread.

    A client that looks for it in `sys.modules` meanwhile would find half a module, and fail.
    """
    with suppress(ImportError):
        importlib.import_module("httpx2")


def _wait_for(condition: Callable[[], bool], timeout: float, sleep: Callable[[float], object]) -> bool:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        sleep(_POLL_SECONDS)
    return condition()


price_table = PriceTable()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: price_table.wait_for_load(), after_in_child=lambda: price_table.after_fork()
    )
