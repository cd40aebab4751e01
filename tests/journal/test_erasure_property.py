"""Random histories of writes, erasures, prunes and tampering, judged by both verifiers and by a model.

Set ERASURE_HISTORIES to try more of them.
"""

import os
import random

import pytest
from journal import independent
from journal.forgery import segments
from journal.history import History, name_of
from journal.tampering import CHAIN, HEADS, KEY, TAMPERINGS

from turnspan._model import names
from turnspan._offline import cli
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.verify import verify

STEPS = ["write"] * 3 + ["erase"] * 2 + ["erase_in_part", "restore_an_old_copy", "checkpoint", "prune"]


def verdict(folder, history, level):
    """What both verifiers say. Each level also has what the one before it has."""
    heads = history.saved_heads if level != CHAIN else []
    keys = [history.public_key] if level == KEY else []
    result = verify(folder, heads=heads, public_keys=keys, allow_open=True)
    try:
        count = independent.verify(folder, *keys, heads=heads, allow_open=True)
    except independent.Invalid as error:
        assert result.problems, f"only the independent verifier objects: {error}"
    else:
        assert (result.problems, result.records) == ([], count)
    return result


def assert_no_trace(folder, runs):
    for path in filter(os.path.isfile, folder.rglob("*")):
        stored = path.read_bytes()
        assert not [secret for run in runs for secret in run.secrets if secret.encode() in stored], path


def assert_read_back(folder, runs):
    present = set(map(name_of, segments(folder)))
    with Journal(folder) as journal:
        found = {run.id: run for run in journal.runs()}
    for run in runs:
        read = found[run.story.id]
        said = [
            (turn.span.content[names.THOUGHT], turn.span.content[names.OBSERVATION]) for turn in read.turns
        ]
        assert (read.whole, read.finished, said) == (True, True, run.said)
        scores = [None, *(value for name, value in run.scores if name in present)]
        assert read.span.attributes.get(names.SCORE_PREFIX + "helpful") == scores[-1]
    return set(found)


def check_honest(history):
    result = verdict(history.folder, history, KEY)
    assert not result.problems
    unerased = {note.file for note in result.notes if note.kind == "unerased"}
    assert unerased == {path.name for path in history.restored}
    found = assert_read_back(history.folder, history.whole)
    if not history.restored:
        assert_no_trace(history.folder, [run for run in history.runs if run.erased])
        assert found == {run.story.id for run in history.kept}


def check_tampering(history, tamper):
    folder = history.copy()
    if level := tamper(folder, history.rng):
        if level != CHAIN:
            assert not verdict(folder, history, HEADS if level == KEY else CHAIN).problems, tamper.__name__
        assert verdict(folder, history, level).problems, tamper.__name__


def check_proof(history):
    families = [history.with_nested([run]) for run in history.whole]
    if families := [family for family in families if set(family) <= set(history.whole)]:
        shown, target = history.rng.choice(families), history.root / "proof"
        history.cli(history.folder, "export", shown[0].story.id, "--to", target, "--proof")
        assert not verdict(target, history, KEY).problems
        assert assert_read_back(target, [run for run in history.whole if run in shown]) == {
            run.story.id for run in shown
        }
        # A nested run names its parent.
        assert_no_trace(target, [run for run in history.runs if run not in [*shown, shown[0].parent]])


@pytest.mark.parametrize("seed", range(int(os.environ.get("ERASURE_HISTORIES", "4"))))
def test_the_verifiers_agree_with_each_other_and_with_the_model(seed, tmp_path, capsys, monkeypatch):
    def run(folder, name, *words):
        status = cli.main([name, "--journal", str(folder), *map(str, words)])
        printed = capsys.readouterr()
        assert status == 0, (name, words, printed)
        return printed.out

    rng = random.Random(seed)
    history = History(tmp_path, rng, run, versions=[2, 2] if seed % 3 == 0 else [1, 2, 1])
    monkeypatch.setenv("TURNSPAN_SIGNING_KEY", str(history.key))
    for step in ["write", "write", *rng.sample(STEPS, len(STEPS)), "write", "erase"]:
        getattr(history, step)()
        check_honest(history)
    for tamper in TAMPERINGS:
        check_tampering(history, tamper)
    if all(writer.version == 2 for writer in history.writers):
        check_proof(history)
