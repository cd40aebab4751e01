"""Asking a second model whether each turn of a run follows from what came before."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import openai

from turnspan._base.errors import UsageError
from turnspan._model import names
from turnspan._model.entries import Attributes
from turnspan._model.recorded import Evaluation, RecordedRun
from turnspan._model.records import Reply, text_of
from turnspan._offline import verdicts
from turnspan._offline.audit.facts import kinds_of
from turnspan._offline.judge.window import INSTRUCTIONS, Window, windows
from turnspan._offline.verdicts import NO_VERDICT, Verdict
from turnspan._read.formats.cost import Rates, call_cost
from turnspan._read.formats.openai_chat import read_reply
from turnspan._text.fit import cut
from turnspan._text.messages import TURN_KINDS
from turnspan._text.sanitizer import Sanitizer
from turnspan._wrap.requests.exchanges import own_requests

NEEDED_KINDS = TURN_KINDS | {"messages"}

_WINDOW_CHARACTERS = 16_000
_SMALLEST_WINDOW = 1000
_TIMEOUT_SECONDS = 300
_FAILURES_IN_A_ROW = 3
_TOO_LONG = re.compile(r"context|too long|too large|too many tokens", re.IGNORECASE)
_FIELDS = {
    "reasoning": {"type": "string", "maxLength": 600},
    "thought_follows": {"type": "boolean"},
    "action_follows": {"type": "boolean"},
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
# An endpoint that refuses these is asked without them.
_OPTIONS = {
    "temperature": 0,
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "verdict", "strict": True, "schema": _SCHEMA},
    },
}


def _connect() -> openai.OpenAI:
    url, key = (
        os.environ.get(name, "").strip().strip("'\"") for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY")
    )
    if not url and not key:
        raise UsageError(
            "--judge needs an endpoint: set OPENAI_API_KEY, or OPENAI_BASE_URL for a server of your own"
        )
    if url and not re.match(r"https?://[^\s/]", url, re.IGNORECASE):
        raise UsageError(
            "OPENAI_BASE_URL must start with http:// or https://, as http://localhost:8080/v1 does"
        )
    try:
        urlsplit(url).port  # noqa: B018
    except ValueError:
        raise UsageError("OPENAI_BASE_URL is not a URL: see its host and port") from None
    if not (key.isascii() and key.isprintable()):
        raise UsageError("OPENAI_API_KEY holds a character that no key has")
    # A local server takes any key, but the client insists on one.
    return openai.OpenAI(
        base_url=url or "https://api.openai.com/v1", api_key=key or "unused", timeout=_TIMEOUT_SECONDS
    )


def _lacking(run: RecordedRun) -> list[str]:
    return sorted(NEEDED_KINDS - kinds_of(run))


class Judge:
    """A model that is asked about each turn, with a count of its verdicts and their cost."""

    def __init__(
        self, model: str, sanitizer: Sanitizer, prices: Mapping[str, Rates], *, explains: bool
    ) -> None:
        self.model = model
        self.labels: Counter[str] = Counter()  # of the verdicts that this judge asked for
        self.cost = 0.0
        self.unpriced_calls = 0
        # The reasoning may quote the run, so it is kept only if the content setting allows all that was read.
        self._sanitizer, self._prices, self._explains = sanitizer, prices, explains
        self._client = _connect()
        self.host = self._client.base_url.host
        self._options = dict(_OPTIONS)
        self._characters = _WINDOW_CHARACTERS
        self._failures = 0

    def close(self) -> None:
        self._client.close()

    def evaluations(self, run: RecordedRun) -> Iterator[Evaluation]:
        """Ask about each turn on which this model has given no verdict yet, and yield the verdicts."""
        for window in () if _lacking(run) else self._unjudged(run):
            more: Attributes = {verdicts.MODEL: self.model}
            try:
                reply = self._ask(window)
            except openai.APIError as error:
                verdict = Verdict(f"The call failed: {self._tolerate(error)}")
            else:
                self._failures = 0
                verdict = verdicts.read_verdict(text_of(reply.message))
                more |= self._spending(reply)
            if self._explains:
                more[names.EVALUATION_EXPLANATION] = cut(self._sanitizer.text(verdict.explanation))
            self.labels[verdict.label] += 1
            yield verdicts.as_evaluation(run, window.turn, verdict, more)

    def gap(self, run: RecordedRun) -> str | None:
        """Return why some turn of the run is still without a verdict, or None if none is."""
        if absent := _lacking(run):
            return f"content was not recorded ({', '.join(absent)})"
        turns = [str(window.turn.index) for window in self._unjudged(run)]
        listed = ", ".join(turns[:10]) + (f" and {len(turns) - 10:,} more" if len(turns) > 10 else "")
        return f"no verdict on turn{'s' * (len(turns) > 1)} {listed}" if turns else None

    def _unjudged(self, run: RecordedRun) -> Iterator[Window]:
        judged = verdicts.stored(run)
        return (window for window in windows(run) if (window.turn.index, self.model) not in judged)

    def _ask(self, window: Window) -> Reply:
        """Send one window, and again with less text or fewer options while the endpoint refuses it."""
        options, characters = dict(self._options), self._characters
        while True:
            messages = [
                {"role": "system", "content": INSTRUCTIONS},
                {"role": "user", "content": window.text(characters)},
            ]
            body = {"model": self.model, "messages": messages, **options}
            try:
                with own_requests():  # this process may be traced, as under `opentelemetry-instrument`
                    answer: Any = self._client.post("/chat/completions", cast_to=object, body=body)
            except ValueError:
                answer = None  # not JSON, whatever its header said
            except openai.APIStatusError as error:
                if error.status_code not in (400, 413, 422):
                    raise
                if (
                    error.status_code == 413 or _TOO_LONG.search(error.message)
                ) and characters > _SMALLEST_WINDOW:
                    characters //= 2
                elif options:
                    for name in [name for name in options if name in error.message] or list(options):
                        del options[name]
                else:
                    raise
                continue
            self._options, self._characters = options, characters
            return read_reply(answer if type(answer) is dict else {})

    def _tolerate(self, error: openai.APIError) -> str:
        """Return what went wrong, or raise `UsageError` if the next call would fare no better."""
        said = error.message if error.__cause__ is None else f"{error.message} {error.__cause__}"
        said = cut(self._sanitizer.text(said.replace(self._client.api_key, "…")), 400)
        self._failures += 1
        is_refusal = getattr(error, "status_code", None) in (401, 402, 403, 404)
        is_absent = isinstance(error, openai.APIConnectionError) and not self.labels
        if is_refusal or is_absent or self._failures >= _FAILURES_IN_A_ROW:
            kept = self.labels.total() - self.labels[NO_VERDICT]
            rest = " The verdicts so far are kept, and the next audit goes on from there." if kept else ""
            raise UsageError(
                f"the judge {self.model} at {self.host} cannot be asked: {said.rstrip('.')}.{rest}"
            )
        return said

    def _spending(self, reply: Reply) -> Attributes:
        usage = reply.usage
        models, url = (reply.model, self.model), str(self._client.base_url)
        cost = call_cost(usage, models, self._prices, url, reply.service_tier)
        self.cost += cost or 0
        self.unpriced_calls += cost is None
        spent = {
            verdicts.INPUT_TOKENS: usage.input,
            verdicts.OUTPUT_TOKENS: usage.output,
            verdicts.COST: cost,
        }
        return {name: number for name, number in spent.items() if number is not None}
