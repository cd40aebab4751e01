import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import programs, signed
from support.model import Model
from support.wire import call

PATIENCE = 90  # seconds; only a failing test waits so long


def decide(request):
    """Looks the order up and answers. Asked `forever`, it never stops looking."""
    question, last = request["messages"][0]["content"], request["messages"][-1]
    time.sleep(0.02)  # so that runs are under way when the signal comes
    if last["role"] == "tool" and question != "forever":
        return f"Order {question} has shipped."
    return call("lookup", order=str(len(request["messages"])))


class Deployment:
    """shop.py, served by a real command under `turnspan run`, with a guard and a signed journal."""

    def __init__(self, receiver, model):
        self.receiver, self.model = receiver, model
        self.process = None
        self._log = Path("server.log")

    def start(self, *command):
        shutil.copy(Path(__file__).with_name("shop.py"), ".")
        env = {**os.environ, **self.receiver.environment, **self.model.environment, **signed.environment()}
        env["PATH"] = os.pathsep.join([str(Path(programs.TURNSPAN).parent), env["PATH"]])
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [programs.TURNSPAN, "run", "--guard", "max_turns=3", *command],
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log(self):
        return self._log.read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.05)
        return result

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def answered_runs(self):
        runs = self.receiver.spans().runs
        return [run["react.answer"] for run in runs if run["react.run.outcome"] == "final"]

    def assert_delivered(self, answers):
        """While it serves: each answer's run arrives."""
        self.wait_until(lambda: {each["answer"] for each in answers} <= set(self.answered_runs()))

    def assert_nothing_lost(self, answers):
        """Once it has stopped: each answer has one run, each call has its span, and the journal is signed."""
        [stopped] = [each for each in answers if each["question"] == "forever"]
        assert stopped["answer"] == "Blocked"
        given = [each["answer"] for each in answers if each is not stopped]
        assert given == [f"Order {each['question']} has shipped." for each in answers if each is not stopped]
        assert sorted(self.answered_runs()) == sorted(given)

        spans = self.receiver.spans()
        assert [run["react.run.outcome"] for run in spans.runs if "react.answer" not in run] == ["blocked"]
        assert len(spans.chats) == len(self.model.requests)
        assert {(run["gen_ai.agent.name"], run.resource["service.name"]) for run in spans.runs} == {
            ("shop", "shop")
        }
        signed.assert_verifies()
        assert "turnspan:" not in self.log(), self.log()


@pytest.fixture
def deployment(receiver):
    with Model(decide=decide) as model:
        deployment = Deployment(receiver, model)
        yield deployment
        if deployment.process is not None:
            with suppress(ProcessLookupError):
                os.killpg(deployment.process.pid, signal.SIGKILL)
            deployment.process.wait()
