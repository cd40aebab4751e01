"""A Celery worker is stopped by SIGTERM with tasks under way, and every task that ran has its run."""

import json
from pathlib import Path

import celery


def answers():
    lines = Path("answers.jsonl").read_text().split("\n")
    return [json.loads(line) for line in lines[:-1]]


def test_every_task_has_its_run(deployment):
    Path("queue").mkdir()
    Path("answers.jsonl").touch()
    producer = celery.Celery(broker="filesystem://", set_as_current=False)
    producer.conf.broker_transport_options = {
        "data_folder_in": "queue",
        "data_folder_out": "queue",
        "control_folder": "control",
    }
    # All are queued first, since this broker's reader may take a file that is half written.
    with producer:
        for question in ["forever", *map(str, range(1000))]:
            producer.send_task("ask", [question])

    options = "--pool prefork --concurrency 2 --prefetch-multiplier 0 --without-mingle --without-gossip"
    deployment.start("celery", "-A", "shop:tasks", "worker", *options.split())
    deployment.wait_until(lambda: len({each["process"] for each in answers()}) == 2)
    deployment.wait_until(lambda: any(each["question"] == "forever" for each in answers()))
    deployment.assert_delivered([each for each in answers() if each["question"] != "forever"])
    enough = len(answers()) + 10
    deployment.wait_until(lambda: len(answers()) >= enough)
    assert deployment.stop() == 0, deployment.log()
    deployment.assert_nothing_lost(answers())
