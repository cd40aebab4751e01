"""`turnspan score`"""

import argparse
import json
import time

from turnspan._base.errors import UsageError
from turnspan._deliver.journal.signing import SigningKey
from turnspan._deliver.otlp import targets
from turnspan._model.scores import LateScore, checked_score, typed_score
from turnspan._offline import score_delivery
from turnspan._offline.cli import options
from turnspan._offline.journal.own_key import require_own_key
from turnspan._offline.printing.progress import show_progress
from turnspan._offline.printing.tables import print_json
from turnspan._text.terminal import harmless


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", help=f"{options.RUN_HELP}; the whole id if no journal has the run"
    )
    parser.add_argument(
        "scores",
        nargs="+",
        type=_name_and_value,
        metavar="NAME=VALUE",
        help="a value is true, false, pass, fail or a number",
    )
    options.add_journal(parser, writes=True)
    options.add_json(parser)


def _name_and_value(word: str) -> tuple[str, bool | float]:
    name, _, text = (part.strip() for part in word.partition("="))
    if (value := typed_score(text)) is None:
        raise argparse.ArgumentTypeError(
            f"{word!r:.100} is not NAME=VALUE with a value of true, false, pass, fail or a finite number"
        )
    try:
        return name, checked_score(name, value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main(arguments: argparse.Namespace) -> int:
    directory, has_backend = options.journal_directory(arguments), targets.endpoint() is not None
    try:
        run = score_delivery.find_run(directory, arguments.run, show_progress)
    except UsageError:
        if has_backend and not directory.is_dir():
            raise UsageError(f"with no journal in {directory}, give all 32 digits of the run's id") from None
        raise
    has_backend &= not run.is_retest
    if run.not_found and not has_backend:
        raise UsageError(f"{run.not_found}. To score a run in a backend, set OTEL_EXPORTER_OTLP_ENDPOINT")
    sanitizer, now = options.sanitizer(), time.time_ns()
    values = {sanitizer.name(name): value for name, value in arguments.scores}
    scores = [LateScore(run.id, name, value, now) for name, value in values.items()]
    places = []
    if not run.not_found:
        key = SigningKey(path) if (path := options.signing_key()) else None
        require_own_key(key, run.signers)
        score_delivery.store(scores, run, directory, key)
        places.append(f"stored in {directory}")
    elif directory.is_dir():
        options.warn(f"the journal in {directory} lacks this run, so only the backend gets the score")
    kept_in = None if run.not_found else directory
    why = score_delivery.send(scores, run, "turnspan", kept_in) if has_backend else None
    if is_sent := has_backend and why is None:
        places.append("sent to the backend")
    if arguments.json:
        print_json({"run_id": run.id, "scores": values, "stored": not run.not_found, "sent": is_sent})
    elif places:
        given = ", ".join(f"{name}={json.dumps(value)}" for name, value in values.items())
        print(harmless(f"Run {run.id}: {given}, {' and '.join(places)}."))
    if why:
        advice = "`turnspan doctor` tests it" if run.not_found else "`turnspan export` sends it later"
        options.warn(f"the endpoint did not take the score ({why}); {advice}")
    return 1 if why else 0
