import json
from dataclasses import dataclass

import pytest

from turnspan._offline import cli


@dataclass
class Printed:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def command(folder, capsys, monkeypatch):
    """Runs a turnspan command on the journal in `folder`."""
    monkeypatch.setenv("COLUMNS", "120")

    def run(name, *words):
        capsys.readouterr()
        try:
            status = cli.main([name, "--journal", str(folder), *map(str, words)])
        except SystemExit as refusal:
            status = refusal.code
        return Printed(status, *capsys.readouterr())

    return run
