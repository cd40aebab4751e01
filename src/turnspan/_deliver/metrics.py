"""Metrics with bounded labels. They count every run, sampled or not."""

import os
import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from opentelemetry.metrics import CallbackOptions, Histogram, Meter, MeterProvider, Observation

from turnspan._base.faults import report
from turnspan._base.gevent import native_rlock
from turnspan._base.locks import RLock
from turnspan._base.version import VERSION
from turnspan._deliver.spans import OpenSpan
from turnspan._model import names

OTHER = "_other"
Labels = tuple[tuple[str, str | None], ...]

# The most distinct values of a label in one process. Later ones are counted as OTHER.
_LABEL_LIMITS = {names.PROMPT_HASH: 50, names.TOOL_NAME: 200, names.ERROR_TYPE: 50}
_DEFAULT_LABEL_LIMIT = 100
# Labels with a fixed set of values, which are kept however many series there are.
_CLOSED = (
    names.SOURCE,
    names.CACHE_MISS_CAUSE,
    names.TOKEN_TYPE,
    names.RUN_OUTCOME,
    names.TURN_OUTCOME,
    names.PERMISSIONS_VERDICT,
)
_SERIES_LIMIT = 2000
_TAGGED_SERIES_LIMIT = 1500
_REMEMBERED_LABEL_SETS = 4096


def _doubling(first: float, count: int, factor: int = 2) -> list[float]:
    return [first * factor**step for step in range(count)]


HISTOGRAMS: dict[str, tuple[str, str, list[float]]] = {
    names.METRIC_TOKEN_USAGE: ("{token}", "Tokens in one model call", _doubling(1, 14, factor=4)),
    names.METRIC_CALL_DURATION: ("s", "Duration of a model call", _doubling(0.01, 14)),
    names.METRIC_FIRST_CHUNK: ("s", "Time to a stream's first chunk", _doubling(0.01, 14)),
    names.METRIC_TOOL_DURATION: ("s", "Duration of a tool call", _doubling(0.01, 14)),
    names.METRIC_RUN_DURATION: ("s", "Duration of a run", _doubling(0.1, 13)),
    names.METRIC_TURN_DURATION: ("s", "Duration of a turn", _doubling(0.05, 14)),
    names.METRIC_RUN_TURNS: (
        "{turn}",
        "Turns in a run",
        [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 1024],
    ),
}
_COUNTERS = {
    names.METRIC_RUNS: ("{run}", "Runs that ended"),
    names.METRIC_TURNS: ("{turn}", "Turns that ended"),
    names.METRIC_COST: ("{USD}", "Cost of model calls"),
    names.METRIC_TOKENS: ("{token}", "Input and output tokens"),
    names.METRIC_CACHED_TOKENS: ("{token}", "Input tokens read from the provider's cache"),
    names.METRIC_SOURCE_COST: ("{USD}", "Cost of model calls, by where their tokens came from"),
    names.METRIC_CACHE_WASTED: ("{USD}", "Extra cost of tokens that missed the provider's cache"),
    names.METRIC_UNPRICED_CALLS: ("{call}", "Model calls whose cost is unknown"),
    names.METRIC_TOOL_ERRORS: ("{error}", "Tool calls that failed"),
    names.METRIC_VERDICTS: ("{call}", "Tool calls by permission verdict"),
    names.METRIC_FLAGS: ("{flag}", "Flags set on turns"),
    names.METRIC_LOST_SPANS: ("{span}", "Spans that could not be delivered"),
}


class Metrics:
    """Our counters and histograms on one meter, with a limit on the values of each label.

    Counters are summed here and observed at export, which costs a tenth of `Counter.add`.
    """

    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter(names.SCOPE, VERSION)
        self._provider = weakref.ref(provider)
        self._lock = native_rlock()  # far quicker than ours, and nothing waits while it holds this
        self._values: dict[str, set[str]] = defaultdict(set)
        self._bounded: dict[Labels, tuple[Labels, dict[str, str]]] = {}
        self._series: set[Labels] = set()
        self._totals: dict[str, dict[Labels, float]] = {}
        self._histograms: dict[str, Histogram] = {
            name: meter.create_histogram(name, unit, summary, explicit_bucket_boundaries_advisory=buckets)
            for name, (unit, summary, buckets) in HISTOGRAMS.items()
        }
        self._make_counters(meter)
        _living.add(self)

    def _make_counters(self, meter: Meter) -> None:
        for name, (unit, summary) in _COUNTERS.items():
            totals = self._totals[name] = {}
            meter.create_observable_counter(name, [partial(self._observe, totals)], unit, summary)

    def after_fork(self) -> None:
        """Forget the parent's totals, which are the parent's to report."""
        for totals in self._totals.values():
            totals.clear()
        self._totals, self._lock = {}, native_rlock()

    def _totals_in_child(self, name: str) -> dict[Labels, float]:
        """Make counters on a new meter, since the old one would subtract the parent's totals from ours."""
        with _renewing:
            if name not in self._totals and (provider := self._provider()) is not None:
                own = {"process.pid": os.getpid()}
                self._make_counters(provider.get_meter(names.SCOPE, VERSION, attributes=own))
            return self._totals.get(name, {})

    def count(self, name: str, labels: Labels, amount: float = 1) -> None:
        """Add to a counter. A label whose value is None is left out."""
        try:
            key = (self._bounded.get(labels) or self._bound(labels))[0]
            if (totals := self._totals.get(name)) is None:
                totals = self._totals_in_child(name)
            with self._lock:
                totals[key] = totals.get(key, 0) + amount
        except Exception as error:
            report("recording metrics", error)

    def record(self, name: str, labels: Labels, value: float, span: OpenSpan) -> None:
        """Record a value in a histogram. `span` is where its exemplar leads."""
        try:
            attributes = (self._bounded.get(labels) or self._bound(labels))[1]
            self._histograms[name].record(value, attributes, span.context)
        except Exception as error:
            report("recording metrics", error)

    def _bound(self, labels: Labels) -> tuple[Labels, dict[str, str]]:
        """Put OTHER for each value past its limit, and give the labels as a key and as attributes."""
        with self._lock:
            attributes = {key: self._admit(key, value) for key, value in labels if value is not None}
            key: Labels = tuple(attributes.items())
            if key not in self._series and len(self._series) >= _TAGGED_SERIES_LIMIT:
                # Tags give way first, to leave room for new agents, models and tools.
                attributes |= {name: OTHER for name in attributes if name.startswith(names.TAG_PREFIX)}
                key = tuple(attributes.items())
            if key not in self._series and len(self._series) >= _SERIES_LIMIT:
                attributes = {name: value if name in _CLOSED else OTHER for name, value in attributes.items()}
                key = tuple(attributes.items())
            self._series.add(key)
            if len(self._bounded) >= _REMEMBERED_LABEL_SETS:
                self._bounded.clear()
            self._bounded[labels] = (key, attributes)
            return key, attributes

    def _admit(self, label: str, value: str) -> str:
        seen = self._values[label]
        if value not in seen and len(seen) >= _LABEL_LIMITS.get(label, _DEFAULT_LABEL_LIMIT):
            return OTHER
        seen.add(value)
        return value

    def _observe(self, totals: dict[Labels, float], _: CallbackOptions) -> Iterable[Observation]:
        with self._lock:
            found = list(totals.items())
        return [Observation(total, {key: value or "" for key, value in labels}) for labels, total in found]


def _forget_parents_totals() -> None:
    for metrics in list(_living):
        metrics.after_fork()


_living: "weakref.WeakSet[Metrics]" = weakref.WeakSet()
_renewing = RLock()

# Not through `Destinations`, since an application's provider goes on reporting after `uninstrument`.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_totals)
