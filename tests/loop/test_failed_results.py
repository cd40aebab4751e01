"""Which results of a tool report a failure."""

import json

import pytest

from turnspan._read.failures.results import looks_failed

TRACEBACK = (
    'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n    1 / 0\nZeroDivisionError: no'
)
WRAPPINGS = {
    "bare": lambda result: result,
    "heading": "Result of `check`:\n{}".format,
    "long heading": "Observed output of cmd `curl http://a` executed:\n{}".format,
    "second heading": "Result of `ls`:\na b\n\nResult of `check`:\n{}".format,
    "markdown heading": "### Tool output\n{}".format,
    "label": "Observation: {}".format,
    "chinese label": "工具 check 执行结果：{}".format,
    "name": "[check] {}".format,
    "tag": '<tool_result name="check">\n{}\n</tool_result>'.format,
    "tags": "<results><result><name>check</name><output>{}</output></result></results>".format,
    "tag and advice": "<observation>{}</observation>\nNow go on.".format,
    "two tags": "<result>fine</result>\n<result>{}</result>".format,
    "fence": "Output:\r\n```\r\n{}\r\n```".format,
    "streams": "STDOUT:\nstarted\nSTDERR:\n{}".format,
    "keyed by call": lambda result: repr({1: "fine", 2: result}),
    "keyed by id": lambda result: json.dumps({"call_1": result}),
    "list of calls": lambda result: json.dumps([{"tool": "a", "result": 1}, {"tool": "b", "result": result}]),
    "envelope": lambda result: repr({"output": result, "seconds": 2}),
    "object": lambda result: {"stdout": "", "stderr": result},
    "text block": lambda result: {"content": [{"type": "text", "text": result}]},
}
FAILURES = [
    "Error: no such file",
    '{"error": "no such file"}',
    '{"exit_code": 2, "stdout": "no such file"}',
    "{'returncode': -9, 'output': 'a\\nb'}",
    '{"output": "", "metadata": {"exit_code": 1}}',
    "<returncode>1</returncode>\n<output>\nno\n</output>",
    "<tool_use_error>No such file</tool_use_error>",
    "Exit code: 2\nno such file",
    "exitcode: 1 (execution failed)\nCode output: no",
    "a\nb\nc\nd\n[Command finished with exit code 127]",
    "Command 'ls a' returned non-zero exit status 2.",
    "CompletedProcess(args=['ls'], returncode=2, stdout='')",
    "退出码：1",
    f"loading\ndone\n{TRACEBACK}\n",
    "Failed to open a.txt",
    "Error reading file a.txt: it is a folder",
    "[ERROR] no such file",
    "KeyError('a')",
    "Tool 'check' failed: no such file",
    "Command timed out after 30 seconds",
    "bash: line 1: chek: command not found",
    "ls: cannot access 'a': No such file or directory",
    "❌ 没有这个文件",
    "工具执行失败：没有这个文件",
    "搜索时发生错误: 超时",
]
SOUND_RESULTS = [
    "",
    "Error handling in Python: a guide",
    "Failure to Launch is a film.",
    "Could not find Foo. Similar: ['Food']",
    "Exit code 137 means that the process was killed.",
    "Search results for 'KeyError':\nKeyError: how do I mend it?",
    "Contents of app.log:\nError: disk full",
    "[ERROR] disk full\n[INFO] retrying",
    f"2025-01-01 10:00:00 ERROR job failed\n{TRACEBACK}",
    f"It prints this:\n{TRACEBACK}\nSo check the divisor first.",
    "app.py:3: Error: not here",
    "try:\n    run()\nexcept OSError:\n    exit_code = 1\nexit 1",
    "```python\nError: type = ValueError\n```",
    "Exit code: 0\nOutput:\nError: a line of the log",
    "<returncode>0</returncode>\n<output>Error: a line of the log</output>",
    "<result><error></error><output>7</output></result>",
    "<html><title>Error: a novel</title></html>",
    '{"exit_code": 0, "stdout": "Error: a line of the log"}',
    '{"exit_code": null, "stdout": "running"}',
    '{"return_code": 200, "city": "Oslo"}',
    '{"result": {"id": 7, "error": null}}',
    '{"passed": 9, "error": 2}',
    '{"result": {"job": 7, "error": "disk full", "exit_code": 1}}',
    '{"payment": 7, "status": "failed"}',
    '{"path": "app.log", "content": "Error: disk full"}',
    '{"results": [{"title": "TypeError: a", "content": "Error: b"}]}',
    '["Error: first hit", "Error: second hit"]',
    '[{"job": 1, "exit_code": 1}, {"job": 2, "exit_code": 0}]',
    "常见错误：忘记缩进",
    "失败是成功之母。",
]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_result_is_judged_alike_in_any_wrapping(wrapping):
    wrap = WRAPPINGS[wrapping]

    assert [result for result in FAILURES if not looks_failed(wrap(result))] == []
    assert [result for result in SOUND_RESULTS if looks_failed(wrap(result))] == []


def test_both_ends_of_a_long_result_are_read():
    output = "a line\n" * 100_000

    assert looks_failed(output + TRACEBACK)
    assert looks_failed(json.dumps({"stdout": output, "exit_code": 1}))
    assert not looks_failed(f"{output}Exit code: 1\n{output}")


@pytest.mark.parametrize("layer", ["Result: ", "[", "<output>", '{"result": ', "```\n"])
def test_endless_wrapping_is_left_unread(layer):
    assert not looks_failed(layer * 50_000 + "x")
