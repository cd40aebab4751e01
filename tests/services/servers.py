"""Starting, asking and stopping the servers that tests/services/run installs."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CONFIG = ROOT / "collector-config"
INSTALLED = ROOT / ".services"
CONDA = INSTALLED / "conda/bin"


def need_own_network():
    """Some servers cannot be kept to loopback, and all use fixed ports."""
    if not Path("/proc/self/net/route").exists() or Path("/proc/self/net/route").read_text().count("\n") > 1:
        pytest.fail("Use `make test-services`, which gives the servers a network of their own.")


def eventually(check, what, seconds=120, pause=0.25):
    """The first true result of `check`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(requests.ConnectionError):
            if result := check():
                return result
        time.sleep(pause)
    pytest.fail(f"Waited {seconds} s for {what}.")


def listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def get(url, **parameters):
    response = requests.get(url, params=parameters, timeout=60)
    assert response.ok, f"{response.status_code} {response.text}\n{parameters}"
    return response.json()


@contextlib.contextmanager
def server(command, folder, ready, **variables):
    need_own_network()
    log = folder / "server.log"
    with log.open("a") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def started():
        assert process.poll() is None, log.read_text()[-3000:]
        return ready()

    try:
        eventually(started, f"{command[0]} to start; see {log}", seconds=300)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def python(*arguments, **variables):
    """Runs Python with only these OTEL_ and TURNSPAN_ variables."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "TURNSPAN_"))
    }
    return subprocess.run(
        [sys.executable, *arguments], env=inherited | variables, capture_output=True, text=True, timeout=240
    )


def run_workload(*words, **variables):
    result = python(HERE / "workload.py", *words, **variables)
    assert result.returncode == 0, result.stderr
    return result
