"""Finding the misses of the prompt cache in a run. The usage shows a miss, and the requests its cause."""

import re
from typing import NamedTuple

from turnspan._model.charges import Miss, MissCause, PaidRates
from turnspan._model.records import Request, Usage, text_of
from turnspan._profile.cache_terms import CacheTerms, terms_of
from turnspan._turns.history import Delta
from turnspan._turns.prompts import SYSTEM_ROLES, system_of

_ROUNDING = 256  # tokens that even a hit may leave unread: OpenAI reads in steps of 128
_USUAL_LIFETIME, _PAID_LIFETIME, _HOUR = 300, 1800, 3600  # in seconds
_ALIKE = 0.8  # the sizes of two versions of one system prompt are at least this close


class Asked(NamedTuple):
    """What one of the loop's requests held. `tools` and `system` are anything that differs when they do."""

    start: int  # in nanoseconds
    api: str  # as `Request.api`
    model: str
    tools: object = None
    system: object = None  # None if it is not known, as when the server holds it
    system_size: int = 0
    edits_history: bool = False  # it is not the request before it with more at the end
    terms: CacheTerms = CacheTerms()

    @property
    def needs_marker(self) -> bool:
        """Whether its model caches only what a request marks."""
        return self.api == "converse" or "claude" in self.model


def asked_of(request: Request, delta: Delta, tools: object, start: int) -> Asked:
    """What decides whether one of the loop's requests can hit the cache. `tools` are the run's latest."""
    system = system_of(request)
    is_on_server = request.chained and not system
    return Asked(
        start,
        request.api,
        request.model or "",
        tools if request.tools or request.keeps_tools else None,
        None if is_on_server else hash((system, request.stored_prompt)),
        len(system),
        _edits_history(request, delta),
        terms_of(request.parameters, request.items),
    )


def _edits_history(request: Request, delta: Delta) -> bool:
    """Whether a message after the system's was changed or left out."""
    if delta.shape == "grown" and request.items:
        # Claude caches whole blocks, and so cannot reuse the start of one that has grown.
        last = text_of(request.message(len(request.items) - 1))
        return not last.endswith(delta.added or "") or "claude" in (request.model or "")
    if delta.shape == "extended" and delta.carried and (unchanged_from := delta.carried[-1][0]):
        return request.message(unchanged_from - 1)["role"] not in SYSTEM_ROLES
    return delta.shape == "rewritten"


class MissFinder:
    """Compares each of a run's calls with the last one that was billed. Side calls are not for it."""

    __slots__ = ("_before", "_has_cached", "_is_edited", "_writes_for_an_hour")

    def __init__(self) -> None:
        self._before: tuple[Asked, Usage] | None = None
        self._is_edited = False  # since that call; the request that made the edit may have failed
        self._has_cached = False  # the model in use has read or written the cache
        self._writes_for_an_hour = False

    def add(
        self,
        asked: Asked,
        usage: Usage | None,
        rates: PaidRates | None = None,
        resent: int | None = None,
        diagnosis: MissCause | None = None,
        served_by: str | None = None,
    ) -> Miss | None:
        """Take the next call, even one that failed.

        `rates` are those really paid. `resent` is the input less its new messages, which matters only after
        an edit of the history. `diagnosis` is the provider's own. `served_by` is the model that the reply
        names, which a gateway's fallback may change.
        """
        self._is_edited |= asked.edits_history
        if usage is None or not usage.input:
            return None
        before, miss = self._before, None
        if served_by and served_by != asked.model:
            asked = asked._replace(model=f"{asked.model} {served_by}")
        is_same_model = before is not None and before[0].model == asked.model
        self._has_cached = bool(usage.cache_read or usage.cache_write) or (self._has_cached and is_same_model)
        if before is not None:
            reusable = min(before[1].input or 0, usage.input)
            if self._is_edited and resent is not None:
                reusable = min(reusable, resent)
            if reusable - (usage.cache_read or 0) > _ROUNDING and self._has_cache(asked, usage, rates):
                miss = self._miss(before, asked, usage, reusable, rates, diagnosis)
        # The counts of a call that the server ran in several passes are sums, and not the size of a prompt.
        is_summed = usage.details and (usage.details.passes or "web_searches" in usage.details.units)
        self._before, self._is_edited = None if is_summed else (asked, usage), False
        if usage.cache_write:
            self._writes_for_an_hour = bool(usage.cache_write_1h)
        return miss

    def _has_cache(self, asked: Asked, usage: Usage, rates: PaidRates | None) -> bool:
        """Whether a hit would show. A run in which every call misses never shows a cached token."""
        if self._has_cached:
            return True
        if rates is None or rates.is_estimate:
            return usage.cache_read is not None
        leaves_out_zero = asked.api.startswith(("gemini", "converse"))
        return rates.cache_read < rates.input and (usage.cache_read is not None or leaves_out_zero)

    def _miss(
        self,
        before: tuple[Asked, Usage],
        asked: Asked,
        usage: Usage,
        reusable: int,
        rates: PaidRates | None,
        diagnosis: MissCause | None,
    ) -> Miss | None:
        earlier, used = before
        sizes = sorted((earlier.system_size, asked.system_size))
        if self._is_edited and sizes[0] < sizes[1] * _ALIKE and not usage.cache_read:
            return None  # another prompt with another history, such as the next stage of a plan
        least = _least_cached(asked.model)
        has_written = self._has_cached if usage.cache_write is None else usage.cache_write > 0
        if asked.needs_marker and not asked.terms.is_marked and not has_written:
            cause: MissCause = "not_requested"
        else:
            cause = diagnosis or self._cause(before, asked)
            if used.cache_write or (earlier.needs_marker and used.cache_write is not None):
                stored = (used.cache_read or 0) + used.cache_write
                reusable, least = min(reusable, stored), min(least, stored)
        if cause == "unknown" and not self._has_cached:
            # Nothing but a listed price says that this server has a cache, and its minimum may be higher.
            if rates is None or rates.is_estimate:
                return None
            least *= 2
        tokens = reusable - (usage.cache_read or 0)
        slack = max(least, _ROUNDING) if cause in ("unknown", "not_requested") else _ROUNDING
        if reusable < least or tokens <= slack:
            return None
        return Miss(cause, tokens, None if rates is None else _waste(usage, tokens, rates))

    def _cause(self, before: tuple[Asked, Usage], asked: Asked) -> MissCause:
        """The first thing that changed, in the order in which a change voids a prefix."""
        earlier, used = before
        # OpenAI's models that charge for a write keep it for longer.
        usual = _PAID_LIFETIME if used.cache_write and not earlier.needs_marker else _USUAL_LIFETIME
        lifetime = earlier.terms.lifetime or (_HOUR if self._writes_for_an_hour else usual)
        changes: dict[MissCause, bool] = {
            "model": asked.model != earlier.model,
            "tools": asked.tools != earlier.tools,
            "system": None not in (asked.system, earlier.system) and asked.system != earlier.system,
            "history": self._is_edited,
            "settings": asked.terms.settings != earlier.terms.settings,
            "expired": (asked.start - earlier.start) / 1e9 > lifetime,
        }
        return next((cause for cause, has_changed in changes.items() if has_changed), "unknown")


def _least_cached(model: str) -> int:
    """The shortest prompt that a model is sure to cache, by the highest figure published for its family."""
    if re.search(r"haiku|opus-(4[-.][5-9]\b|[5-9])|gemini.*pro", model):
        return 4096
    return 2048 if "gemini" in model else 1024


def _waste(usage: Usage, tokens: int, rates: PaidRates) -> float:
    """What a call cost over a hit. The missed tokens come first in the prompt, so they were written first."""
    written = min(usage.cache_write or 0, tokens)
    paid = written * rates.cache_write + (tokens - written) * rates.input
    return round(max(paid - tokens * rates.cache_read, 0.0), 12)
