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

from turnspan._base.version import VERSION
from turnspan._checks.policy import Policy
from turnspan._model import names
from turnspan._model.recorded import RecordedRun
from turnspan._offline import verdicts
from turnspan._offline.journal.family import Family
from turnspan._offline.profile import words
from turnspan._offline.report import outcomes
from turnspan._offline.report.checks import JournalChecks
from turnspan._offline.report.damage import Damage, mark_of
from turnspan._offline.report.figures import time_taken
from turnspan._offline.report.layout import json_layout, markdown_layout
from turnspan._offline.report.overview import Overview, RunHeadline
from turnspan._offline.report.policy import flag_breaches
from turnspan._offline.report.runs import RunView
from turnspan._offline.report.transcripts import Transcripts
from turnspan._offline.report.turns import ModelCallView
from turnspan._offline.report.waterfall import anchor_of, name_of, rows_of
from turnspan._text.terminal import counted, dollars, duration, harmless

MOST_CHARACTERS = 50_000  # of one text
_PACKAGE = __name__.rpartition(".")[0]
_CHUNK_CHARACTERS = 1 << 20
# Each list is joined in this order, and a later file may use or override what an earlier one defines.
_STYLES = (
    "document.css",
    "overview.css",
    "run.css",
    "layout.css",
    "waterfall.css",
    "sources.css",
    "controls.css",
    "narrow.css",
    "print.css",
)
_SCRIPTS = ("page.js", "place.js", "folds.js", "sort.js", "filter.js", "steps.js", "address.js", "start.js")


def _visible(value: Any) -> Any:
    """Spell out control characters, so that a text cannot reorder what stands beside it."""
    if isinstance(value, Markup | int | float):
        return value
    return harmless(str(value).replace("\r\n", "\n"))


def _utc(nanoseconds: int, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(nanoseconds // 10**9, UTC).strftime(form)


def _environment(damage: Damage) -> jinja2.Environment:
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
    environment.filters.update(told=damage.told, mark=mark_of, visible=_visible)
    environment.filters.update(json_layout=json_layout, markdown_layout=markdown_layout)
    environment.filters.update(name=name_of, anchor=anchor_of, rows=rows_of, took=time_taken)
    environment.filters.update(model_call=ModelCallView.of)
    environment.globals.update(MEANINGS=outcomes.MEANINGS, SOURCES=words.SOURCES, CAUSES=words.CAUSES)
    environment.globals.update(names=names, MOST_CHARACTERS=MOST_CHARACTERS, JUDGE_MODEL=verdicts.MODEL)
    return environment


def _asset(folder: str, files: Iterable[str]) -> tuple[Markup, str]:
    """Return the files as one text, and the hash by which the Content-Security-Policy allows it."""
    text = "\n".join(
        (resources.files(_PACKAGE) / folder / name).read_text(encoding="utf-8") for name in files
    )
    return Markup(text), "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def render(
    runs: Iterable[tuple[RecordedRun, Family]],
    run_ids: Collection[str],
    transcripts: Transcripts,
    checked: JournalChecks,
    scope: str,
    policy: Policy | None = None,
) -> Iterator[str]:
    """Yield the page in pieces. `run_ids` are those of `runs`, and `scope` says how they were chosen."""
    damage = Damage(checked.verification.problems)
    environment, summaries = _environment(damage), []
    (style, style_hash), (script, script_hash) = _asset("styles", _STYLES), _asset("scripts", _SCRIPTS)
    # The list of runs comes first and is made from the records, not the index, so their sections wait.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as sections:
        for run, family in runs:
            not_checked = {} if policy is None else flag_breaches(run, policy)
            summaries.append(summary := RunHeadline.of(run, damage.of(run)))
            view = RunView(run, family, summary, transcripts.read(run))
            template = environment.get_template("run.html")
            sections.writelines(
                template.generate(run=view, run_ids=run_ids, checked=checked, not_checked=not_checked)
            )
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
