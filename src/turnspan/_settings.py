"""Each setting is a keyword of `instrument` and a `TURNSPAN_*` variable; the keyword wins."""

import json
import math
import os
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from turnspan._base.errors import UsageError, nearest
from turnspan._base.faults import warn_once
from turnspan._checks import rules as flag_rules
from turnspan._checks.guard import Guard, read_guard
from turnspan._checks.policy import Policy
from turnspan._model import tags
from turnspan._read.formats.cost import PRICE_KEYS, Rates
from turnspan._text import redact
from turnspan._text.fit import DEFAULT_BYTES
from turnspan._text.messages import KINDS

PREFIX = "TURNSPAN_"
DEFAULT_JOURNAL = ".turnspan"
_STANDARD_CONTENT_SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def _switch(value: Any) -> bool:
    if str(value).lower() not in _TRUE + _FALSE:
        raise ValueError
    return str(value).lower() in _TRUE


def _words(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [word.strip() for word in value.split(",") if word.strip()]
    return list(value) if isinstance(value, Iterable) else [value]


def _positive(value: Any) -> float:
    if isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise ValueError
    return float(value)


def _kinds(known: Iterable[str]) -> Callable[[Any], frozenset[str]]:
    def read(value: Any) -> frozenset[str]:
        is_off = str(value).lower() in _FALSE
        chosen = frozenset(["none"] if is_off else [word.lower() for word in _words(value)])
        if chosen in ({"all"}, {"none"}):
            return frozenset(known if "all" in chosen else ())
        if not chosen.issubset(known):
            raise ValueError
        return chosen

    return read


def _redact(value: Any) -> frozenset[str]:
    chosen = _kinds(redact.KINDS)(value)
    # Asking for personal data as well must not switch off the default.
    return chosen and chosen | redact.DEFAULT_KINDS


def _object(value: Any) -> Any:
    return pkgutil.resolve_name(value) if isinstance(value, str) else value


def _having(method: str) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not hasattr(found := _object(value), method):
            raise ValueError
        return found

    return read


def _path(value: Any) -> Path:
    return Path(value).expanduser().absolute()


def _journal(value: Any) -> Path | bool:
    if str(value).lower() in (*_FALSE, "none"):
        return False
    path = _path(DEFAULT_JOURNAL if str(value).lower() in _TRUE else value)
    if path.is_file():
        raise ValueError("that is a file")
    return path


def _prices(value: Any) -> dict[str, Rates]:
    if isinstance(value, str) and value.startswith("{"):
        value = json.loads(value)
    elif isinstance(value, str | os.PathLike):
        value = json.loads(_path(value).read_bytes())
    for model, rates in value.items():
        sound = all(type(rate) in (int, float) and 0 <= rate < math.inf for rate in rates.values())
        if not (sound and {"input", "output"} <= rates.keys() <= set(PRICE_KEYS)):
            raise ValueError(
                f"{model!r} needs an input and an output price, each a number from 0 up with no quotes"
            )
    return {str(model): Rates(**rates) for model, rates in value.items()}


def _patterns(value: Any) -> tuple[re.Pattern[str], ...]:
    if isinstance(value, str) and value.startswith('["'):
        value = json.loads(value)
    patterns: Any = [value] if isinstance(value, str | re.Pattern) else value
    compiled = tuple(re.compile(pattern) for pattern in patterns)
    if not all(isinstance(pattern.pattern, str) for pattern in compiled):
        raise ValueError
    return compiled


def _exception_names(value: Any) -> tuple[type[BaseException] | str, ...]:
    chosen = tuple(_words(value))
    if not all(isinstance(kind, str) or issubclass(kind, BaseException) for kind in chosen):
        raise ValueError
    return chosen


def _pairs(text: str) -> dict[str, Any]:
    """Read `a=1,b=off,c`, where a bare name is switched on."""
    pairs: dict[str, Any] = {}
    for name, equals, value in (word.partition("=") for word in _words(text)):
        try:
            parsed = json.loads(value)
        except ValueError:
            parsed = _switch(value) if value.strip().lower() in _TRUE + _FALSE else value.strip()
        pairs[name.strip()] = parsed if equals else True
    return pairs


def _flags(value: Any) -> dict[str, float]:
    if value is False or str(value).lower() in ("off", "none"):
        return {}
    return flag_rules.tuned(_pairs(value) if isinstance(value, str) else value)


def _rules(value: Any) -> dict[str, Callable[..., Any]]:
    rules = map(_having("__call__"), _words(value))
    named = dict(value) if isinstance(value, Mapping) else {rule.__name__: rule for rule in rules}
    for name, rule in named.items():
        if not (re.fullmatch(r"\w{1,64}", name, re.ASCII) and callable(rule)):
            raise ValueError(f"{name!r} cannot name a flag")
    return named


def _guard(value: Any) -> Guard:
    if isinstance(value, str) and not re.fullmatch(r"[\w.]+:[\w.]+", value):
        given = json.loads(value) if value.startswith("{") else _pairs(value)
        return read_guard(given, lambda _, name: _object(name))
    if not isinstance(guard := _object(value), Guard):
        raise ValueError
    return guard


def _policy(value: Any) -> Policy:
    from turnspan._checks.policy_file import read_policy

    return read_policy(value)


def _targets(value: Any) -> tuple[str, ...]:
    targets = tuple(_words(value))
    if not all(re.fullmatch(r"(?:[\w.]+:)?\w+(?:\.\w+)*", target) for target in targets):
        raise ValueError
    return targets


def _tag_keys(most: int) -> Callable[[Any], tuple[str, ...]]:
    def read_keys(value: Any) -> tuple[str, ...]:
        keys = tuple(dict.fromkeys(_words(value)))
        if len(keys) > most or not all(map(tags.is_tag_key, keys)):
            raise ValueError
        return keys

    return read_keys


def _setting(
    read: Callable[[Any], Any],
    accepts: str,
    default: Any = None,
    *,
    make_default: Callable[[], Any] | None = None,
) -> Any:
    """A field of `Settings`. `read` converts a given value, and `accepts` goes in the error if it fails."""
    return field(
        default_factory=make_default or (lambda: default), metadata={"read": read, "accepts": accepts}
    )


_CALLABLE = "a callable, or its name as 'pkg.mod:name'"
_SWITCH = "true or false"
_TARGETS = "targets such as 'pkg.mod:Class.method', or bare names in the script"


@dataclass(slots=True, frozen=True)
class Settings:
    """Every setting, read and checked. docs/settings.md describes each."""

    content: frozenset[str] = _setting(
        _kinds(KINDS), f"all, none, or a list out of {', '.join(sorted(KINDS))}", KINDS
    )
    content_budget: float = _setting(_positive, "a number of bytes above 0", DEFAULT_BYTES)
    full_history: bool = _setting(_switch, _SWITCH, False)
    redact: frozenset[str] = _setting(
        _redact, f"all, none, or a list out of {', '.join(redact.KINDS)}", redact.DEFAULT_KINDS
    )
    redact_patterns: tuple[re.Pattern[str], ...] = _setting(
        _patterns, "a regular expression, or a list of them", ()
    )
    redactor: Callable[[str], str] | None = _setting(_having("__call__"), _CALLABLE)
    # None leaves these two on only where spans have nowhere else to go.
    journal: Path | bool | None = _setting(_journal, "a directory, or off")
    console: bool | None = _setting(_switch, _SWITCH)
    signing_key: Path | None = _setting(_path, "the path of an Ed25519 private key in PEM form")
    tracer_provider: Any = _setting(_having("get_tracer"), "an OpenTelemetry TracerProvider")
    meter_provider: Any = _setting(_having("get_meter"), "an OpenTelemetry MeterProvider")
    baggage: tuple[str, ...] = _setting(
        _tag_keys(tags.MOST_TAGS), f"up to {tags.MOST_TAGS} keys, such as 'user.id,tenant'", ()
    )
    metric_tags: tuple[str, ...] = _setting(_tag_keys(4), "up to 4 keys of tags, such as 'tenant,plan'", ())
    stream_usage: bool | None = _setting(_switch, _SWITCH)
    prices: Mapping[str, Rates] = _setting(
        _prices,
        'USD for a million tokens as {"model": {"input": 2.5, "output": 10}}, with cache_read and '
        "cache_write optional, or a JSON file of that",
        {},
    )
    parser: Callable[[str], Any] | None = _setting(_having("__call__"), _CALLABLE)
    control_flow: tuple[type[BaseException] | str, ...] = _setting(
        _exception_names, "exception classes, or their names", ()
    )
    idle_timeout: float = _setting(_positive, "a number of seconds above 0", 300.0)
    sigterm: bool = _setting(_switch, _SWITCH, True)
    flags: Mapping[str, float] = _setting(
        _flags,
        "off, or rules with off, on or a number: 'empty_thought=off,too_many_turns=40'",
        make_default=lambda: flag_rules.tuned({}),
    )
    rules: Mapping[str, Callable[..., Any]] = _setting(
        _rules, "named functions, or a dict of flag names and callables", {}
    )
    guard: Guard | None = _setting(
        _guard, "a Guard, its name as 'pkg.mod:name', or its arguments: 'max_turns=20,allow=search+read'"
    )
    policy: Policy | None = _setting(_policy, "the path of a TOML file")
    subprocesses: bool = _setting(_switch, _SWITCH, False)
    agent: tuple[str, ...] = _setting(_targets, _TARGETS, ())
    tool: tuple[str, ...] = _setting(_targets, _TARGETS, ())
    tools: tuple[str, ...] = _setting(_targets, _TARGETS, ())
    llm: tuple[str, ...] = _setting(_targets, _TARGETS, ())

    @property
    def guards(self) -> tuple[Guard, ...]:
        """Those that every run is under."""
        return tuple(filter(None, (self.guard, None if self.policy is None else self.policy.guard)))

    @property
    def flagging_rules(self) -> Mapping[str, Callable[..., Any]]:
        """The user's own rules, from the policy too."""
        return self.rules if self.policy is None else {**self.policy.rules, **self.rules}


_FIELDS = {setting.name: setting.metadata for setting in fields(Settings)}


def variable(name: str) -> str:
    return PREFIX + name.upper()


def read(name: str, value: Any, label: str) -> Any:
    try:
        return _FIELDS[name]["read"](value.strip() if isinstance(value, str) else value)
    except (ValueError, TypeError, AttributeError, ImportError, OSError, re.error) as error:
        if name == "policy" and isinstance(error, UsageError):
            raise UsageError(str(error)) from None  # it names the file and the line
        explained = str(error) and not (isinstance(error, TypeError | AttributeError) and name != "guard")
        cause = f" ({str(error).rstrip('.')})" if explained else ""
        raise UsageError(
            f"{label} cannot be {value!r:.200}{cause}. It accepts {_FIELDS[name]['accepts']}."
        ) from None


def warn_of_unknown_variables() -> None:
    """Warn of each `TURNSPAN_*` variable that is no setting. It is no error: a later version may know it."""
    known = [variable(name) for name in _FIELDS]
    for name in os.environ:
        if name.startswith(PREFIX) and name not in known:
            hint = nearest(name.removeprefix(PREFIX), [name.upper() for name in _FIELDS])
            warn_once(name, f"{name} is no setting, and is ignored.{hint}")


def load(keywords: Mapping[str, Any]) -> Settings:
    """Read the settings from `keywords` and the environment. Raises `UsageError` at a bad one."""
    for name in keywords.keys() - _FIELDS.keys():
        hint = nearest(name, _FIELDS) or f" The settings are {', '.join(_FIELDS)}."
        raise UsageError(f"There is no setting {name!r}.{hint}")
    chosen = {}
    for name in _FIELDS:
        if keywords.get(name) is not None:
            chosen[name] = read(name, keywords[name], f"The setting {name}")
        elif text := os.environ.get(variable(name), "").strip():
            # Env files of Docker and systemd pass quotes on as they were typed.
            quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
            chosen[name] = read(name, text[1:-1] if quoted else text, variable(name))
    switch = os.environ.get(_STANDARD_CONTENT_SWITCH, "").strip().lower()
    if switch in ("no_content", "event_only", "false"):
        chosen.setdefault("content", frozenset())
    elif switch not in ("span_only", "span_and_event", "true", ""):
        warn_once(
            _STANDARD_CONTENT_SWITCH,
            f"{_STANDARD_CONTENT_SWITCH} accepts NO_CONTENT, EVENT_ONLY, SPAN_ONLY, SPAN_AND_EVENT, true or "
            f"false, so {switch!r} is ignored and does not keep content off spans.",
        )
    return Settings(**chosen)
