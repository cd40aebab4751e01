"""Recording runs into a journal through the real client, and auditing it."""

import contextlib
import json

from support.loops import native_loop, opening
from support.model import Model

import turnspan
from turnspan._offline import cli


@contextlib.contextmanager
def recording(**settings):
    turnspan.instrument(journal="journal", console=False, **settings)
    yield
    turnspan.uninstrument()


def solve(*replies, name="solve", question="Where is order 7?", agent=None, **tools):
    turnspan.agent(name, **agent or {})(native_loop)(
        Model(*replies).client(), tools or None, opening(question)
    )


def command(capsys, name, *words):
    """The exit status, stdout and stderr, less the progress that a slow machine adds."""
    capsys.readouterr()
    status = cli.main([name, "--journal", "journal", *words])
    out, err = capsys.readouterr()
    return status, out, "".join(line for line in err.splitlines(True) if not line.endswith("%\n"))


def audit(capsys, *words):
    return command(capsys, "audit", *words)


def reports(capsys, *words):
    return json.loads(audit(capsys, "--json", *words)[1])


def findings(capsys, *words):
    return [
        (found["turn"], found["rule"]) for report in reports(capsys, *words) for found in report["findings"]
    ]
