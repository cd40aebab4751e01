"""Recording runs on a clock that can jump, and reading their profile back through the command."""

import contextlib
import io
import json
import time
from unittest import mock

from turnspan._offline import cli


@contextlib.contextmanager
def jumping_clock():
    """Gives a function that moves `time.time_ns` on by some seconds."""
    real, ahead = time.time_ns, 0

    def wait(seconds):
        nonlocal ahead
        ahead += seconds * 10**9

    with mock.patch("time.time_ns", lambda: real() + ahead):
        yield wait


def profile_of(journal):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert cli.main(["profile", "--journal", str(journal), "--json"]) == 0
    return json.loads(printed.getvalue())
