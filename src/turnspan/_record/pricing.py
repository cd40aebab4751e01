"""Pricing a model call. The table takes 0.3 s to load, so it loads during the first call."""

import importlib
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from turnspan._base.faults import contained
from turnspan._base.gevent import sleep_without_yielding
from turnspan._base.lazy_patterns import compile_all
from turnspan._base.locks import Lock
from turnspan._base.threads import start_thread
from turnspan._model.charges import PaidRates
from turnspan._model.records import Request, Server, Usage
from turnspan._read.formats import cost
from turnspan._read.formats.cost import call_cost, known_cost, needs_table
from turnspan._turns.inputs import Spent

_LONGEST_LOAD_SECONDS = 10.0
_POLL_SECONDS = 0.002


def price_call(
    usage: Usage,
    models: tuple[str | None, ...],
    server: Server,
    prices: Mapping[str, cost.Rates],
    tier: str | None = None,
) -> tuple[Spent, float]:
    """What a call spent, and the USD of those parts of it that have a price, even if others have none."""
    if not price_table.is_loaded and needs_table(usage, models, prices):
        price_table.prepare(next(filter(None, models), None), server, {})
        price_table.wait_for_load()
    question = (usage, models, prices, server.url, tier, server.provider)
    with contained("the price lookup"):
        usd = call_cost(*question)
        return Spent(usage, usd), known_cost(*question).usd if usd is None else usd
    return Spent(usage, None), 0.0


def rates_of(
    spent: Spent,
    models: tuple[str | None, ...],
    server: Server,
    prices: Mapping[str, cost.Rates],
    tier: str | None,
) -> PaidRates | None:
    """The rates at which a priced call was paid for."""
    if spent.cost is None:
        return None
    if not price_table.is_loaded and cost.own_rates(models, prices) is None:
        price_table.wait_for_load()
    with contained("the price lookup"):
        return cost.paid_rates(spent.usage, spent.cost, models, prices, server.url, tier, server.provider)
    return None


class PriceTable:
    """Loads the bundled prices on a thread."""

    def __init__(self) -> None:
        self.is_loaded = False
        self._is_started = self._needs_validator = False
        self._lock = Lock()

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

    def is_ready_for(self, request: Request, prices: Mapping[str, cost.Rates]) -> bool:
        """As `prepare`, for the model that a request names."""
        self._needs_validator |= bool(request.tools)
        return self.is_loaded or self.prepare(request.model, request.server, prices)

    def wait_for_load(self) -> None:
        """Wait for a load that is under way, whose modules may be only half imported."""
        deadline = time.monotonic() + _LONGEST_LOAD_SECONDS
        while self._is_started and not self.is_loaded and time.monotonic() < deadline:
            # This may run just before a fork. A greenlet that ran meanwhile could fork too, and deadlock.
            sleep_without_yielding(_POLL_SECONDS)

    def after_fork(self) -> None:
        """In a forked child, forget a load that the parent had not finished."""
        self._is_started = self.is_loaded

    def _load(self, model: str, url: str | None) -> None:
        with contained("the price lookup"):
            cost.call_cost(Usage(1, 1), (model,), {}, url)
        if self._needs_validator:  # the other slow import, which a tool call's arguments may need
            with contained("loading the validator"):
                importlib.import_module("jsonschema")
        self.is_loaded = True

    def _prepare_all(self, model: str, url: str | None) -> None:
        """Load while the first call waits for its model. Patterns come first: its reply needs them."""
        with contained("compiling patterns"):
            compile_all()
        self._load(model, url)


def import_what_clients_share() -> None:
    """Import now the HTTP library that the price table would bring in on its own thread.

    A client that looks for it in `sys.modules` meanwhile would find half a module, and fail.
    """
    with suppress(ImportError):
        importlib.import_module("httpx2")


price_table = PriceTable()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: price_table.wait_for_load(), after_in_child=lambda: price_table.after_fork()
    )
