"""Filling in the templates. Only one run is in memory at a time."""

import base64
import hashlib
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from turnspan._model import names
from turnspan._model.recorded import RecordedRun
from turnspan._review import verdicts
from turnspan._review.report.checks import JournalChecks
from turnspan._review.report.runs import Overview, RunHeadline, RunView
from turnspan._text.terminal import counted, dollars, duration, harmless
from turnspan._version import VERSION

MOST_CHARACTERS = 50_000  # of one text
_PACKAGE = __name__.rpartition(".")[0]
_CHUNK_CHARACTERS = 1 << 20


def _visible(value: Any) -> Any:
    """Spell out control characters, so that a text cannot reorder what stands beside it."""
    if isinstance(value, Markup | int | float):
        return value
    return harmless(str(value).replace("\r\n", "\n"))


def _utc(nanoseconds: int, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(nanoseconds // 10**9, UTC).strftime(form)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=counted, dollars=dollars, duration=duration, utc=_utc, thousands="{:,}".format
    )
    environment.globals.update(names=names, MOST_CHARACTERS=MOST_CHARACTERS, JUDGE_MODEL=verdicts.MODEL)
    return environment


def _asset(name: str) -> tuple[Markup, str]:
    """Return a file's text, and the hash by which the Content-Security-Policy allows it."""
    text = resources.files(_PACKAGE).joinpath(name).read_text(encoding="utf-8")
    return Markup(text), "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def render(
    runs: Iterable[RecordedRun], run_ids: Collection[str], checked: JournalChecks, scope: str
) -> Iterator[str]:
    """Yield the page in pieces. `run_ids` are those of `runs`, and `scope` says how they were chosen."""
    environment, summaries = _environment(), []
    (style, style_hash), (script, script_hash) = _asset("report.css"), _asset("report.js")
    # The list of runs comes first and is made from the records, not the index, so their sections wait.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as sections:
        for run in runs:
            summaries.append(summary := RunHeadline.of(run, checked))
            view = RunView(run, summary, checked)
            template = environment.get_template("run.html")
            sections.writelines(template.generate(run=view, run_ids=run_ids, checked=checked))
        sections.seek(0)
        yield from environment.get_template("page.html").generate(
            overview=Overview(summaries),
            sections=map(Markup, iter(lambda: sections.read(_CHUNK_CHARACTERS), "")),
            unreadable=sorted(set(run_ids).difference(summary.id for summary in summaries)),
            checked=checked,
            scope=scope,
            written=time.time_ns(),
            version=VERSION,
            style=style,
            style_hash=style_hash,
            script=script,
            script_hash=script_hash,
        )
