"""Web servers are stopped by SIGTERM under load, and every answer has its run."""

import itertools
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

UVICORN = "uvicorn shop:asgi --host 127.0.0.1 --port 0"
GUNICORN = "gunicorn shop:wsgi --bind 127.0.0.1:0 --no-control-socket"
# The command, how many processes serve, and its status after SIGTERM, which is the same without turnspan.
SERVERS = {
    "uvicorn": (UVICORN, 1, -signal.SIGTERM),
    "uvicorn workers": (f"{UVICORN} --workers 2", 2, 0),
    "uvicorn reload": (f"{UVICORN} --reload", 1, 0),
    "gunicorn sync": (f"{GUNICORN} --workers 2", 2, 0),
    "gunicorn gevent": (f"{GUNICORN} --workers 2 --worker-class gevent", 2, 0),
    "gunicorn preload": (f"{GUNICORN} --workers 2 --preload", 2, 0),
}
CLIENTS = 4


@pytest.mark.parametrize(("command", "workers", "status"), SERVERS.values(), ids=SERVERS)
def test_every_answer_has_its_run(deployment, command, workers, status):
    deployment.start(*command.split())
    url = deployment.wait_until(lambda: re.search(r"http://127\.0\.0\.1:[1-9]\d*", deployment.log()))[0]
    answers, numbers, stopping, stopped = [], itertools.count(), threading.Event(), threading.Event()

    def ask(question):
        answers.append(requests.get(f"{url}/{question}", timeout=90).json())

    def load():
        while not stopped.is_set():
            try:
                ask(next(numbers))
            except requests.ConnectionError:  # it is not listening yet, or no longer
                if stopping.is_set():
                    return
                stopped.wait(0.05)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(load) for _ in range(CLIENTS)]
        try:
            deployment.wait_until(lambda: len({each["process"] for each in answers}) == workers)
            ask("forever")
            deployment.assert_delivered([each for each in answers if each["question"] != "forever"])
            enough = len(answers) + 10
            deployment.wait_until(lambda: len(answers) >= enough)
            stopping.set()
            assert deployment.stop() == status, deployment.log()
        finally:
            stopped.set()
    for client in clients:
        client.result()
    deployment.assert_nothing_lost(answers)
