"""The tutorial is followed step by step, and prints what it says that it prints."""

import os
import re
import shutil
import sys
from pathlib import Path

from support import programs

ROOT = Path(__file__).parents[2]
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NEEDS_A_NETWORK = ("pip install", "docker compose")


def without_times(text):
    return re.sub(r"[\d.,]+ m?s\b", "", text)


def test_each_step_does_what_the_page_says(receiver, tmp_path):
    folder = shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns(".*"))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed, shown = {}, 0
    for name, language, text in BLOCK.findall(TUTORIAL):
        if name:
            (folder / name).write_text(text)
        elif language == "text":
            latest = without_times([*printed.values()][-1])
            assert [line for line in without_times(text).splitlines() if line not in latest] == []
            shown += 1
        elif not any(command in text for command in NEEDS_A_NETWORK):
            script = text.replace("http://localhost:4318", receiver.url)
            done = programs.run("sh", "-c", script, env=path, cwd=folder)
            assert done.returncode == ("audit" in text), done.stderr  # an audit exits 1 at a finding
            printed[text] = done.stdout + done.stderr

    assert shown == TUTORIAL.count("```text")
    assert re.search(
        "refund_needs_a_lookup.*Findings in 1 of 2", printed["turnspan audit --policy policy.toml\n"], re.S
    )
    assert "order 9999." not in printed["turnspan run --policy policy.toml shop_agent.py\n"]
    spans = receiver.spans()
    assert [turn["react.action.name"] for turn in spans.turns if turn["react.turn.outcome"] == "blocked"] == [
        "refund"
    ]
    assert {span.resource["service.name"] for span in spans} == {"shop_agent"}
